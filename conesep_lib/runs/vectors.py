"""From images and texts to a trained model's vectors. Nothing here reads or writes the feature cache."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib._support.progress import notice
from conesep_lib.backbones.base import IMAGE_BATCH, Encoder, as_pixels, encode_images
from conesep_lib.composers import Composer
from conesep_lib.datasets.assemble import check_text_length
from conesep_lib.datasets.files import read_picture
from conesep_lib.datasets.pixels import as_seen
from conesep_lib.errors import ConeSepError

Picture = Path | str | Image


def as_pictures(given: Picture | Iterable[Picture], name: str) -> list[Path | Image]:
    """One alone becomes a list of one."""
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not several:
        raise ConeSepError(f"{name}: the list is empty. Give at least one image.")
    if odd := [each for each in several if not isinstance(each, str | os.PathLike | Image)]:
        raise ConeSepError(f"{name}: give paths or PIL images, not {type(odd[0]).__name__}.")
    return [each if isinstance(each, Image) else Path(each).expanduser() for each in several]


@torch.no_grad()
def image_vectors(composer: Composer, encoder: Encoder, pictures: list[Path | Image]) -> Tensor:
    """Ft, on the CPU: [N, (T,) D]."""
    batches = encode_images(encoder, _opened, pictures)
    return torch.cat([composer.target(features.to(encoder.device).float()).cpu() for features in batches])


@torch.no_grad()
def query_vectors(composer: Composer, encoder: Encoder, references: Any, texts: list[str]) -> Tensor:
    """Fc, on the CPU: [N, D]. `references` are as for `as_pictures`, or None for a model of pairs."""
    if (references is None) != (composer.task == "pairs"):
        need = "needs a reference image. Give one" if references is None else "takes no reference. Give None"
        raise ConeSepError(f"reference: this model was trained on {composer.task}, so a query {need}.")
    if references is not None and len(references := as_pictures(references, "references")) != len(texts):
        raise ConeSepError(f"texts: give one string for each of the {len(references)} references.")
    if not (texts and all(isinstance(text, str) for text in texts)):
        raise ConeSepError("texts: give one string or more, and nothing else.")
    for text in texts:
        check_text_length(text, "The text")
    if encoder.overflows(texts).any():
        notice("A text is longer than the backbone reads, so its end is ignored.")
    if unread := next(filter(encoder.cannot_read, texts), None):
        notice(f"The backbone does not know some characters of {unread[:40]!r}, and so cannot read all of it.")
    vectors = []
    for start in range(0, len(texts), IMAGE_BATCH):
        images: Any = None
        if references is not None:
            opened = [_opened(each, encoder.least_size) for each in references[start : start + IMAGE_BATCH]]
            images = encoder.encode_pixels(as_pixels(encoder, opened)).float()
        words = encoder.encode_texts(texts[start : start + IMAGE_BATCH]).to(encoder.device)
        vectors.append(composer.query(images, words.float() if words.is_floating_point() else words.long()).cpu())
    return torch.cat(vectors)


def _opened(picture: Path | Image, size: int | None) -> Image:
    return as_seen(picture) if isinstance(picture, Image) else read_picture(picture, size)
