"""L_robust alone: the complementary loss of RCL, which only pushes non-matching pairs apart."""

from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch
from conesep_lib.methods.base import Method
from conesep_lib.nbl import robust_loss


class Robust(Method):
    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        return {"robust": self.each_way(robust_loss, self.similarity(composer, batch), self.config.tau)}
