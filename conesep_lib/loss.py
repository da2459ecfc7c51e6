"""ConeSep's whole objective: NBL shapes the anchors during warm-up; then GFQ splits each batch, and BTU unlearns.

warm-up:     L_robust                   + w (ζ L_intra + ν L_inter)
afterwards:  L_robust on the clean rows + w (ζ L_intra + κ L_ul)

The factor w, the batch's mean p_ii, is our addition, and the paper has w = 1. A new network has a p_ii of about 1/B,
which makes L_robust's gradient so small that the other terms would drown it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import normalize

from conesep_lib import btu, gfq, nbl
from conesep_lib.similarity import cosines, paired_cosines, widened, without


class BatchVerdict(NamedTuple):
    """GFQ's view of each row of a batch: tensors of shape [B]."""

    similarity: Tensor  # S_ii
    fidelity: Tensor
    clean: Tensor


class ConeSepLoss(nn.Module):
    """For any model and loop. It has no parameters, and the defaults are those of docs/parameters.md.

    For image-text pairs, set `symmetric`: L_robust then runs in both directions. One partition serves both, and only
    the query has an anchor. `balance=False` leaves out our factor w.
    """

    def __init__(
        self,
        *,
        tau: float = 0.07,
        omega: float = 0.5,
        kappa: float = 0.5,
        zeta: float = 0.5,
        nu: float = 0.5,
        gamma: float = 0.7,
        epsilon: float = 0.05,
        partition: str = "mean",
        balance: bool = True,
        symmetric: bool = False,
    ) -> None:
        super().__init__()
        if not (tau > 0 and epsilon > 0 and 0 <= omega <= 1 and 0 <= gamma <= 1 and min(kappa, zeta, nu) >= 0):
            raise ValueError("tau and epsilon must be above 0, omega and gamma from 0 to 1, and no weight below 0")
        if partition not in gfq.RULES:
            raise ValueError(f"partition must be one of {gfq.RULES}, not {partition!r}")
        self.tau = tau
        self.omega = omega
        self.kappa = kappa
        self.zeta = zeta
        self.nu = nu
        self.gamma = gamma
        self.epsilon = epsilon
        self.partition = partition
        self.balance = balance
        self.symmetric = symmetric

    def forward(
        self,
        query: Tensor,
        target: Tensor,
        negative: Tensor,
        warming_up: bool = False,
        boundary: Tensor | float | None = None,
        also_right: Tensor | None = None,
    ) -> Tensor:
        """From Fc [B, D], Ft [B, (T,) D] and Fneg [B, D], of any length and float type, to a scalar.

        Without a `boundary`, 𝔹 is the mean similarity of the batch's mismatched pairs. `also_right` [B, B] marks
        the targets j ≠ i that query i must not be pushed away from, such as the same image under another caption.
        """
        _check_shapes(query, target, negative)

        def select(similarity: Tensor) -> Tensor:
            return self._judged(similarity, boundary, also_right).clean

        with torch.autocast(query.device.type, enabled=False):  # s/τ needs more digits than half precision has
            query = _unit(widened(query))
            target, negative = (_unit(each.to(query.dtype)) for each in (target, negative))
            terms = self.terms(query, target, negative, warming_up, select, self.plan, also_right)
            return torch.stack(list(terms.values())).sum()

    @torch.no_grad()
    def verdict(
        self, query: Tensor, target: Tensor, boundary: Tensor | float | None = None, also_right: Tensor | None = None
    ) -> BatchVerdict:
        """Say how the loss sees each row, given the same arguments. Under "share", tied rows may fall otherwise."""
        _check_shapes(query, target, query)
        with torch.autocast(query.device.type, enabled=False):
            query = _unit(widened(query))
            similarity = cosines(query, _unit(target.to(query.dtype)))
            return self._judged(similarity, boundary, also_right, Generator())  # so that logging changes no training

    def _judged(
        self,
        similarity: Tensor,
        boundary: Tensor | float | None,
        also_right: Tensor | None,
        ties: Generator | None = None,
    ) -> BatchVerdict:
        level = gfq.mismatched_boundary(similarity, also_right) if boundary is None else boundary
        fidelity = gfq.fidelity(similarity.diagonal(), level)
        return BatchVerdict(similarity.diagonal(), fidelity, gfq.partition(fidelity, self.omega, self.partition, ties))

    def terms(
        self,
        query: Tensor,
        target: Tensor,
        negative: Tensor,
        warming_up: bool,
        select: Callable[[Tensor], Tensor],
        plan: Callable[[Tensor, Tensor], Tensor],
        also_right: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The weighted terms, from unit vectors. `select` takes S [B, B], and says which rows are clean [B]."""
        similarity = without(cosines(query, target), also_right)  # [B, B]
        clean = None if warming_up else select(similarity.detach())
        robust = self.robust(similarity, clean)
        others = {"intra": self.zeta * nbl.intra_loss(paired_cosines(query, negative))}
        if clean is None:
            to_targets = cosines(negative, target)
            if also_right is not None:  # L_inter draws an anchor to other targets, so a cosine of 1 asks for nothing
                to_targets = to_targets.masked_fill(also_right, 1)
            others["inter"] = self.nu * nbl.inter_loss(to_targets, self.tau)
        else:
            joint = self.joint(similarity, query, negative)
            labels = self.labels(plan(joint, clean), clean)
            others["unlearning"] = self.kappa * btu.unlearning_loss(joint, labels, self.tau)
        weight = nbl.match_probability(similarity, self.tau) if self.balance else 1
        return {"robust": robust} | {name: weight * term for name, term in others.items()}

    def robust(self, similarity: Tensor, clean: Tensor | None) -> Tensor:
        """L_robust from S [B, B], on the `clean` rows [B], or on all of them."""
        loss = nbl.robust_loss(similarity, self.tau, clean)
        return (loss + nbl.robust_loss(similarity.T, self.tau, clean)) / 2 if self.symmetric else loss

    def joint(self, similarity: Tensor, query: Tensor, negative: Tensor) -> Tensor:
        """Z: [B, 2B]."""
        return btu.joint_similarity(similarity, cosines(query, negative))

    def labels(self, plan: Tensor, clean: Tensor) -> Tensor:
        """Y: [B, 2B]."""
        return btu.soft_labels(plan, clean, self.gamma)

    def plan(self, joint: Tensor, clean: Tensor) -> Tensor:
        """From Z [B, 2B] and the clean rows [B] to P [B, 2B]."""
        return btu.transport(joint, btu.forbidden_routes(clean), self.epsilon, with_errors=False).plan


def _check_shapes(query: Tensor, target: Tensor, negative: Tensor) -> None:
    shapes = [list(each.shape) for each in (query, target, negative)]
    if not (query.ndim == 2 and target.ndim in (2, 3) and shapes[0] == shapes[2] == [len(target), shapes[1][-1]]):
        raise ValueError(f"query, target and negative must be [B, D], [B, (T,) D] and [B, D], not {shapes}")
    if len(query) < 2:
        raise ValueError("a batch needs at least 2 triplets, since each is contrasted with the others")


def _unit(vectors: Tensor) -> Tensor:
    """Each row at length 1. A row of zeros passes as it is: `normalize` would multiply its gradient by 10¹²."""
    return torch.where(vectors.any(-1, keepdim=True), normalize(vectors, dim=-1), vectors)
