"""SPRC (ICLR 2024), adapted to our composer: InfoNCE, with a sentence-level prompt that stands for the reference.

The composer already turns the reference into a prompt for the text. SPRC adds one learned prompt for all references:
the text must find the target from that alone, and each reference's own prompt is drawn towards it.
"""

import torch
from torch import Tensor, nn

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.base import Method
from conesep_lib.methods.infonce import infonce_by_row
from conesep_lib.methods.tme import LearnedTemperature
from conesep_lib.similarity import as_tokens, cosines

TEXT_ONLY_WEIGHT = ALIGN_WEIGHT = 0.4


class SPRC(Method):
    tasks = ("triplets",)

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.sentence_prompt = nn.Parameter(self.typical_reference())
        self.cooled = LearnedTemperature(config.tau)

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        words, target = composer.embed_text(batch.text), composer.target(batch.target)

        def contrasted(reference: Tensor) -> Tensor:
            return infonce_by_row(self.cooled(cosines(composer.compose(reference, words)[:, 0], target)), 1).mean()

        shared = self.sentence_prompt.expand_as(batch.reference)
        with torch.no_grad():
            aim = as_tokens(composer.target(shared)).mean(1)  # [B, D]
        own = as_tokens(composer.target(batch.reference)).mean(1)
        return {
            "infonce": contrasted(batch.reference),
            "text_only": TEXT_ONLY_WEIGHT * contrasted(shared),
            "align": ALIGN_WEIGHT * (own - aim).square().sum(1).mean(),
        }
