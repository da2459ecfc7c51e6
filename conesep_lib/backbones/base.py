"""What a frozen backbone offers, how one is named without being loaded, and how it is run over many inputs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from conesep_lib._support.devices import device_name, has_fast_bf16, one_thread, side_by_side
from conesep_lib._support.digests import digest, file_digest
from conesep_lib._support.progress import notice
from conesep_lib.backbones import family_of
from conesep_lib.datasets.pixels import square_pixels
from conesep_lib.errors import ConeSepError

IMAGE_BATCH = 32
TEXT_BATCH = 128
MOST_WORKERS = 8  # each holds a batch's activations
LEAST_COSINE = 0.999  # of a vector in bf16 with the same in float32
LONG_WAIT = 90  # seconds; a longer one is announced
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
    is_quick = False
    needs_lower_case = False  # it was trained on lower-case texts, and its tokenizer keeps capitals

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def preprocess(self, picture: Image) -> Tensor:
        """Return the picture's normalised pixels: [3, size, size]."""
        pixels = torch.tensor(square_pixels(picture, self.size, self.max_aspect))
        return (pixels - 255.0 * torch.tensor(self.mean)).div_(255.0 * torch.tensor(self.deviation)).permute(2, 0, 1)

    @abstractmethod
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Normalised pixels [B, 3, size, size] give one vector [B, D] or tokens [B, T, D]."""

    @abstractmethod
    def encode_texts(self, texts: list[str]) -> Tensor:
        """Return one vector for each text [B, D], or its token ids [B, L]."""

    @abstractmethod
    def overflows(self, texts: list[str]) -> Tensor:
        """Say which texts are too long to be read to their end: [B] bool."""

    def cannot_read(self, text: str) -> bool:
        """Say whether part of the text lies outside the vocabulary."""
        tokenizer: Any = getattr(self, "tokenizer", None)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # open_clip wraps those of transformers
        unknown = getattr(tokenizer, "unk_token_id", None)
        return unknown not in (None, getattr(tokenizer, "eos_token_id", None)) and unknown in tokenizer(text).input_ids

    @property
    def least_size(self) -> int | None:
        """The size to which a large image may be reduced as it is decoded."""
        return None if self.own_preprocessing else round(self.size * self.max_aspect)

    def composer_spec(self) -> dict[str, Any]:
        """Describe the composer that suits this backbone, as JSON: its `kind` and its arguments."""
        return {"kind": "aligned"}

    def composer_weights(self) -> dict[str, Tensor]:
        """Return the pretrained weights of that composer, if it has any."""
        return {}


@dataclass(frozen=True)
class Backbone:
    """A backbone by name, which costs nothing until it is loaded."""

    name: str
    image_size: int  # for a family that takes any; other models fix their own
    version: int = 0  # of the family's features; 0 becomes the present one

    def __post_init__(self) -> None:
        object.__setattr__(self, "version", self.version or family_of(self.name).version)

    @property
    def source(self) -> str:
        return self.name.partition(":")[2]

    def key(self) -> str:
        """Name its folder in the cache. The key changes with the name, the version and any local model's files."""
        identity = [self.name, str(self.image_size) if family_of(self.name).any_image_size else ""]
        local = Path(self.source)
        if local.is_absolute() and local.exists():
            files = sorted(local.glob("[!.]*")) if local.is_dir() else [local]
            identity = [self.name.partition(":")[0], *(file_digest(file) for file in files if file.is_file())]
        first = self.version == 1 or family_of(self.name).one_cache
        return digest(FIRST_VERSION if first else str(self.version), *identity)

    def load(self, device: torch.device) -> Encoder:
        try:
            # Imported here because each takes seconds, which a run on cached features should not pay.
            load = resolve_name(f"{__package__}.{family_of(self.name).loader}")
            with torch.random.fork_rng(devices=[]):
                encoder = None
                with suppress(Exception), _offline():  # not downloaded yet, or a fault that the next try names
                    encoder = load(self)
                encoder = encoder or load(self)
        except ConeSepError as error:
            raise ConeSepError(f"backbone: {self.name!r} cannot be used: {error}") from None
        except Exception as error:  # the hub, open_clip and transformers raise many types
            others = [f"-p backbone {name}" for name in ("siglip", "small") if self.name not in (name, "small")]
            advice = f", or use another: {' or '.join(others)}" if others else ""
            raise ConeSepError(
                f"backbone: could not load the weights of {self.name!r} ({error}). Check the name and the "
                f"connection to huggingface.co{advice}."
            ) from error
        encoder.model.eval().requires_grad_(False).to(device)
        return encoder


