"""The two small composers over one vector for each image and text. In both, the text gates the reference and shifts it.

`Combiner` learns its own space. `Aligned` is for backbones whose images and texts already share one.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, layer_norm

from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers.base import Composer
from conesep_lib.composers.features import Batch, TrainingSet

WIDTH = 128
IMAGE_HIDDEN = 256
HIDDEN = 512
AXES = 256  # the most that Aligned keeps
ALIGNED_IMAGE_HIDDEN = 128
ALIGNED_HIDDEN = 256
KEPT = 0.7  # of each of Aligned's learned corrections, once training is over
DROPOUT = 0.25
TEXT_GAIN = 3.0  # a text that starts quieter than the image is ignored for the first epochs
ZERO = torch.zeros(())


class OverVectors(Composer):
    """A composer that is given one vector for each image and each text, and keeps their training set's statistics."""

    inference_batch = 512

    def __init__(self, image_groups: Sequence[int], text_width: int) -> None:
        super().__init__()
        self.image_input = Standardised(image_groups)
        self.text_input = Standardised([text_width])

    def calibrate(self, data: TrainingSet) -> None:
        self.image_input.calibrate(data.features.images, data.triplets[:, [0, 2]].unique())
        self.text_input.calibrate(data.features.texts, data.triplets[:, 1].unique())

    def pooled(self, batch: Batch) -> list[Tensor]:
        reference = [] if batch.reference is None else [self.image_input(batch.reference)]
        return [*reference, self.text_input(batch.text), self.image_input(batch.target)]


class Combiner(OverVectors):
    """Fc = gate ⊙ reference + shift. One image head serves reference and target.

    With `shared_space`, which some stored runs have, the layers start as zero corrections to the backbone's own
    vectors. The first Fc is then image + text, and the first Ft is the image.
    """

    def __init__(self, image_width: int, text_width: int, shared_space: bool, image_groups: Sequence[int] = ()) -> None:
        super().__init__(image_groups or [image_width], text_width)
        self.shared_space = shared_space
        width = image_width if shared_space else WIDTH
        self.width = self.word_width = width
        self.image_hidden = nn.Linear(image_width, IMAGE_HIDDEN)
        self.image_output = nn.Linear(IMAGE_HIDDEN, width)
        self.text_output = nn.Linear(text_width, width)
        self.hidden = nn.Linear(2 * width, HIDDEN)
        self.gate_and_shift = nn.Linear(HIDDEN, 2 * width)
        self.prompt = nn.Parameter(0.5 * torch.randn(HIDDEN))
        self.negative_prompt = nn.Parameter(0.5 * torch.randn(HIDDEN))
        self.dropout = ByteDropout(DROPOUT)
        if shared_space:
            for layer in (self.image_output, self.text_output, self.gate_and_shift):
                nn.init.zeros_(layer.weight)
                nn.init.zeros_(layer.bias)

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Self:
        return cls(
            spec["image_width"], spec["text_width"], spec.get("shared_space", False), spec.get("image_groups", ())
        )

    def embed_text(self, text: Tensor) -> Tensor:
        words = self.text_output(self.dropout(self.text_input(text)))
        return self._around(text, words if self.shared_space else TEXT_GAIN * words)[:, None]  # [B, 1, W]

    def _project(self, image: Tensor) -> Tensor:
        hidden = gelu(self.image_hidden(self.dropout(self.image_input(image))))
        return self._around(image, self.image_output(hidden))

    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        image = torch.zeros_like(words) if reference is None else self._project(reference)[:, None]  # [B, 1, D]
        hidden = gelu(self.hidden(torch.cat([image, words], dim=2)) + prompts)  # [B, P, HIDDEN]
        gate, shift = self.gate_and_shift(self.dropout(hidden)).chunk(2, dim=2)  # [B, P, D] each
        if self.shared_space:
            return 2 * gate.sigmoid() * image + shift + words
        return gate.sigmoid() * image + shift

    def _around(self, frozen: Tensor, learned: Tensor) -> Tensor:
        # A unit vector's entries are tiny; scaled up, the first steps of Adam do not drown it.
        return learned + frozen * math.sqrt(self.width) if self.shared_space else learned


