"""Run a loaded backbone over images, noise images and texts, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib._support.devices import has_fast_bf16
from conesep_lib._support.progress import notice
from conesep_lib._support.threads import one_thread, side_by_side
from conesep_lib.backbones.base import Encoder

IMAGE_BATCH, TEXT_BATCH = 32, 128
MOST_WORKERS = 8  # each holds a batch's activations
LEAST_COSINE = 0.999  # of a vector in bf16 with the same in float32


def encode_images(
    encoder: Encoder, open_image: Callable[[Any, int | None], Image], items: Sequence[Any]
) -> Iterator[Tensor]:
    """`open_image` takes one of `items`, and the size to which it may be reduced."""

    def read(items: Sequence[Any]) -> Tensor:
        return as_pixels(encoder, [open_image(item, encoder.least_size) for item in items])

    return _encode(encoder, read, encoder.encode_pixels, items, IMAGE_BATCH)


def as_pixels(encoder: Encoder, pictures: Sequence[Image]) -> Tensor:
    pixels = [encoder.preprocess(picture).permute(1, 2, 0) for picture in pictures]
    return torch.stack(pixels).to(encoder.device).permute(0, 3, 1, 2)  # channels last in memory, which is faster


def encode_noise(encoder: Encoder, seeds: Sequence[int]) -> Iterator[Tensor]:
    """Encode one image of Gaussian pixels for each seed."""

    def draw(seeds: Sequence[int]) -> Tensor:
        shape = (3, encoder.size, encoder.size)
        pixels = [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return torch.stack(pixels).to(encoder.device)

    return _encode(encoder, draw, encoder.encode_pixels, seeds, IMAGE_BATCH)


def encode_texts(encoder: Encoder, texts: list[str]) -> Iterator[Tensor]:
    return _encode(encoder, list, encoder.encode_texts, texts, TEXT_BATCH)


def _encode(
    encoder: Encoder, read: Callable[[Any], Any], forward: Callable[[Any], Tensor], items: Sequence[Any], size: int
) -> Iterator[Tensor]:
    """On a CPU each core takes whole batches. For a GPU, the cores read batches while it works."""
    batches = [items[start : start + size] for start in range(0, len(items), size)]
    on_cpu = encoder.device.type == "cpu"

    @torch.no_grad()
    def encoded(inputs: Any, bf16: bool) -> Tensor:
        with torch.autocast(encoder.device.type, torch.bfloat16) if bf16 else nullcontext():
            return forward(inputs).cpu()

    with one_thread(on_cpu) as cores:
        bf16 = len(batches) > 2 and encoder.may_use_bf16 and has_fast_bf16(encoder.device)
        if bf16:
            trial = read(batches[0])
            cosine = float(torch.cosine_similarity(encoded(trial, False), encoded(trial, True).float()).min())
            if not (bf16 := cosine > LEAST_COSINE):
                notice(
                    f"Encoding in float32: in bf16 this model's vectors have a cosine of only {cosine:.4f} with those."
                )
        if on_cpu:
            results = side_by_side(lambda batch: encoded(read(batch), bf16), batches, min(cores, MOST_WORKERS))
        else:
            results = (encoded(inputs, bf16) for inputs in side_by_side(read, batches, MOST_WORKERS))
        for vectors in results:
            yield vectors.float() if bf16 else vectors
