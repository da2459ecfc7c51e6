"""What a frozen backbone offers, and how one is named without being loaded."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from conesep_lib._support.digests import digest, file_digest
from conesep_lib.backbones.families import family_of
from conesep_lib.datasets.pixels import square_pixels
from conesep_lib.errors import ConeSepError

FIRST_VERSION = "4197f177404b1dff96fcb7b3b08a3ac5"  # version 1, as the first release's caches and run folders spell it


class Encoder(ABC):
    """A loaded backbone. Its outputs never change, so each is computed once."""

    model: nn.Module
    size: int  # pixels a side
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    max_aspect: float = 1.0  # images are padded to this shape, then cropped square
    own_preprocessing = False  # if so, `preprocess` is given images at their full size
    may_use_bf16 = False
    needs_lower_case = False  # it was trained on lower-case texts, and its tokenizer keeps capitals

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def preprocess(self, picture: Image) -> Tensor:
        """Normalised pixels: [3, size, size]."""
        pixels = torch.tensor(square_pixels(picture, self.size, self.max_aspect))
        return (pixels - 255.0 * torch.tensor(self.mean)).div_(255.0 * torch.tensor(self.deviation)).permute(2, 0, 1)

    @abstractmethod
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Normalised pixels [B, 3, size, size] give one vector [B, D] or tokens [B, T, D]."""

    @abstractmethod
    def encode_texts(self, texts: list[str]) -> Tensor:
        """One vector [B, D] or token ids [B, L]."""

    @abstractmethod
    def overflows(self, texts: list[str]) -> Tensor:
        """Which texts are too long to be read to their end: [B] bool."""

    def cannot_read(self, text: str) -> bool:
        """Whether part of it lies outside the vocabulary."""
        tokenizer: Any = getattr(self, "tokenizer", None)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # open_clip wraps those of transformers
        unknown = getattr(tokenizer, "unk_token_id", None)
        return unknown not in (None, getattr(tokenizer, "eos_token_id", None)) and unknown in tokenizer(text).input_ids

    @property
    def least_size(self) -> int | None:
        """To which a large image may be reduced as it is decoded."""
        return None if self.own_preprocessing else round(self.size * self.max_aspect)

    @abstractmethod
    def composer_spec(self) -> dict[str, Any]:
        """The composer that suits this backbone, as JSON: its `kind` and its arguments."""

    def composer_weights(self) -> dict[str, Tensor]:
        """Pretrained weights for that composer, if it has any."""
        return {}


@dataclass(frozen=True)
class Backbone:
    name: str
    image_size: int  # for a family that takes any; other models fix their own
    version: int = 0  # of the family's features; 0 becomes the present one

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", self.version or family_of(self.name).version)

    @property
    def source(self) -> str:
        return self.name.partition(":")[2]

    def key(self) -> str:
        """Changes with the name, the version and any local model's files."""
        identity = [self.name, str(self.image_size) if family_of(self.name).any_image_size else ""]
        if (local := Path(self.source)).is_absolute() and local.exists():
            files = sorted(local.glob("[!.]*")) if local.is_dir() else [local]
            identity = [self.name.partition(":")[0], *(file_digest(file) for file in files if file.is_file())]
        first = self.version == 1 or family_of(self.name).one_cache
        return digest(FIRST_VERSION if first else str(self.version), *identity)

    def load(self, device: torch.device) -> Encoder:
        try:
            # Imported here because each takes seconds, which a run on cached features should not pay.
            family = import_module(f"{__package__}.{family_of(self.name).module}")
            with torch.random.fork_rng(devices=[]):
                encoder = None
                with suppress(Exception), _offline():  # not downloaded yet, or a fault that the next try names
                    encoder = family.load(self)
                encoder = encoder or family.load(self)
        except ConeSepError as error:
            raise ConeSepError(f"backbone: {self.name!r} cannot be used: {error}") from None
        except Exception as error:  # the hub, open_clip and transformers raise many types
            others = [f"-p backbone {name}" for name in ("siglip", "small") if self.name not in (name, "small")]
            raise ConeSepError(
                f"backbone: could not load the weights of {self.name!r} ({error}). Check the name and the "
                f"connection to huggingface.co{', or use another: ' * bool(others)}{' or '.join(others)}."
            ) from error
        encoder.model.eval().requires_grad_(False).to(device)
        return encoder


@contextmanager
def _offline() -> Iterator[None]:
    """With no network, asking the hub whether its files are still current takes minutes of retries."""
    from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
