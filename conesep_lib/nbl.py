"""Negative Boundary Learning (NBL): align queries robustly, and learn an opposite anchor for each."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from conesep_lib.similarity import widened

BAND = (-0.02, 0.02)  # α₁ and α₂
MOST_PROBABLE = 1 - 1e-6  # keeps log(1 − p) finite in float32


def robust_loss(similarity: Tensor, tau: float, rows: Tensor | None = None) -> Tensor:
    """L_robust = −mean_i Σ_{j≠i} log(1 − p_ij), where p is the row softmax of S/τ.

    `similarity` is S, [B, B]. With `rows` ([B] bool) the mean runs over those rows and keeps every column.
    """
    by_row = robust_by_row(similarity, tau)
    if rows is None:
        return by_row.mean()
    return (by_row * rows).sum() / rows.sum().clamp_min(1)


def robust_by_row(similarity: Tensor, tau: float) -> Tensor:
    """Each row's part of L_robust: [B, B] gives [B]."""
    probability = (widened(similarity) / tau).softmax(1).clamp(max=MOST_PROBABLE)
    log_complement = torch.log1p(-probability)  # [B, B]
    return log_complement.diagonal() - log_complement.sum(1)


def match_probability(similarity: Tensor, tau: float) -> Tensor:
    """w = mean_i p_ii, with no gradient: [B, B] gives a scalar. L_robust's gradient is proportional to p_ii."""
    return (widened(similarity.detach()) / tau).softmax(1).diagonal().mean()


def inter_loss(negative_to_target: Tensor, tau: float) -> Tensor:
    """L_inter = −mean_ij log sigmoid(t_ij · s(Fneg_i, Ft_j)/τ), with t_ii = −1 and t_ij = +1: [B, B]."""
    signs = torch.ones_like(negative_to_target).fill_diagonal_(-1)
    return -logsigmoid(signs * widened(negative_to_target) / tau).mean()


def intra_loss(query_to_negative: Tensor, band: tuple[float, float] = BAND) -> Tensor:
    """L_intra = mean_i ([c_i − α₂]₊ + [α₁ − c_i]₊), with c_i = s(Fc_i, Fneg_i): [B]."""
    nearest_in_band = query_to_negative.detach().clamp(*band)
    return (query_to_negative - nearest_in_band).abs().mean()
