"""Noisy triplet correspondence (NTC): corrupt a known share of the triplets, and record how.

Triplets are an integer tensor [N, 3] whose columns index the reference, the text and the target.
Equal indices mean equal values.
"""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

KINDS = ("clean", "reference", "text", "target")  # kind k > 0 has a wrong column k - 1
ALL_KINDS = (*KINDS, "reversed", "several", "wrong_word", "near_target", "vague_text")  # with what no shuffle makes


@dataclass(frozen=True)
class NoiseRecord:
    """The truth about each triplet. It serves evaluation and the oracle control, never a method."""

    kind: Tensor  # [N] index into ALL_KINDS
    donor: Tensor  # [N] the triplet that the wrong part came from; itself if clean, or unknown

    def of_kind(self, kind: str) -> Tensor:
        """Which triplets are of this kind: [N] bool."""
        return self.kind == ALL_KINDS.index(kind)

    @property
    def is_clean(self) -> Tensor:
        return self.of_kind("clean")


def mixed_noise(triplets: Tensor, sigma: float, generator: Generator) -> tuple[Tensor, NoiseRecord]:
    """Cut ⌊σN⌋ random triplets in three, and shuffle references, texts and targets in one part each."""
    chosen = torch.randperm(len(triplets), generator=generator)[: noisy_count(sigma, len(triplets))]
    return _shuffle(triplets, dict(enumerate(chosen.tensor_split(3))))


def pair_noise(pairs: Tensor, sigma: float, generator: Generator) -> tuple[Tensor, NoiseRecord]:
    """Shuffle the texts of ⌊σN⌋ random image-text pairs [N, 3], as the work on noisy pairs does."""
    return _shuffle(pairs, {1: torch.randperm(len(pairs), generator=generator)[: noisy_count(sigma, len(pairs))]})


def hard_noise(triplets: Tensor, sigma: float, likeness: Tensor, generator: Generator) -> tuple[Tensor, NoiseRecord]:
    """Shuffle the texts of the ⌊σN⌋ triplets whose two images have the highest `likeness` [N]."""
    chosen = likeness.argsort(descending=True, stable=True)[: noisy_count(sigma, len(triplets))]
    return _shuffle(triplets, {1: chosen[torch.randperm(len(chosen), generator=generator)]})


def record_of(clean: Tensor, noisy: Tensor) -> NoiseRecord:
    """What differs between two sets of triplets, each [N, 3]."""
    changed = noisy != clean
    kind = torch.where(changed.sum(1) > 1, ALL_KINDS.index("several"), (changed * torch.arange(1, 4)).sum(1))
    kind[changed.any(1) & (noisy == clean.flip(1)).all(1)] = ALL_KINDS.index("reversed")
    return NoiseRecord(kind, torch.arange(len(clean)))


def noisy_count(sigma: float, total: int) -> int:
    if not 0 <= sigma <= 1:
        raise ValueError(f"sigma must lie between 0 and 1, not {sigma}")
    return math.floor(round(sigma * total, 6))  # in floats, 0.29 * 100 falls just short of 29


def _shuffle(triplets: Tensor, rows_by_column: dict[int, Tensor]) -> tuple[Tensor, NoiseRecord]:
    noisy = triplets.clone()
    kind = torch.zeros(len(triplets), dtype=torch.long)
    donor = torch.arange(len(triplets))
    for column, rows in rows_by_column.items():
        donors = rows.roll(1)  # the rows are in random order, so one step round moves every item
        noisy[rows, column] = triplets[donors, column]
        changed = noisy[rows, column] != triplets[rows, column]
        kind[rows[changed]] = column + 1
        donor[rows[changed]] = donors[changed]
    return noisy, NoiseRecord(kind, donor)
