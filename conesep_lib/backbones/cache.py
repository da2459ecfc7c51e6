"""The feature cache: each image and text is encoded once, and the backbone is loaded only to do so."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from conesep_lib._support.digests import digest, weights_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import cache_root, read_json, write_json, write_tensors
from conesep_lib.backbones import family_of
from conesep_lib.backbones.base import Backbone, Encoder, encode_images, encode_noise, encode_texts
from conesep_lib.backbones.feature_table import DAMAGED, Compute, FeatureTable, Location, exclusive, fetch_rows
from conesep_lib.datasets.base import Images, Vectors
from conesep_lib.errors import ConeSepError

FORMAT = 1
NOISE_POOL = 128  # images


class FeatureCache:
    """One backbone's features, in a folder of the cache that its key and its weights name."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self.backbone = backbone
        self.device = device
        self._key = backbone.key()
        self._root = cache_root() / f"features-v{FORMAT}" / self._key
        self._description = self._read_description() or self._describe()
        self._lower_case = False
        if backbone.version > 1 and family_of(backbone.name).one_cache:
            if "needs_lower_case" not in self._description:  # described by version 1, which did not ask
                self._description = self._describe()
            self._lower_case = self._description["needs_lower_case"]
        self.composer_spec: dict[str, Any] = self._description["composer"]

    @property
    def weights_digest(self) -> str:
        return self._description["weights"]

    @property
    def fingerprint(self) -> str:
        return digest(self._key, self.weights_digest, *(["lower case"] if self._lower_case else []))

    @cached_property
    def encoder(self) -> Encoder:
        return self.backbone.load(self.device)

    def images(self, images: Images) -> FeatureTable:
        return self._table("images", images.digests, lambda at: encode_images(self.checked_encoder, images.open, at))

    def texts(self, texts: list[str]) -> FeatureTable:
        texts = self._as_read(texts)
        by_length = sorted(texts, key=len)  # batches of like length waste little on padding
        locations = self._fetch(
            "texts",
            [digest(text) for text in by_length],
            lambda at: encode_texts(self.checked_encoder, [by_length[i] for i in at]),
        )
        location_of = dict(zip(by_length, locations, strict=True))
        return FeatureTable([location_of[text] for text in texts], self.device)

    def overflows(self, texts: list[str]) -> Tensor:
        """Say which texts the backbone cannot read to their end: [len(texts)] bool."""

        def compute(at: list[int]) -> Iterator[Tensor]:
            yield self.checked_encoder.overflows([texts[i] for i in at])[:, None]

        table = self._table("overflows", [digest(text) for text in self._as_read(texts)], compute)
        return table[torch.arange(len(texts))][:, 0].bool().cpu()

    def noise(self) -> FeatureTable:
        """Return a pool of encoded images of pixel noise, from which the authors' code takes its boundary."""
        keys = [f"gaussian-{seed}" for seed in range(NOISE_POOL)]
        return self._table("gaussian noise", keys, lambda at: encode_noise(self.checked_encoder, at))

    def composer_weights(self) -> dict[str, Tensor]:
        """Return the composer's pretrained start, which is kept here so that it can be had without the backbone."""
        path = self._root / self.weights_digest / "composer.safetensors"
        try:
            weights = load_file(path)
            if weights_digest(weights) == self._description["composer_weights"]:
                return weights
        except (OSError, SafetensorError):
            pass
        notice(DAMAGED.format(path))
        weights = self.checked_encoder.composer_weights()
        write_tensors(path, weights)
        return weights

    def release_backbone(self) -> None:
        """Free the model's memory. It is loaded again if it is needed."""
        for name in ("encoder", "_loaded_digest"):
            vars(self).pop(name, None)

    def _as_read(self, texts: list[str]) -> list[str]:
        return [text.lower() for text in texts] if self._lower_case else texts

    def _table(self, kind: str, keys: list[str], compute: Compute) -> FeatureTable:
        return FeatureTable(self._fetch(kind, keys, compute), self.device)

    def _fetch(self, kind: str, keys: list[str], compute: Compute) -> list[Location]:
        return fetch_rows(self._root / self.weights_digest / kind.replace(" ", "-"), keys, compute, f"encoding {kind}")

    @cached_property
    def _loaded_digest(self) -> str:
        return weights_digest(self.encoder.model.state_dict())

    @property
    def checked_encoder(self) -> Encoder:
        """The encoder, if its weights are those behind the cached features. Two versions must never be mixed."""
        if self._loaded_digest != self.weights_digest:
            self._describe()
            raise ConeSepError(
                f"backbone: the weights of {self.backbone.name!r} have changed since its features were cached. "
                "Those features are now set aside; run the same command again to encode afresh."
            )
        return self.encoder

    def _read_description(self) -> dict[str, Any] | None:
        path = self._root / "backbone.json"
        if not path.exists():
            return None
        try:
            description = read_json(path)
            if description.pop("checksum") == digest(repr(description)):
                return description
        except (ConeSepError, AttributeError, KeyError, TypeError):
            pass
        notice(DAMAGED.format(path))
        return None

    def _describe(self) -> dict[str, Any]:
        start = self.encoder.composer_weights()
        weights = self._loaded_digest
        description = {
            "name": self.backbone.name,
            "weights": weights,
            "composer": self.encoder.composer_spec(),
            "composer_weights": weights_digest(start),
            "needs_lower_case": self.encoder.needs_lower_case,
        }
        with exclusive(self._root):
            write_tensors(self._root / weights / "composer.safetensors", start)
            write_json(self._root / "backbone.json", {**description, "checksum": digest(repr(description))})
        return description


class OwnVectors:
    """A stand-in for a FeatureCache, which serves the vectors that came with the dataset `embeddings`."""

    def __init__(self, vectors: Vectors, device: torch.device) -> None:
        self._vectors = vectors
        self.device = device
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
        """There is no backbone to release."""
