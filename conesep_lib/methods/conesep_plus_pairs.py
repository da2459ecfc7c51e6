"""`conesep_plus` on pairs: train on the pairs that a cross-validated linear judge trusts. It is never told σ."""

from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods import links, pair_judge
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.methods.infonce import infonce_by_row
from conesep_lib.nbl import robust_by_row


class ConeSepPlusOnPairs(Method):
    tasks = ("pairs",)
    fit: Tensor  # [N] the judge's similarity
    chance: Tensor  # [N] of being clean

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.register_buffer("fit", torch.zeros(len(data)))
        self.register_buffer("chance", torch.ones(len(data)))

    def start_epoch(self, composer: Composer) -> None:
        if self.epoch == 0:
            by_image = torch.randperm(len(self.data.features.images), generator=self.generator) % links.FOLDS
            texts, images = links.pooled(composer, self.data)
            fit, chance = pair_judge.judge_pairs(texts, images, by_image[self.data.triplets[:, 2]])
            self.fit.copy_(fit)
            self.chance.copy_(chance)

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        similarity, weights = self.similarity(composer, batch), self.chance[batch.ids]
        robust, infonce = (self.each_way(loss, similarity, self.config.tau) for loss in (robust_by_row, infonce_by_row))
        by_row = robust.lerp(infonce, self.chance.mean().square())
        return {"trusted": (weights * by_row).sum() / weights.sum().clamp_min(1)}

    def judge(self, composer: Composer) -> Verdict:
        return replace(super().judge(composer), trust=self.fit, clean=self.chance > 0.5)
