"""NCR (Huang et al., NeurIPS 2021), adapted to our composer: two networks pick the clean pairs for each other.

A pair's soft label sets the margin of its triplet loss, so a pair that looks wrong is hardly pulled together.
docs/pairs.md lists where we depart from the authors' code.
"""

from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib.composers import Composer, Twins
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.methods.baselines import low_loss_probability

MARGIN, CURVE = 0.2, 10  # α and m


def triplet_losses(similarity: Tensor, negatives: Tensor, margin: Tensor | float, semi_hard: bool) -> Tensor:
    """Return each pair's mean hinge, or its hinge against one negative, summed over both directions: [2, B].

    `similarity` is [2, B, B], one matrix for each network. `negatives` is [B, B] bool, and `margin` a number or [2, B].
    The semi-hard negative is the most similar one that the pair still beats. The authors take the hardest of all,
    but our networks seldom beat that one, and then lower their loss by making all cosines equal.
    """
    own = similarity.diagonal(dim1=1, dim2=2)
    losses = []
    for scores, counted in ((similarity, negatives), (similarity.mT, negatives.T)):
        hinges = ((margin - own)[:, :, None] + scores).relu() * counted
        beaten = scores < own[:, :, None]
        losses.append((hinges * beaten).amax(2) if semi_hard else hinges.sum(2) / counted.sum(1).clamp_min(1))
    return losses[0] + losses[1]


def prediction(similarity: Tensor, negatives: Tensor) -> Tensor:
    """Return P, which is how much of the margin a pair reaches, as a share of the same for the top tenth: [2, B]."""
    reached = (MARGIN - triplet_losses(similarity, negatives, MARGIN, semi_hard=False) / 2).clamp_min(0)
    top_tenth = reached.topk(len(negatives) // 10 + 1).values.mean(1, keepdim=True)
    return (reached / top_tenth.clamp_min(1e-6)).clamp(max=1)


class NCR(Method):
    tasks = ("pairs",)
    composer_settings = {"twins": True}
    clean_chance: Tensor  # [2, N] w, by each network's own losses

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.register_buffer("clean_chance", torch.ones(2, len(data)))

    def start_epoch(self, composer: Composer) -> None:
        if not self.warming_up:
            self.clean_chance.copy_(torch.stack([low_loss_probability(each) for each in self.losses(composer)]))

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        query, target = composer.query(batch.reference, batch.text), composer.target(batch.target)
        similarity, negatives = _by_network(query, target, batch.also_right)
        if self.warming_up:
            return {"triplet": triplet_losses(similarity, negatives, MARGIN, semi_hard=False).mean()}
        chance = self.clean_chance[:, batch.ids].flip(0)  # each network trains on the other's partition
        predicted = prediction(similarity.detach(), negatives)
        label = torch.where(chance > 0.5, chance + (1 - chance) * predicted, predicted.mean(0))
        margin = MARGIN * (CURVE**label - 1) / (CURVE - 1)
        is_second_half = self.epoch >= (self.config.warmup_epochs + self.config.epochs) // 2
        trained_on = (chance > 0.5) | is_second_half
        return {"triplet": (trained_on * triplet_losses(similarity, negatives, margin, semi_hard=True)).mean()}

    def judge(self, composer: Composer) -> Verdict:
        losses = self.losses(composer).mean(0)
        return replace(super().judge(composer), trust=-losses, clean=low_loss_probability(losses) > 0.5)

    def losses(self, composer: Composer) -> Tensor:
        """Each pair's warm-up loss within a random batch, under each network: [2, N]."""
        queries, targets = self.embed_all(composer)
        losses = queries.new_empty(2, len(queries))
        for ids in self.random_batches():
            similarity, negatives = _by_network(queries[ids], targets[ids], self.data.also_right(ids.cpu()))
            losses[:, ids] = triplet_losses(similarity, negatives, MARGIN, semi_hard=False)
        return losses


def _by_network(query: Tensor, target: Tensor, also_right: Tensor | None) -> tuple[Tensor, Tensor]:
    """S [2, B, B], and which of its entries are negatives [B, B]."""
    others = ~torch.eye(len(query), dtype=torch.bool, device=query.device)
    return Twins.apart(query) @ Twins.apart(target).mT, others if also_right is None else others & ~also_right
