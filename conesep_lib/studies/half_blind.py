"""Queries from the image alone or the text alone: what is left to gain by composing them."""

from torch import Tensor

from conesep_lib.composers import Composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.config import Config
from conesep_lib.methods.robust import Robust


class HalfBlind(Robust):
    """L_robust with one input of the query zeroed, in training and in evaluation alike."""

    tasks = ("triplets",)
    gains: tuple[int, int]  # on the reference and on the text

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        compose, (image_gain, text_gain) = composer.compose, self.gains

        def blinded(reference: Tensor, words: Tensor, with_negative: bool = False) -> Tensor:
            return compose(image_gain * reference, text_gain * words, with_negative)

        composer.compose = blinded  # type: ignore[method-assign]


class ImageOnly(HalfBlind):
    gains = (1, 0)


class TextOnly(HalfBlind):
    gains = (0, 1)
