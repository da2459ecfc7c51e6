"""This project's extension, and no part of the paper: find each row's wrong part, and learn from the rest.

It is never told σ. Of ConeSep it keeps L_robust, and needs neither Fneg nor transport.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib.composers import Batch, Composer, TrainingSet, inferring
from conesep_lib.config import Config
from conesep_lib.methods import links, pair_judge
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.methods.baselines import SmallLoss, infonce_by_row
from conesep_lib.nbl import robust_by_row
from conesep_lib.similarity import cosines, paired_cosines

DONORS = 32  # texts that a row may borrow
DONOR_POOL = 10_000  # of the cleanest rows, from which they come
SHARPNESS = 2  # links measured under noise are too weak, and so too undecided


class ConeSepPlusOnPairs(Method):
    """A wrong pair has no right part to learn from, so this trains on those that a linear judge trusts."""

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
        similarity = self.similarity(composer, batch)
        weights = self.chance[batch.ids]
        robust = self.each_way(robust_by_row, similarity, self.config.tau)
        infonce = self.each_way(infonce_by_row, similarity, self.config.tau)
        by_row = robust.lerp(infonce, self.chance.mean().square())
        return {"trusted": (weights * by_row).sum() / weights.sum().clamp_min(1)}

    def judge(self, composer: Composer) -> Verdict:
        return replace(super().judge(composer), trust=self.fit, clean=self.chance > 0.5)


class ConeSepPlus(SmallLoss):
    """Over an aligned backbone it moves to InfoNCE as the data looks cleaner, and the untrained model has a vote."""

    on_pairs = ConeSepPlusOnPairs
    blends_infonce = True
    untrained_vote = 0.5  # its standard deviation, as a share of that of the other evidence
    belief: Tensor  # [N, 4] the chance of being clean, or wrong in the reference, the text or the target
    evidence: Tensor  # [N, 4] the log evidence for each, averaged over the rounds
    blank: Tensor  # features that stand for no image
    donors: Tensor  # [N, DONORS] the rows whose texts best fit each row's two images
    donor_chances: Tensor  # [N, DONORS]
    borrowed: Tensor  # [N] the text that each row has drawn for this epoch
    untrained: Tensor  # [N] S_ii before the first step; kept only over an aligned backbone

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.register_buffer("belief", torch.full((len(data), 4), 0.25))
        self.register_buffer("evidence", torch.zeros(len(data), 4))
        self.register_buffer("blank", self.typical_reference())
        self.register_buffer("donors", torch.zeros(len(data), min(DONORS, len(data)), dtype=torch.long))
        self.register_buffer("donor_chances", torch.zeros(self.donors.shape))
        self.register_buffer("borrowed", data.triplets[:, 1].clone())
        if composer.knows_alignment:  # other composers' checkpoints have no such buffer, and must still load
            self.register_buffer("untrained", torch.zeros(len(data)))

    def start_epoch(self, composer: Composer) -> None:
        if self.epoch == 0:
            fold = torch.randperm(len(self.data), generator=self.generator) % links.FOLDS
            parts = links.whitened_parts(composer, self.data)
            evidence = links.evidence_by_round(parts, fold)
            self.belief.copy_(links.posterior(evidence[-1]))
            self.evidence.copy_(evidence.mean(0))
            self.find_donors(parts, self.belief.cpu())
            if composer.knows_alignment:
                self.untrained.copy_(paired_cosines(*self.embed_all(composer)))
        super().start_epoch(composer)
        drawn = torch.multinomial(self.donor_chances.cpu(), 1, generator=self.generator)
        self.borrowed.copy_(self.data.triplets[self.donors.cpu().gather(1, drawn)[:, 0], 1])

    def find_donors(self, parts: list[Tensor], belief: Tensor) -> None:
        """Donors are rows believed clean, so a row does not depend on its true text being anywhere in the set."""
        covariance = links.clean_covariance(parts, belief)
        clean, pool = belief[:, 0].topk(min(DONOR_POOL, len(belief)))
        for rows in torch.arange(len(belief)).split(1024):
            odds = SHARPNESS * links.text_fit(parts, covariance, rows, pool) + (clean + 1e-6).log()
            best, at = odds.masked_fill(rows[:, None] == pool, -math.inf).topk(self.donors.shape[1])
            self.donors[rows] = pool[at].to(self.donors)
            self.donor_chances[rows] = best.softmax(1).to(self.belief)

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        whole, text_alone, borrowed = self.weights(batch.ids)
        words = composer.embed_text(batch.text)
        target = composer.target(batch.target)
        other_text = self.data.features.texts[self.borrowed[batch.ids]]

        def aligned(reference: Tensor, words: Tensor, weights: Tensor, trusting: bool = False) -> Tensor:
            similarity = cosines(composer.compose(reference, words)[:, 0], target)
            by_row = robust_by_row(similarity, self.config.tau)
            if trusting:
                by_row = by_row.lerp(infonce_by_row(similarity, self.config.tau), self.confidence)
            return (weights * by_row).sum() / whole.sum().clamp_min(1)

        return {
            "whole": aligned(batch.reference, words, whole, composer.knows_alignment and self.blends_infonce),
            "text_alone": aligned(self.blank.expand_as(batch.reference), words, text_alone),
            "borrowed": aligned(batch.reference, composer.embed_text(other_text), borrowed),
        }

    @property
    def confidence(self) -> Tensor:
        """From 0 where most rows look wrong, to 1 where most look clean."""
        return (2 * self.belief[:, 0].mean().square()).clamp(max=1)

    def weights(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Weigh each row's query as it stands, with its reference left out, and with a borrowed text: [B] each."""
        clean, wrong_reference, wrong_text, _ = self.belief[ids].T
        clean_share = self.belief[:, 0].mean()
        # A second opinion: a doubted row with a small loss may be merely hard, the more so in a clean set.
        pardon = self.confidence * self.clean[ids]
        # A borrowed text is a guess, worth having only where clean rows are scarce.
        return clean + pardon * (1 - clean), wrong_reference, (1 - clean_share).square() * wrong_text

    def judge(self, composer: Composer) -> Verdict:
        """The trained model adds its evidence. The clean set is as large as the estimated clean share."""
        evidence = self.evidence.clone()
        with inferring(composer):
            for ids in self.random_batches():
                batch = self.data.batch(ids.cpu())
                words = composer.embed_text(batch.text)
                target = composer.target(batch.target)
                blank = self.blank.expand_as(batch.reference)
                for kind, parts in enumerate([(batch.reference, words), (blank, words), (batch.reference, 0 * words)]):
                    log_p = (cosines(composer.compose(*parts)[:, 0], target) / self.config.tau).log_softmax(1)
                    evidence[ids, kind] += log_p.diagonal() + math.log(len(ids))  # over chance, as a wrong target has
        trust = evidence[:, 0] - evidence[:, 1:].logsumexp(1)
        if composer.knows_alignment:
            standardised = (self.untrained - self.untrained.mean()) / self.untrained.std().clamp_min(1e-6)
            trust += self.untrained_vote * trust.std() * standardised
        clean = trust.argsort(descending=True).argsort() < self.belief[:, 0].sum()
        return replace(Method.judge(self, composer), trust=trust, clean=clean)
