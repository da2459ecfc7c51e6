"""HABIT (AAAI 2026), adapted to our composer: weights from mutual information, held steady across epochs."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.composers.inference import embed_images
from conesep_lib.config import Config
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.nbl import robust_by_row, robust_loss
from conesep_lib.similarity import as_tokens, cosines

BINS, CHANCE_SHIFTS = 10, (1, 2, 3, 4)  # coordinates paired off by a shift are unrelated
RADIUS, CORE_POINTS, THEIR_BATCH = 0.01, 10, 256  # DBSCAN's, and the size of batch that they were set for
MARGIN_WEIGHT, HABIT_WEIGHT, SHARPNESS = 0.1, 10.0, 10.0


def binned(vectors: Tensor) -> Tensor:
    """Each coordinate's bin, of equal ones between its vector's least and largest: [B, D] gives [B, D]."""
    least, largest = vectors.aminmax(dim=1, keepdim=True)
    return (BINS * (vectors - least) / (largest - least)).nan_to_num(0).long().clamp(0, BINS - 1)


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """Of two vectors' binned coordinates, row by row: [B, D] and [B or 1, D] give [B]."""
    cells = BINS * first + second
    counts = cells.new_zeros(len(cells), BINS**2).scatter_add_(1, cells, torch.ones_like(cells))
    joint = counts.view(-1, BINS, BINS) / cells.shape[1]
    independent = joint.sum(2, keepdim=True) * joint.sum(1, keepdim=True)
    return (joint * (joint.clamp_min(1e-12) / independent.clamp_min(1e-12)).log()).sum((1, 2))


def information(first: Tensor, second: Tensor) -> Tensor:
    """Mutual information, less what chance alone shows: [B, D] and [B or 1, D] give [B].

    The release fills its 100 cells from 8,192 values, where chance shows next to none. From one vector it shows much.
    """
    by_chance = torch.stack([mutual_information(first, second.roll(shift, 1)) for shift in CHANCE_SHIFTS]).mean(0)
    return (mutual_information(first, second) - by_chance).relu()


@torch.no_grad()
def cleanliness(query: Tensor, target: Tensor, tau: float) -> Tensor:
    """w_i = 1 / (1 + ρ(i, i) + |ρ(a, i) − ρ(i, a)|), where a is the row of least L_robust: [B]."""
    anchor = robust_by_row(cosines(query, target), tau).argmin(0, keepdim=True)
    queries, targets = binned(query), binned(as_tokens(target).mean(1))
    standard = information(queries[anchor], targets[anchor]).clamp_min(1e-12)

    def rho(first: Tensor, second: Tensor) -> Tensor:
        return (standard - information(first, second)).abs() / standard

    return 1 / (1 + rho(queries, targets) + (rho(queries[anchor], targets) - rho(queries, targets[anchor])).abs())


def outliers(values: Tensor) -> Tensor:
    """DBSCAN's noise points among [B] numbers. Unlike scikit-learn's, this never waits for the device."""
    near = (values[:, None] - values).abs() <= RADIUS * THEIR_BATCH / len(values)  # as many neighbours in any batch
    return ~(near & (near.sum(1) >= CORE_POINTS)).any(1)


class Habit(Method):
    tasks = ("triplets",)

    # Each triplet as it was when last seen.
    seen: Tensor  # [N] bool, and likewise the next two
    outlier: Tensor
    dropped: Tensor
    weight: Tensor  # [N]
    query: Tensor  # [N, D]
    target: Tensor  # [N, (T,) D]

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        target_shape = embed_images(composer, data.features.images, data.triplets[:1, 2]).shape[1:]
        for name in ("seen", "outlier", "dropped"):
            self.register_buffer(name, torch.zeros(len(data), dtype=torch.bool))
        for name, shape in (("weight", ()), ("query", (composer.width,)), ("target", target_shape)):
            self.register_buffer(name, torch.zeros(len(data), *shape))

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        query, target = composer.query(batch.reference, batch.text), composer.target(batch.target)
        similarity, ids = cosines(query, target), batch.ids
        weight = cleanliness(query, target, self.config.tau)
        outlier = outliers(weight)
        dropped = outlier & self.outlier[ids]
        weight = weight * ~dropped

        last_weight = self.exchange(self.weight, ids, weight)
        last_similarity = cosines(self.exchange(self.query, ids, query), self.exchange(self.target, ids, target))
        self.outlier[ids], self.dropped[ids], self.seen[ids] = outlier, dropped, torch.ones_like(outlier)
        before = (SHARPNESS * last_weight[:, None] * last_similarity).log_softmax(1)
        now = (SHARPNESS * weight[:, None] * similarity).log_softmax(1)

        best_rival = (similarity - 3 * torch.eye(len(ids), device=ids.device)).amax(1)
        margin = 0.5 * (10**weight - 1) / 9
        return {
            "robust": robust_loss(similarity, self.config.tau, ~dropped),
            "margin": MARGIN_WEIGHT * (margin + best_rival - similarity.diagonal()).relu().mean(),
            "habit": HABIT_WEIGHT * kl_div(before, now, reduction="none", log_target=True).mean(),
        }

    @torch.no_grad()
    def exchange(self, memory: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        """Store `values`, and return what they replace. A triplet not seen before is compared with itself."""
        last = torch.where(self.seen[ids].view(-1, *[1] * (values.ndim - 1)), memory[ids], values)
        memory[ids] = values
        return last

    def judge(self, composer: Composer) -> Verdict:
        return replace(super().judge(composer), trust=self.weight, clean=~self.dropped)
