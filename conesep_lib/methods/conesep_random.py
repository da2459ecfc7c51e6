"""A control: ConeSep in which GFQ says how many rows of a batch are noisy, and chance says which."""

import torch
from torch import Tensor

from conesep_lib._support.devices import to_device
from conesep_lib.methods.conesep import ConeSep


class ConeSepRandom(ConeSep):
    why_not_clean = "this control puts rows here at random"

    def split(self, fidelity: Tensor) -> Tensor:
        shuffled = torch.randperm(len(fidelity), generator=self.generator)
        return super().split(fidelity)[to_device(shuffled, fidelity.device)]
