"""Triplets or pairs over frozen features: all that a method ever sees of the data."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from conesep_lib._support.devices import device_setter, to_device
from conesep_lib.backbones.feature_table import FeatureTable


@dataclass(frozen=True)
class Features:
    images: FeatureTable  # one row for each of the dataset's images
    texts: FeatureTable  # and for each of its texts
    noise: FeatureTable | None  # encoded images of pixel noise, which a user's own vectors may lack
    of_pairs: bool = False

    @property
    def device(self) -> torch.device:
        return self.images.device

    def references(self, rows: Tensor) -> Any:
        """Return these rows of the images, or None for pairs, whose queries have no reference."""
        return None if self.of_pairs else self.images[rows]


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [B] rows of the training set
    reference: Any  # as target, or None for pairs
    text: Tensor  # [B, text features], or token ids [B, L]
    target: Tensor  # [B, image features] or [B, tokens, image features]
    also_right: Tensor | None = None  # for pairs, [B, B]: text i and image j ≠ i are a training pair too

    def __len__(self) -> int:
        return len(self.ids)

    def images(self, references: Tensor, targets: Tensor) -> tuple[Any, Tensor]:
        """Return the references of some rows and the targets of others."""
        return None if self.reference is None else self.reference[references], self.target[targets]


@dataclass(frozen=True)
class TrainingSet:
    features: Features
    triplets: Tensor  # [N, 3] on the CPU, noise and all

    def __len__(self) -> int:
        return len(self.triplets)

    def batch(self, ids: Tensor) -> Batch:
        return self._delivered(ids, self._read(ids))

    def batches(self, order: Tensor, keep_half: bool = False) -> Iterator[Batch]:
        """Yield a batch for each row of `order` [steps, B]. Streamed features are read one batch ahead."""
        if not (self.features.images.streams or self.features.texts.streams):
            yield from (self._delivered(ids, self._read(ids), keep_half) for ids in order)
            return
        with ThreadPoolExecutor(1, initializer=device_setter(self.features.device)) as reader:
            coming = reader.submit(self._read, order[0])
            for step, ids in enumerate(order, 1):
                read = coming.result()
                if step < len(order):
                    coming = reader.submit(self._read, order[step])
                yield self._delivered(ids, read, keep_half)

    def _read(self, ids: Tensor) -> tuple[Any, Tensor, Tensor]:
        reference, text, target = self.triplets[ids].T
        images = self.features.images
        reference = None if self.features.of_pairs else images.read(reference)
        return reference, self.features.texts.read(text), images.read(target)

    def _delivered(self, ids: Tensor, read: tuple[Any, Tensor, Tensor], keep_half: bool = False) -> Batch:
        reference, text, target = read
        images = self.features.images
        reference = None if reference is None else images.deliver(reference, keep_half)
        text = self.features.texts.deliver(text)
        target = images.deliver(target, keep_half)
        return Batch(to_device(ids, images.device), reference, text, target, self.also_right(ids))

    def also_right(self, ids: Tensor) -> Tensor | None:
        """Return `Batch.also_right` for these rows. An image may have many captions, and a caption many images."""
        if not self.features.of_pairs:
            return None
        codes = self.triplets[ids, 1:2] * len(self.features.images) + self.triplets[ids, 2]  # [B, B]
        at = torch.searchsorted(self._pair_codes, codes).clamp_(max=len(self._pair_codes) - 1)
        return to_device((self._pair_codes[at] == codes).fill_diagonal_(False), self.features.device)

    @cached_property
    def _pair_codes(self) -> Tensor:
        return (self.triplets[:, 1] * len(self.features.images) + self.triplets[:, 2]).unique()
