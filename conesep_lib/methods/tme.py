"""TME (CVPR 2025), adapted to our composer: `small_loss`, plus a stand-in for the text and one for the reference."""

import torch
from torch import Tensor, nn

from conesep_lib.composers import Composer
from conesep_lib.composers.features import Batch, TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.small_loss import SmallLoss
from conesep_lib.nbl import robust_loss
from conesep_lib.similarity import as_tokens, cosines

PSEUDO_TEXT_WEIGHT, WEIGHT_BY_DATASET = 0.2, {"fashioniq": 0.1}
LEAST_TAU = 0.01


class LearnedTemperature(nn.Module):
    """S/τ. What is learned is the log of a factor on τ, since the combiner's steps would throw τ itself about."""

    def __init__(self, tau: float) -> None:
        super().__init__()
        self.first, self.log_factor = tau, nn.Parameter(torch.zeros(()))

    def forward(self, similarity: Tensor) -> Tensor:
        return similarity / (self.first * self.log_factor.exp()).clamp_min(LEAST_TAU)


class TME(SmallLoss):
    """Warm-up has three phases: the composer alone, the stand-ins alone, and then all together.

    The authors' code gives them 3, 2 and 1 of its 30 epochs. Here they share `warmup_epochs` in that proportion.
    """

    tasks = ("triplets",)

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.to_words = nn.Linear(composer.width, composer.word_width)
        self.reference_prompt = nn.Parameter(self.typical_reference())
        self.cooled = LearnedTemperature(config.tau)
        self.pseudo_text_weight = WEIGHT_BY_DATASET.get(config.dataset, PSEUDO_TEXT_WEIGHT)

    @property
    def phase(self) -> str:
        sixths = 6 * self.progress / max(self.config.warmup_epochs, 1e-9)
        return "all" if not self.warming_up or sixths >= 5 else "composer" if sixths < 3 else "stand-ins"

    def trained_now(self) -> list[nn.Parameter] | None:
        return [*self.to_words.parameters(), self.reference_prompt] if self.phase == "stand-ins" else None

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        clean, target = self.clean[batch.ids], composer.target(batch.target)
        words = composer.embed_text(batch.text)  # [B, L, W], with padding as zeros

        def aligned(reference: Tensor, words: Tensor, rows: Tensor | None) -> Tensor:
            return robust_loss(self.cooled(cosines(composer.compose(reference, words)[:, 0], target)), 1, rows)

        terms = dict.fromkeys(("robust", "pseudo_text", "text_error", "prompted"), target.new_zeros(()))
        if self.phase != "stand-ins":
            terms["robust"] = aligned(batch.reference, words, clean)
        if self.phase == "composer":
            return terms
        pseudo_words = self.to_words(as_tokens(target - composer.target(batch.reference)))  # [B, T, W]
        mean_word = words.detach().sum(1) / words.ne(0).any(2).sum(1, keepdim=True).clamp_min(1)  # [B, W]
        # Relative to the words' size, which is free to grow: a raw error soon drowns the other terms.
        error = (pseudo_words.mean(1) - mean_word).square().mean(1) / mean_word.square().mean().clamp_min(1e-6)
        return terms | {
            "pseudo_text": self.pseudo_text_weight * aligned(batch.reference, pseudo_words, None),
            "text_error": (error * clean).sum() / clean.sum().clamp_min(1),
            "prompted": aligned(self.reference_prompt.expand_as(batch.reference), words, clean),
        }
