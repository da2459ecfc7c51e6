"""The mistakes in a user's method or network that would else train nothing, or give another model when it is opened."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conesep_lib._support.digests import digest, seeded
from conesep_lib.composers import Composer, inferring
from conesep_lib.errors import ConeSepError

NO_GRADIENT = (
    "method: the composer got no gradient in epoch {epoch}, so the score would be an untrained model's. Only the "
    "composer is scored and searched with. Compute the loss from composer.query and composer.target, without detaching "
    "them. To train a network of your own, pass it as composer=CLASS or -p composer FILE.py:CLASS. To hold the "
    "composer still for a while, leave it out of trained_now()."
)
OF_EVERY_MODULE = set(vars(nn.Module()))
SET_BY_THE_LIBRARY = {"bf16", "task", "epoch", "progress"}  # on a composer or a method


def check_terms(terms: Any) -> None:
    if not (isinstance(terms, dict) and terms and all(getattr(term, "ndim", 1) == 0 for term in terms.values())):
        raise ConeSepError('method: forward must return named scalar tensors, such as {"mine": losses.mean()}.')


def check_rows(what: str, values: Any, count: int) -> None:
    if not (isinstance(values, Tensor) and values.shape == (count,)):
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ConeSepError(f"method: {what} must be a tensor of shape [{count}], one for each row, and is {found}.")


def check_all_optimised(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    known = {weights for group in optimizer.param_groups for weights in group["params"]}
    late = [name for name, weights in model.named_parameters() if weights.requires_grad and weights not in known]
    if late:
        raise ConeSepError(
            f"The parameter {late[0]} appeared after the optimiser was built, so it would never be trained. Create it "
            "in __init__, and later change only its values. If it should not learn, call requires_grad_(False) on it."
        )


def saved_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's `state_dict`, which must hold only tensors, since a run folder never holds a pickle."""
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise ConeSepError(
                f"{name} is a {type(value).__name__}, and only tensors can be saved. Let get_extra_state return a "
                "tensor, or keep those values in buffers."
            )
    return state


def unsaved_state(model: nn.Module) -> dict[str, str]:
    """Return a digest, by name, of each attribute and buffer that the model's `state_dict` leaves out."""
    saved = model.state_dict()
    values: dict[str, Any] = {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    for prefix, module in model.named_modules():
        for name in vars(module).keys() - OF_EVERY_MODULE:
            values[f"{prefix}.{name}".lstrip(".")] = getattr(module, name)
    return {name: digest(_described(value)) for name, value in values.items() if name not in SET_BY_THE_LIBRARY}


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return digest(value.to_dense())
    if isinstance(value, np.ndarray | np.generic):
        return digest(value.tobytes())
    if isinstance(value, dict):
        return _described(list(value.items()))
    if isinstance(value, list | tuple | deque):
        return repr([_described(each) for each in value])
    if isinstance(value, set):
        return repr(sorted(map(_described, value)))
    return repr(value) if isinstance(value, int | float | str) else type(value).__name__


def differing(first: dict[str, str], second: dict[str, str]) -> list[str]:
    """Name what differs between two results of `unsaved_state`."""
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def probe(composer: Composer, spec: dict[str, Any]) -> Tensor:
    """Return the composer's queries and targets for a few fixed random features: [8, D], on the CPU.

    Two composers that give the same probe are taken to be the same model.
    """
    device = composer.prompt.device
    usual_precision = composer.bf16
    with seeded(0, device), inferring(composer):
        images = torch.randn(4, spec["image_width"]).to(device)
        texts = torch.randn(4, spec["text_width"]).to(device)
        references: Any = None if spec["of_pairs"] else images.flip(0)
        composer.bf16 = False
        try:
            return torch.cat([composer.query(references, texts), composer.target(images)]).nan_to_num().cpu()
        finally:
            composer.bf16 = usual_precision


def probes_agree(first: Tensor, second: Tensor) -> bool:
    """Say whether two probes differ by no more than another processor's rounding."""
    return first.shape == second.shape and bool((first - second).norm(dim=1).max() < 0.01)
