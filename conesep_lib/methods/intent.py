"""INTENT (AAAI 2026), adapted to our composer and without its intervention on pixels."""

import torch
from torch import Tensor, nn

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.base import Method
from conesep_lib.nbl import robust_loss

LOYALTY_WEIGHT, FIRST_SCALE = 0.5, 10.0


def loyalty(probability: Tensor) -> Tensor:
    """r_ii = (p_ii + 1 − max_{j≠i} p_ij)/2 and r_ij = (p_ij + 1 − p_ii)/2: [B, B] gives [B, B]."""
    own = torch.eye(len(probability), dtype=torch.bool, device=probability.device)
    best_rival = probability.masked_fill(own, 0).amax(1, keepdim=True)
    return (probability + 1 - torch.where(own, best_rival, probability.diagonal()[:, None])) / 2


class Intent(Method):
    tasks = ("triplets",)

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.scale = nn.Parameter(torch.tensor(FIRST_SCALE))  # T

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        similarity, tau = self.similarity(composer, batch), self.config.tau
        logits = self.scale * loyalty((similarity / tau).softmax(1))
        return {
            "robust": robust_loss(similarity, tau),
            "loyalty": -LOYALTY_WEIGHT * logits.log_softmax(1).diagonal().mean(),
        }
