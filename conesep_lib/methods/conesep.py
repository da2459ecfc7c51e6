"""ConeSep: the objective of loss.py, with GFQ's boundary taken from random triplets as in the paper."""

from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib import gfq
from conesep_lib.composers import Batch, Composer, TrainingSet
from conesep_lib.config import Config
from conesep_lib.loss import ConeSepLoss
from conesep_lib.methods.base import Method, Verdict

SETTINGS = {"tau", "omega", "kappa", "zeta", "nu", "gamma", "epsilon", "partition", "balance"}
BLIND = 0.9  # a share of the triplets at or below the boundary, where all tie


class ConeSep(Method):
    loss_class = ConeSepLoss

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.loss = self.loss_class(**config.model_dump(include=SETTINGS), symmetric=data.features.of_pairs)

    @property
    def why_not_clean(self) -> str:
        if self.config.partition != "share":
            return super().why_not_clean
        return f"omega puts {self.config.omega:.0%} of every batch here, even if no row is wrong"

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        def select(similarity: Tensor) -> Tensor:
            return self.select(composer, batch, similarity.diagonal())

        query, negative = composer.query_and_negative(batch.reference, batch.text)  # [B, D] each
        target = composer.target(batch.target)
        return self.loss.terms(query, target, negative, self.warming_up, select, self.plan, batch.also_right)

    def select(self, composer: Composer, batch: Batch, matching: Tensor) -> Tensor:
        """Apply GFQ to S_ii [B], and say which rows are clean [B]."""
        boundary = self.boundary(composer, batch, self.config.boundary_samples)
        return self.split(gfq.fidelity(matching, boundary))

    def split(self, fidelity: Tensor) -> Tensor:
        return gfq.partition(fidelity, self.config.omega, self.config.partition, self.generator)

    def plan(self, joint: Tensor, clean: Tensor) -> Tensor:
        """Solve BTU's transport for Z [B, 2B] and the clean rows [B], and return P [B, 2B]."""
        return self.loss.plan(joint, clean)

    def judge(self, composer: Composer) -> Verdict:
        verdict = super().judge(composer)
        clean = torch.empty_like(verdict.fidelity, dtype=torch.bool)
        for ids in self.random_batches():
            clean[ids] = self.split(verdict.fidelity[ids])
        return replace(verdict, trust=verdict.fidelity, clean=clean)

    def concerns(self, verdict: Verdict) -> list[str]:
        tied = float(verdict.fidelity.eq(0).float().mean())
        if tied < BLIND:
            return []
        return [
            f"GFQ is blind: the model fits {tied:.0%} of its training rows no better than random ones, so their "
            "fidelities tie at 0. Train for more epochs, or check the data."
        ]