@contextmanager
def _offline() -> Iterator[None]:
    """With no network, asking the hub whether its files are still current takes minutes of retries."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def encode_images(
    encoder: Encoder, open_image: Callable[[Any, int | None], Image], items: Sequence[Any]
) -> Iterator[Tensor]:
    """Yield the images' features in batches. `open_image` takes an item, and the size to which it may be reduced."""

    def read(items: Sequence[Any]) -> Tensor:
        return as_pixels(encoder, [open_image(item, encoder.least_size) for item in items])

    return _encode(encoder, read, encoder.encode_pixels, items, "images")


def as_pixels(encoder: Encoder, pictures: Sequence[Image]) -> Tensor:
    pixels = [encoder.preprocess(picture).permute(1, 2, 0) for picture in pictures]
    return torch.stack(pixels).to(encoder.device).permute(0, 3, 1, 2)  # channels last in memory, which is faster


def encode_noise(encoder: Encoder, seeds: Sequence[int]) -> Iterator[Tensor]:
    """Encode one image of Gaussian pixels for each seed."""

    def draw(seeds: Sequence[int]) -> Tensor:
        shape = (3, encoder.size, encoder.size)
        pixels = [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return torch.stack(pixels).to(encoder.device)

    return _encode(encoder, draw, encoder.encode_pixels, seeds, "images of noise")


def encode_texts(encoder: Encoder, texts: list[str]) -> Iterator[Tensor]:
    return _encode(encoder, list, encoder.encode_texts, texts, "texts")


def _encode(
    encoder: Encoder, read: Callable[[Any], Any], forward: Callable[[Any], Tensor], items: Sequence[Any], kind: str
) -> Iterator[Tensor]:
    """On a CPU each core takes whole batches. For a GPU, the cores read batches while it works."""
    size = TEXT_BATCH if kind == "texts" else IMAGE_BATCH
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    on_cpu = encoder.device.type == "cpu"

    @torch.no_grad()
    def encoded(inputs: Any, bf16: bool) -> Tensor:
        with torch.autocast(encoder.device.type, torch.bfloat16) if bf16 else nullcontext():
            vectors = forward(inputs).cpu()
        return vectors.float() if bf16 else vectors

    with one_thread(on_cpu) as cores:
        bf16 = len(batches) > 2 and encoder.may_use_bf16 and has_fast_bf16(encoder.device)
        if bf16:
            trial = read(batches[0])
            bf16 = bool(torch.cosine_similarity(encoded(trial, False), encoded(trial, True)).min() > LEAST_COSINE)
        workers = min(cores, MOST_WORKERS) if on_cpu else MOST_WORKERS
        if on_cpu:
            results = side_by_side(lambda batch: encoded(read(batch), bf16), batches, workers)
        else:
            results = (encoded(inputs, bf16) for inputs in side_by_side(read, batches, workers))

        first = list(islice(results, workers))  # the first round includes warming up, so the second is timed
        started = time.perf_counter()
        second = list(islice(results, workers))
        seconds = (time.perf_counter() - started) * (len(batches) / workers - 2)
        if seconds > LONG_WAIT:
            advice = "" if encoder.is_quick else " The quick choice is the backbone small: -p backbone small"
            notice(
                f"Encoding {len(items):,} {kind} on {device_name(encoder.device)} will take about "
                f"{seconds / 60:,.0f} minutes.{advice}"
            )
        yield from chain(first, second, results)
