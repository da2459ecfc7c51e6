"""In place of a backbone and its cache: vectors that came with the dataset."""

from typing import Any

import torch
from torch import Tensor

from conesep_lib._support.digests import digest
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.datasets.base import Images, Vectors
from conesep_lib.errors import ConeSepError


class GivenFeatures:
    """It answers as a FeatureCache does."""

    def __init__(self, vectors: Vectors, device: torch.device) -> None:
        self._vectors, self.device = vectors, device
        noise = [] if vectors.noise is None else [vectors.noise]
        self.composer_spec: dict[str, Any] = {"kind": "aligned"} if vectors.shared_space else {"kind": "combiner"}
        self.fingerprint = self.weights_digest = digest(vectors.texts, *noise, repr(self.composer_spec))

    def images(self, images: Images) -> FeatureTable:
        return FeatureTable.of(self._vectors.images, self.device)

    def texts(self, texts: list[str]) -> FeatureTable:
        if len(texts) > len(self._vectors.texts):
            raise ConeSepError("noise: it wrote new texts, and the dataset embeddings has no backbone to read them.")
        return FeatureTable.of(self._vectors.texts, self.device)

    def overflows(self, texts: list[str]) -> Tensor:
        return torch.zeros(len(texts), dtype=torch.bool)

    def noise(self) -> FeatureTable | None:
        return None if self._vectors.noise is None else FeatureTable.of(self._vectors.noise, self.device)

    def composer_weights(self) -> dict[str, Tensor]:
        return {}

    def release_backbone(self) -> None:
        """There is none."""
