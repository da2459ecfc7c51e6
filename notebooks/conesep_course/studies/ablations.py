"""Methods with one part changed, where no setting can express the change."""

import torch
from torch import Tensor

from conesep_lib import btu, gfq
from conesep_lib.composers import Composer, inferring
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.loss import ConeSepLoss
from conesep_lib.methods.base import Method
from conesep_lib.methods.baselines import InfoNCE
from conesep_lib.methods.conesep import ConeSep
from conesep_lib.methods.conesep_plus import ConeSepPlus
from conesep_lib.similarity import paired_cosines


class NoBoundary(ConeSep):
    """𝔹 = 0."""

    def boundary(self, composer: Composer, batch: Batch, samples: int) -> Tensor:
        return torch.zeros((), device=batch.ids.device)


class NoFidelity(ConeSep):
    """No fidelity, and so no ω: a triplet is clean if S_ii lies above 𝔹."""

    def select(self, composer: Composer, batch: Batch, matching: Tensor) -> Tensor:
        return matching > self.boundary(composer, batch, self.config.boundary_samples)

    def split(self, fidelity: Tensor) -> Tensor:
        return fidelity > 0  # for the verdict: the same rows


class NoNegativePrompt(ConeSep):
    """Fneg is composed with a prompt of zeros, which is never trained."""

    needs_prompts = True

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        composer.negative_prompt.requires_grad_(False).zero_()


class NoMask(ConeSep):
    def plan(self, joint: Tensor, clean: Tensor) -> Tensor:
        return btu.transport(joint, None, self.config.epsilon, with_errors=False).plan


class NoRobust(ConeSep):
    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        return {name: term for name, term in super().forward(composer, batch).items() if name != "robust"}


class AllRowsLoss(ConeSepLoss):
    def robust(self, similarity: Tensor, clean: Tensor | None) -> Tensor:
        return super().robust(similarity, None)


class RobustOnAllRows(ConeSep):
    """L_robust also runs on the rows that GFQ calls noisy."""

    loss_class = AllRowsLoss


class JudgedWithoutDropout(ConeSep):
    """GFQ takes S_ii and 𝔹 from a second pass, with dropout off."""

    def select(self, composer: Composer, batch: Batch, matching: Tensor) -> Tensor:
        with inferring(composer):
            steady = paired_cosines(composer.query(batch.reference, batch.text), composer.target(batch.target))
            return super().select(composer, batch, steady)


class JudgedOverEpochs(ConeSep):
    """GFQ takes each row's mean fidelity over all its visits, those of the warm-up included."""

    total: Tensor  # [N] the sum of a row's fidelities
    visits: Tensor  # [N]

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.register_buffer("total", torch.zeros(len(data)))
        self.register_buffer("visits", torch.zeros(len(data)))

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        if self.warming_up:
            with torch.no_grad():
                matching = self.similarity(composer, batch).diagonal()
            self.select(composer, batch, matching)
        return super().forward(composer, batch)

    def select(self, composer: Composer, batch: Batch, matching: Tensor) -> Tensor:
        boundary = self.boundary(composer, batch, self.config.boundary_samples)
        self.total[batch.ids] += gfq.fidelity(matching, boundary)
        self.visits[batch.ids] += 1
        return self.split(self.total[batch.ids] / self.visits[batch.ids])


# With the composer's dropout off: how much of a method's lead would plain regularisation give?


class NoDropout(Method):
    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        composer.set_dropout(0.0)


class InfoNCENoDropout(NoDropout, InfoNCE):
    pass


class ConeSepNoDropout(NoDropout, ConeSep):
    pass


# `conesep_plus` with one part taken out. Without the links it is `small_loss`.


class NoTextAlone(ConeSepPlus):
    def weights(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whole, text_alone, borrowed = super().weights(ids)
        return whole, 0 * text_alone, borrowed


class NoBorrowing(ConeSepPlus):
    def weights(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        whole, text_alone, borrowed = super().weights(ids)
        return whole, text_alone, 0 * borrowed


class NoPardon(ConeSepPlus):
    def weights(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.belief[ids, 0], *super().weights(ids)[1:]


class NoInfoNCE(ConeSepPlus):
    blends_infonce = False


class NoUntrainedVote(ConeSepPlus):
    untrained_vote = 0.0
