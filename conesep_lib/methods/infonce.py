"""InfoNCE: the contrastive loss of ordinary retrieval models, which trusts every triplet."""

from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch
from conesep_lib.methods.base import Method


def infonce_by_row(similarity: Tensor, tau: float) -> Tensor:
    """Cross-entropy of S/τ against the diagonal: [B, B] gives [B]."""
    return -(similarity / tau).log_softmax(1).diagonal()


class InfoNCE(Method):
    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        return {"infonce": self.each_way(infonce_by_row, self.similarity(composer, batch), self.config.tau).mean()}


class EarlyStoppedInfoNCE(InfoNCE):
    """InfoNCE for only as many epochs as it gains on held-out training rows, which are as noisy as the rest."""

    stops_early = True
    runs_distributed = False