class Aligned(Composer):
    """A composer that starts from what the backbone knows, and stays near it.

    Untrained, Fc is the reference plus three times the text, and Ft the image, each less its own kind's mean.
    Most of such a vector says only "an image" or "a text". The rest is turned to its AXES principal axes, and the
    layers learn corrections to it, from zero.
    """

    inference_batch = 512
    knows_alignment = True
    means: Tensor  # [2, features] of the images and the texts
    scales: Tensor  # [2]
    axes: Tensor  # [features, D]

    def __init__(self, features: int) -> None:
        super().__init__()
        width = min(features, AXES)
        self.width = self.word_width = width
        self.register_buffer("means", torch.zeros(2, features))
        self.register_buffer("scales", torch.ones(2))
        self.register_buffer("axes", torch.eye(features, width))
        self.image_hidden = nn.Linear(width, ALIGNED_IMAGE_HIDDEN)
        self.image_output = nn.Linear(ALIGNED_IMAGE_HIDDEN, width)
        self.text_output = nn.Linear(width, width)
        self.hidden = nn.Linear(2 * width, ALIGNED_HIDDEN)
        self.gate_and_shift = nn.Linear(ALIGNED_HIDDEN, 2 * width)
        self.prompt = nn.Parameter(0.5 * torch.randn(ALIGNED_HIDDEN))
        self.negative_prompt = nn.Parameter(0.5 * torch.randn(ALIGNED_HIDDEN))
        self.dropout = ByteDropout(DROPOUT)
        for layer in (self.image_output, self.text_output, self.gate_and_shift):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Self:
        return cls(spec["image_width"])

    def calibrate(self, data: TrainingSet) -> None:
        """Means, sizes and axes come from the training set's images and texts, and not from how they are paired."""
        covariances = []
        for kind, (table, columns) in enumerate([(data.features.images, [0, 2]), (data.features.texts, [1])]):
            rows = data.triplets[:, columns].unique()
            self.means[kind] = torch.stack([table[chunk].sum(0) for chunk in rows.split(4096)]).sum(0) / len(rows)
            centred = (table[chunk] - self.means[kind] for chunk in rows.split(4096))
            covariance = torch.stack([each.T @ each for each in centred]).sum(0) / len(rows)
            size = covariance.diagonal().mean().clamp_min(1e-12)
            self.scales[kind] = (size * len(covariance) / self.width).rsqrt()
            covariances.append((covariance / size).cpu().double())
        axes = torch.linalg.eigh(covariances[0] + covariances[1] / 2).eigenvectors[:, -self.width :]
        self.axes.copy_(axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign())  # eigh's signs are arbitrary

    def pooled(self, batch: Batch) -> list[Tensor]:
        reference = [] if batch.reference is None else [self._centred(batch.reference, 0)]
        return [*reference, self._centred(batch.text, 1), self._centred(batch.target, 0)]

    def embed_text(self, text: Tensor) -> Tensor:
        words = self._centred(text, 1)
        return (TEXT_GAIN * words).add(self.text_output(self.dropout(words)), alpha=self._kept)[:, None]  # [B, 1, W]

    def _project(self, image: Tensor) -> Tensor:
        image = self._centred(image, 0)
        return image.add(self.image_output(gelu(self.image_hidden(self.dropout(image)))), alpha=self._kept)

    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        image = torch.zeros_like(words) if reference is None else self._project(reference)[:, None]  # [B, 1, D]
        hidden = gelu(self.hidden(torch.cat([image, words], dim=2)) + prompts)  # [B, P, ALIGNED_HIDDEN]
        gate, shift = (self._kept * self.gate_and_shift(self.dropout(hidden))).chunk(2, dim=2)  # [B, P, D] each
        return 2 * gate.sigmoid() * image + shift + words

    def _centred(self, features: Tensor, kind: int) -> Tensor:
        return (features - self.means[kind]) @ self.axes * self.scales[kind]

    @property
    def _kept(self) -> float:
        return 1.0 if self.training else KEPT


class Standardised(nn.Module):
    """Standardise each feature over the training set, then each row over its features.

    Each group of features (a stage of a ResNet) gets the same total variance. Otherwise the widest, which
    mostly tells one photograph from another, drowns the rest and makes wrong triplets easy to memorise.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, groups: Sequence[int]) -> None:
        super().__init__()
        self.groups = groups
        self.register_buffer("mean", torch.zeros(sum(groups)))
        self.register_buffer("scale", torch.ones(sum(groups)))

    def calibrate(self, table: FeatureTable, rows: Tensor) -> None:
        chunks = rows.split(4096)
        mean = torch.stack([table[chunk].sum(0) for chunk in chunks]).sum(0) / len(rows)
        variance = torch.stack([(table[chunk] - mean).square().sum(0) for chunk in chunks]).sum(0) / len(rows)
        self.mean.copy_(mean)
        # The floor keeps a feature that is constant in training from blowing up on other images.
        self.scale.copy_((variance + 1e-3 * variance.mean() + 1e-12).rsqrt())
        for scale in self.scale.split(list(self.groups)):
            scale /= math.sqrt(len(scale))

    def forward(self, features: Tensor) -> Tensor:
        return layer_norm((features - self.mean).mul_(self.scale), self.mean.shape)


class ByteDropout(nn.Dropout):
    """On a CPU, torch's dropout costs more than the layer after it. This draws a byte for each unit instead."""

    def forward(self, input: Tensor) -> Tensor:
        dropped = self.p * 256
        if not (self.training and input.is_cpu and dropped % 1 == 0 and dropped < 256):
            return dropout(input, self.p, self.training)
        words = input.new_empty(input.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.uint8)[: input.numel()].view(input.shape).ge_(int(dropped))
        return torch.addcmul(ZERO, input, keep, value=1 / (1 - self.p))
