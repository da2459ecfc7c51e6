"""The similarity s: a cosine, or the largest cosine where a target has several tokens.

Inputs are unit vectors. Targets have shape [M, D] or [M, T, D].
"""

import torch
from torch import Tensor


def widened(values: Tensor) -> Tensor:
    """In float32 at least. Half precision cannot tell a probability of 0.999 from 1."""
    return values if values.dtype == torch.float64 else values.float()


def cosines(queries: Tensor, targets: Tensor) -> Tensor:
    """s(query_i, target_j) for every pair: [N, D] and [M, (T,) D] give [N, M]."""
    if targets.ndim == 2:
        return queries @ targets.T
    return (queries @ targets.flatten(0, 1).T).unflatten(1, targets.shape[:2]).amax(2)


def without(similarity: Tensor, also_right: Tensor | None) -> Tensor:
    """S [B, B] with no say for the pairs in `also_right`: they get the least cosine, and no gradient."""
    return similarity if also_right is None else similarity.masked_fill(also_right, -1)


def as_tokens(targets: Tensor) -> Tensor:
    """[N, (T,) D] gives [N, T, D], with T = 1 where a target is one vector."""
    return targets.reshape(len(targets), -1, targets.shape[-1])


def paired_cosines(queries: Tensor, targets: Tensor) -> Tensor:
    """s(query_i, target_i): [N, D] and [N, (T,) D] give [N]."""
    if targets.ndim == 2:
        return (queries * targets).sum(1)
    return (queries[:, None] * targets).sum(2).amax(1)
