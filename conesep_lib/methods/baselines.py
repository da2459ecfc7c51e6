"""The short baselines, which serve triplets and pairs alike, and the oracle that bounds them."""

from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib.composers import Batch, Composer, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.nbl import robust_loss
from conesep_lib.similarity import cosines, without


def infonce_by_row(similarity: Tensor, tau: float) -> Tensor:
    """Return the cross-entropy of S/τ against the diagonal: [B, B] gives [B]."""
    return -(similarity / tau).log_softmax(1).diagonal()


class InfoNCE(Method):
    """The contrastive loss of ordinary retrieval models, which trusts every row."""

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        return {"infonce": self.each_way(infonce_by_row, self.similarity(composer, batch), self.config.tau).mean()}


class EarlyStoppedInfoNCE(InfoNCE):
    """InfoNCE for only as many epochs as it gains on held-out training rows, which are as noisy as the rest."""

    stops_early = True
    runs_distributed = False


class Robust(Method):
    """L_robust alone: the complementary loss of RCL, which only pushes non-matching pairs apart."""

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        return {"robust": self.each_way(robust_loss, self.similarity(composer, batch), self.config.tau)}


def low_loss_probability(losses: Tensor) -> Tensor:
    """Return each loss's chance of belonging to the lower of two Gaussians: [N] gives [N]."""
    from sklearn.mixture import GaussianMixture

    spread = losses.max() - losses.min()
    if not spread > 0:
        return torch.ones_like(losses)  # equal losses give no reason to doubt any triplet
    scaled = ((losses - losses.min()) / spread).cpu().double().numpy()[:, None]
    mixture = GaussianMixture(2, reg_covar=5e-4, random_state=0).fit(scaled)
    return torch.from_numpy(mixture.predict_proba(scaled)[:, mixture.means_.argmin()]).to(losses)


class OnCleanRows(Method):
    """L_robust on the rows of a clean set."""

    clean: Tensor  # [N] bool

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.register_buffer("clean", torch.ones(len(data), dtype=torch.bool))

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        similarity = self.similarity(composer, batch)
        return {"robust": self.each_way(robust_loss, similarity, self.config.tau, self.clean[batch.ids])}


class SmallLoss(OnCleanRows):
    """Each epoch, a two-part mixture over the losses decides which rows are clean."""

    def start_epoch(self, composer: Composer) -> None:
        if not self.warming_up:
            self.clean.copy_(low_loss_probability(self.losses(composer)) > 0.5)

    def judge(self, composer: Composer) -> Verdict:
        losses = self.losses(composer)
        return replace(super().judge(composer), trust=-losses, clean=low_loss_probability(losses) > 0.5)

    def losses(self, composer: Composer) -> Tensor:
        """Return each row's InfoNCE loss within a random batch: [N]."""
        queries, targets = self.embed_all(composer)
        losses = queries.new_empty(len(queries))
        for ids in self.random_batches():
            similarity = without(cosines(queries[ids], targets[ids]), self.data.also_right(ids.cpu()))
            losses[ids] = self.each_way(infonce_by_row, similarity, self.config.tau)
        return losses


class Oracle(OnCleanRows):
    """A control, and no method: its clean rows are those that the noise record names."""

    is_told_the_truth = True
    why_not_clean = "the added noise changed this row"

    def judge(self, composer: Composer) -> Verdict:
        return replace(super().judge(composer), trust=self.clean.float(), clean=self.clean)
