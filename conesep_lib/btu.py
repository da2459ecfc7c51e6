"""Boundary-based Targeted Unlearning (BTU): turn a clean-or-noisy verdict into soft labels by transport.

Each of B queries has 2B destinations: the B targets, then the B negative anchors.
"""

from functools import partial

import torch
from torch import Tensor

from conesep_lib.similarity import widened
from conesep_lib.sinkhorn import Transport, sinkhorn

ITERATIONS = 20
COST_RANGE = 2.0  # a cost is 1 less a cosine


def joint_similarity(query_to_target: Tensor, query_to_negative: Tensor) -> Tensor:
    """Z = [ s(Fc_i, Ft_j) | s(Fc_i, Fneg_j) ]: two [B, B] give [B, 2B]."""
    return torch.cat([query_to_target, query_to_negative], dim=1)


def hard_labels(clean: Tensor) -> Tensor:
    """L: a clean query belongs at its target, a noisy one at its own anchor. [B] bool gives [B, 2B] bool."""
    return torch.cat([clean.diag(), (~clean).diag()], dim=1)


def forbidden_routes(clean: Tensor) -> Tensor:
    """The mask: no noisy query to its target, no clean one to its anchor. [B] bool gives [B, 2B] bool."""
    return torch.cat([(~clean).diag(), clean.diag()], dim=1)


def transport(joint: Tensor, forbidden: Tensor | None, epsilon: float, with_errors: bool = True) -> Transport:
    """The plan P for the cost C = 1 − Z, after a fixed 20 iterations and with no gradient. Training needs no errors."""
    cost = 1 - widened(joint.detach())
    solve = partial(sinkhorn, iterations=ITERATIONS, stop_early=False, cost_range=COST_RANGE)
    return solve(cost, epsilon, forbidden, with_errors=with_errors)


def soft_labels(plan: Tensor, clean: Tensor, gamma: float) -> Tensor:
    """Y = γ P̄ + (1 − γ) L, where P̄ is the plan with each row scaled to sum to 1: [B, 2B]."""
    return (gamma * plan / plan.sum(1, keepdim=True)).add_(hard_labels(clean), alpha=1 - gamma)


def unlearning_loss(joint: Tensor, labels: Tensor, tau: float) -> Tensor:
    """L_ul = mean_i KL(Y_i ‖ softmax(Z_i/τ)) for Z and Y of shape [B, 2B]."""
    labels = widened(labels)
    log_labels = labels.clamp_min(torch.finfo(labels.dtype).tiny).log()  # so that 0 · log 0 is 0
    return (labels * (log_labels - (widened(joint) / tau).log_softmax(1))).sum() / len(joint)
