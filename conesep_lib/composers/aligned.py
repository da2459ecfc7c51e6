"""A composer for backbones whose images and texts share a space. It starts from what they know, and stays near it."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from conesep_lib.composers.base import Composer
from conesep_lib.composers.combiner import DROPOUT, ByteDropout
from conesep_lib.composers.features import Batch, TrainingSet

WIDTH, IMAGE_HIDDEN, HIDDEN = 256, 128, 256
TEXT_GAIN = 3.0
KEPT = 0.7  # of each learned correction, once training is over


class Aligned(Composer):
    """Untrained, Fc is the reference plus three times the text, and Ft the image, each less its own kind's mean.

    Most of such a vector says only "an image" or "a text". The rest is turned to its WIDTH principal axes, and the
    layers learn corrections to it, from zero.
    """

    inference_batch = 512
    knows_alignment = True
    means: Tensor  # [2, features] of the images and the texts
    scales: Tensor  # [2]
    axes: Tensor  # [features, D]

    def __init__(self, features: int) -> None:
        super().__init__()
        self.width = self.word_width = width = min(features, WIDTH)
        self.register_buffer("means", torch.zeros(2, features))
        self.register_buffer("scales", torch.ones(2))
        self.register_buffer("axes", torch.eye(features, width))
        self.image_hidden, self.image_output = nn.Linear(width, IMAGE_HIDDEN), nn.Linear(IMAGE_HIDDEN, width)
        self.text_output = nn.Linear(width, width)
        self.hidden, self.gate_and_shift = nn.Linear(2 * width, HIDDEN), nn.Linear(HIDDEN, 2 * width)
        self.prompt = nn.Parameter(0.5 * torch.randn(HIDDEN))
        self.negative_prompt = nn.Parameter(0.5 * torch.randn(HIDDEN))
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
        hidden = gelu(self.hidden(torch.cat([image, words], dim=2)) + prompts)  # [B, P, HIDDEN]
        gate, shift = (self._kept * self.gate_and_shift(self.dropout(hidden))).chunk(2, dim=2)  # [B, P, D] each
        return 2 * gate.sigmoid() * image + shift + words

    def _centred(self, features: Tensor, kind: int) -> Tensor:
        return (features - self.means[kind]) @ self.axes * self.scales[kind]

    @property
    def _kept(self) -> float:
        return 1.0 if self.training else KEPT
