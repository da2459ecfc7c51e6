"""ConeSep's whole objective: NBL shapes the anchors during warm-up; then GFQ splits each batch, and BTU unlearns.

warm-up:     L_robust + ζ L_intra + ν L_inter
afterwards:  L_robust + ζ L_intra + κ L_ul
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from conesep_lib import btu, gfq, nbl
from conesep_lib.similarity import cosines, paired_cosines, widened

__all__ = ["ConeSepLoss"]


class ConeSepLoss(nn.Module):
    """For any model and loop. It has no parameters, and the defaults are those of docs/parameters.md."""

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
        partition: str = "share",
    ) -> None:
        super().__init__()
        if not (tau > 0 and epsilon > 0 and 0 <= omega <= 1 and 0 <= gamma <= 1 and min(kappa, zeta, nu) >= 0):
            raise ValueError("tau and epsilon must be above 0, omega and gamma from 0 to 1, and no weight below 0")
        if partition not in gfq.RULES:
            raise ValueError(f"partition must be one of {gfq.RULES}, not {partition!r}")
        self.tau, self.omega, self.gamma, self.epsilon, self.partition = tau, omega, gamma, epsilon, partition
        self.kappa, self.zeta, self.nu = kappa, zeta, nu

    def forward(
        self,
        query: Tensor,
        target: Tensor,
        negative: Tensor,
        warming_up: bool = False,
        boundary: Tensor | float | None = None,
    ) -> Tensor:
        """From Fc [B, D], Ft [B, (T,) D] and Fneg [B, D], of any length and float type, to a scalar.

        Without a `boundary`, 𝔹 is the mean similarity of the batch's mismatched pairs.
        """
        shapes = [list(each.shape) for each in (query, target, negative)]
        if not (query.ndim == 2 and target.ndim in (2, 3) and shapes[0] == shapes[2] == [len(target), shapes[1][-1]]):
            raise ValueError(f"query, target and negative must be [B, D], [B, (T,) D] and [B, D], not {shapes}")
        if len(query) < 2:
            raise ValueError("a batch needs at least 2 triplets, since each is contrasted with the others")

        def select(similarity: Tensor) -> Tensor:
            level = gfq.mismatched_boundary(similarity) if boundary is None else boundary
            return gfq.partition(gfq.fidelity(similarity.diagonal(), level), self.omega, self.partition)

        with torch.autocast(query.device.type, enabled=False):  # s/τ needs more digits than half precision has
            query = _unit(widened(query))
            target, negative = (_unit(each.to(query.dtype)) for each in (target, negative))
            return torch.stack(list(self.terms(query, target, negative, warming_up, select, self.plan).values())).sum()

    def terms(
        self,
        query: Tensor,
        target: Tensor,
        negative: Tensor,
        warming_up: bool,
        select: Callable[[Tensor], Tensor],
        plan: Callable[[Tensor, Tensor], Tensor],
    ) -> dict[str, Tensor]:
        """The weighted terms, from unit vectors. `select` takes S [B, B], and says which rows are clean [B]."""
        similarity = cosines(query, target)  # [B, B]
        terms = {
            "robust": nbl.robust_loss(similarity, self.tau),
            "intra": self.zeta * nbl.intra_loss(paired_cosines(query, negative)),
        }
        if warming_up:
            return terms | {"inter": self.nu * nbl.inter_loss(cosines(negative, target), self.tau)}

        clean = select(similarity.detach())
        joint = btu.joint_similarity(similarity, cosines(query, negative))  # [B, 2B]
        labels = btu.soft_labels(plan(joint, clean), clean, self.gamma)
        return terms | {"unlearning": self.kappa * btu.unlearning_loss(joint, labels, self.tau)}

    def plan(self, joint: Tensor, clean: Tensor) -> Tensor:
        """From Z [B, 2B] and the clean rows [B] to P [B, 2B]."""
        return btu.transport(joint, btu.forbidden_routes(clean), self.epsilon).plan


def _unit(vectors: Tensor) -> Tensor:
    """Each row at length 1. A row of zeros passes as it is: `normalize` would multiply its gradient by 10¹²."""
    return torch.where(vectors.any(-1, keepdim=True), normalize(vectors, dim=-1), vectors)
