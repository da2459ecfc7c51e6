"""The trainable part of the model: it turns frozen features into Fc, Fneg and Ft."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers.features import Batch, Features, TrainingSet
from conesep_lib.errors import ConeSepError


class Composer(nn.Module, ABC):
    """Callers get float32 unit vectors. Only what lies inside runs in bf16, never a similarity or a loss.

    On pairs the reference is None, and the query is made from the text alone.
    """

    prompt: nn.Parameter
    negative_prompt: nn.Parameter
    width: int  # D, of the vectors that are compared
    word_width: int  # W, of an embedded text
    inference_batch = 128
    is_small = True  # so small that, on a CPU, one thread trains it about as fast as several
    knows_alignment = False  # whether `pooled` puts images and texts in one space
    takes_pairs = True
    has_prompts = True
    takes_half = False  # whether it accepts image features in half precision
    task = "triplets"  # or "pairs": what a run folder says that it was trained on
    bf16 = False

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Self:
        """Build the composer that the backbone asked for in `spec`, which also has `image_width` and `text_width`."""
        raise NotImplementedError

    @abstractmethod
    def pooled(self, batch: Batch) -> list[Tensor]:
        """Return reference, text and target as one vector each, [B, features], with nothing learned from triplets.

        A pair gives only its text and its image.
        """

    @abstractmethod
    def embed_text(self, text: Tensor) -> Tensor:
        """Turn cached text features into words [B, L, W], with padding as rows of zeros."""

    @abstractmethod
    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        """Join a reference and its words into one vector for each of the P stacked prompts: [B, P, D]."""

    @abstractmethod
    def _project(self, image: Tensor) -> Tensor:
        """Turn image features into a target: [B, D], or [B, T, D] where a target has T tokens."""

    def calibrate(self, data: TrainingSet) -> None:
        """Take any statistics that are needed from the training set, before the first step."""

    def learners(self) -> list[nn.Parameter]:
        """Return the parameters of which one at least must get a gradient for the scores to change."""
        return list(self.parameters())

    def set_dropout(self, rate: float) -> None:
        layers = [module for module in self.modules() if isinstance(module, nn.Dropout)]
        if rate and not layers:
            raise ConeSepError("dropout: the composer has no nn.Dropout layer to set. Add one, or leave it at auto.")
        for layer in layers:
            layer.p = rate
        for module in self.modules():
            if hasattr(module, "attention_dropout"):  # the Q-Former keeps this rate as a plain number
                module.attention_dropout = rate  # type: ignore[assignment]

    def compose(self, reference: Tensor, words: Tensor, with_negative: bool = False) -> Tensor:
        """Compose from an embedded text, or a stand-in for one: [B, 1, D] holding Fc, or [B, 2, D] with Fneg too."""
        prompts = torch.stack([self.prompt, self.negative_prompt]) if with_negative else self.prompt[None]
        with self._precision():
            composed = self._fuse(reference, words, prompts)
        return _unit(composed.float())

    def query(self, reference: Tensor, text: Tensor) -> Tensor:
        """Return the query Fc: [B, D]."""
        return self.compose(reference, self.embed_text(text)).squeeze(1)

    def query_and_negative(self, reference: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """Return Fc and Fneg, each [B, D]. They differ in their prompt alone."""
        query, negative = self.compose(reference, self.embed_text(text), with_negative=True).unbind(1)
        return query, negative

    def target(self, image: Tensor) -> Tensor:
        """Return the target Ft: [B, D] or [B, T, D]."""
        with self._precision():
            projected = self._project(image)
        return _unit(projected.float())

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.prompt.device.type, torch.bfloat16) if self.bf16 else nullcontext()


class Twins(Composer):
    """Two composers as one, for methods that train two networks.

    A vector is the two networks' unit vectors end to end, so a cosine is the mean of their two cosines.
    """

    def __init__(self, first: Composer, second: Composer) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList([first, second])
        self.width = 2 * first.width
        self.word_width = 2 * first.word_width
        self.inference_batch = first.inference_batch
        self.is_small = first.is_small
        self.knows_alignment = first.knows_alignment

    @staticmethod
    def apart(vectors: Tensor) -> Tensor:
        """Return each network's own unit vectors: [B, 2D] gives [2, B, D]."""
        return normalize(torch.stack(vectors.chunk(2, dim=-1)), dim=-1)

    @property
    def network(self) -> nn.Module:
        raise ConeSepError(
            "This method trains two networks and averages their similarities. They are composer.networks[0].network "
            "and composer.networks[1].network; composer.query and composer.target use both."
        )

    @property
    def prompt(self) -> Any:  # type: ignore[override]
        return torch.cat([each.prompt for each in self.networks], dim=-1)

    @property
    def negative_prompt(self) -> Any:  # type: ignore[override]
        return torch.cat([each.negative_prompt for each in self.networks], dim=-1)

    def calibrate(self, data: TrainingSet) -> None:
        for each in self.networks:
            each.calibrate(data)

    def learners(self) -> list[nn.Parameter]:
        return [weights for each in self.networks for weights in each.learners()]

    def pooled(self, batch: Batch) -> list[Tensor]:
        return self.networks[0].pooled(batch)

    def embed_text(self, text: Tensor) -> Tensor:
        return torch.cat([each.embed_text(text) for each in self.networks], dim=-1)

    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        shares = zip(self.networks, words.chunk(2, dim=-1), prompts.chunk(2, dim=-1), strict=True)
        return torch.cat([normalize(each._fuse(reference, *own), dim=-1) for each, *own in shares], dim=-1)

    def _project(self, image: Tensor) -> Tensor:
        return torch.cat([normalize(each._project(image), dim=-1) for each in self.networks], dim=-1)


class _Unit(torch.autograd.Function):
    """`normalize` with its gradient written out. Left to autograd, it takes about twice as many operations."""

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> Tensor:
        length = vectors.norm(dim=-1, keepdim=True).clamp_min(1e-12)
        unit = vectors / length
        context.save_for_backward(length, unit)
        return unit

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        length, unit = context.saved_tensors
        along = (gradient * unit).sum(-1, keepdim=True)  # this part would change only a vector's length
        return gradient.addcmul(unit, along, value=-1) / length


def _unit(vectors: Tensor) -> Tensor:
    return _Unit.apply(vectors) if vectors.requires_grad else normalize(vectors, dim=-1)


@contextmanager
def inferring(composer: Composer) -> Iterator[None]:
    """Turn off dropout and gradients for a while."""
    was_training = composer.training
    composer.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        composer.train(was_training)


def embed_queries(composer: Composer, features: Features, triplets: Tensor) -> Tensor:
    """Return Fc of each triplet: [N, 3] gives [N, D]."""
    with inferring(composer):
        chunks = triplets.split(composer.inference_batch)
        return torch.cat([composer.query(features.references(c[:, 0]), features.texts[c[:, 1]]) for c in chunks])


def embed_images(composer: Composer, images: FeatureTable, rows: Tensor) -> Tensor:
    """Return Ft of each image: [N] gives [N, (T,) D]."""
    with inferring(composer):
        return torch.cat([composer.target(images[chunk]) for chunk in rows.split(composer.inference_batch)])
