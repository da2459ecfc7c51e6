"""Search with a trained model: from images and texts to its vectors, and a gallery that is embedded only once."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conesep_lib._support import places
from conesep_lib._support.devices import one_thread
from conesep_lib._support.digests import digest, weights_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import write_tensors
from conesep_lib.backbones.base import IMAGE_BATCH, Encoder, as_pixels, encode_images
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.composers import Composer, embed_images
from conesep_lib.datasets.assemble import check_text_length
from conesep_lib.datasets.files import SUFFIXES, find_images, inspect_files, read_picture
from conesep_lib.datasets.pixels import as_seen
from conesep_lib.errors import ConeSepError
from conesep_lib.similarity import cosines

Picture = Path | str | Image

FORMATS = ("index 1", "index 2")  # the first stored absolute paths; the last is written


class Match(NamedTuple):
    path: Any  # a Path; for a PIL image, its place in the list that was indexed
    similarity: float


class Index:
    """Made by `Run.index` or `Run.open_index`. Row i of `vectors`, [N, (T,) D] in float32, belongs to `paths[i]`."""

    def __init__(
        self, composer: Composer, cache: FeatureCache, paths: list[Any], vectors: Tensor, left_out: dict[Path, str]
    ) -> None:
        self._composer = composer
        self._cache = cache
        self.paths = paths
        self.left_out = left_out
        self.vectors: np.ndarray = vectors.cpu().contiguous().numpy()

    def __len__(self) -> int:
        return len(self.paths)

    def search(self, reference: Picture | None, text: str, top: int = 10) -> list[Match]:
        """Find the images that best fit `reference` as changed by `text`, best first, without the reference's own file.

        A model of pairs searches by the text alone, and takes None as the reference.
        """
        check_top(top)
        references = None if reference is None else as_pictures([reference], "reference")
        query = query_vectors(self._composer, self._cache.checked_encoder, references, [text])
        file = getattr(reference, "filename", "") if isinstance(reference, Image) else reference
        excluded = self._places.get(os.path.realpath(Path(file).expanduser()), []) if file else []
        return self._nearest(query, top, excluded)

    def _nearest(self, query: Tensor, top: int, excluded: list[int]) -> list[Match]:
        with one_thread():
            scores = cosines(query, torch.from_numpy(self.vectors))[0]  # [N]
            scores[excluded] = -math.inf
            tied = (scores >= scores.topk(min(top, len(self))).values[-1]).nonzero()[:, 0]  # ties go to the first
            best = tied[scores[tied].argsort(descending=True, stable=True)[:top]].tolist()
        return [Match(self.paths[place], float(scores[place])) for place in best if place not in excluded]

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        by_file: dict[str, list[int]] = {}
        for place, path in enumerate(self.paths):
            if isinstance(path, Path):
                by_file.setdefault(os.path.realpath(path), []).append(place)
        return by_file

    def save(self, path: Path | str) -> None:
        """Write one safetensors file. Its paths are relative to it, so that it can move together with the images."""
        path = Path(path).expanduser()
        folder = places.absolute(path.parent)
        paths = json.dumps([places.relative(each, folder) if isinstance(each, Path) else each for each in self.paths])
        listed = json.dumps({places.relative(each, folder): why for each, why in self.left_out.items()})
        vectors = torch.from_numpy(self.vectors)
        tensors = {"vectors": vectors, "paths": torch.frombuffer(bytearray(paths.encode()), dtype=torch.uint8)}
        model = weights_digest(self._composer.state_dict())
        notes = {"format": FORMATS[-1], "model": model, "checksum": digest(vectors, paths)}
        write_tensors(path, tensors, notes | {"left_out": listed, "saved_in": str(folder)})


def check_top(top: int) -> None:
    if not isinstance(top, int | np.integer) or top < 1:
        raise ConeSepError(f"top: {top!r} is not valid; ask for 1 match or more.")


def build_index(
    composer: Composer, cache: FeatureCache, images: Picture | Iterable[Picture], missing_images: str
) -> Index:
    """Embed a gallery. Files go through the feature cache, so that indexing them again is quick."""
    given = as_pictures(images, "images")
    left_out: dict[Path, str] = {}
    if isinstance(images, str | os.PathLike):
        folder = Path(images).expanduser()
        found, left_out = find_images(folder)
        given = list(found)
        if not given:
            raise ConeSepError(f"folder: {folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
    paths: list[Any] = [place if isinstance(each, Image) else each for place, each in enumerate(given)]
    if not all(isinstance(each, Path) for each in paths):
        return Index(composer, cache, paths, image_vectors(composer, cache.checked_encoder, given), {})
    files, skipped = inspect_files({str(path): path for path in paths}, missing_images)
    left_out |= {Path(name): fault for name, fault in skipped.items()}
    if left_out:
        example = {why: path for path, why in reversed(left_out.items())}
        counts = (f"{count} {why}, such as {example[why].name}" for why, count in Counter(left_out.values()).items())
        notice(f"Left out of the search: {'; '.join(counts)}.")
    vectors = embed_images(composer, cache.images(files), torch.arange(len(files)))
    return Index(composer, cache, files.paths, vectors, left_out)


def read_index(composer: Composer, cache: FeatureCache, path: Path) -> Index:
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            if notes.get("format") not in FORMATS:
                raise ValueError(f"its format is none of those that this version reads ({', '.join(FORMATS)})")
            vectors = file.get_tensor("vectors").clone()
            paths = file.get_tensor("paths").numpy().tobytes()
        if notes["checksum"] != digest(vectors, paths):
            raise ValueError("its checksum is wrong")
        model = notes["model"]
        listed = json.loads(paths)
        left_out = dict(json.loads(notes["left_out"]))
        saved_in = None if notes["format"] == "index 1" else Path(notes["saved_in"])
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        why = f"its header lacks {error}" if isinstance(error, KeyError) else error
        raise ConeSepError(f"Could not open the index {path}: {why}. Make it again with run.index.") from None
    if model != weights_digest(composer.state_dict()):
        raise ConeSepError(f"The index {path} was made by another model. Make it again with this run's index.")
    names = [each for each in listed if isinstance(each, str)]
    files = _files_now(names, path.parent, saved_in)
    if lost := [file for file in files.values() if not places.exists(file)]:
        notice(f"{len(lost):,} of the index's {len(files):,} images are no longer there, such as {lost[0]}.")
    unread = _files_now(list(left_out), path.parent, saved_in)
    reasons = {unread[name]: why for name, why in left_out.items()}
    return Index(composer, cache, [files.get(each, each) for each in listed], vectors, reasons)


def _files_now(names: list[str], folder: Path, saved_in: Path | None) -> dict[str, Path]:
    """Return each stored path as it is now that the index lies in `folder`."""
    if saved_in or not names:
        return {name: places.followed(name, folder, Path(saved_in or "", name)) for name in names}
    first = Path(names[0])  # of absolute paths; the others are taken to have moved as this one has
    moved_to = places.found_near(first, folder).parent
    return {name: places.followed(places.relative(name, first.parent), moved_to, Path(name)) for name in names}


def as_pictures(given: Picture | Iterable[Picture], name: str) -> list[Path | Image]:
    """Check the images that a user gave as the argument `name`. One alone becomes a list of one."""
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not several:
        raise ConeSepError(f"{name}: the list is empty. Give at least one image.")
    if odd := [each for each in several if not isinstance(each, str | os.PathLike | Image)]:
        raise ConeSepError(f"{name}: give paths or PIL images, not {type(odd[0]).__name__}.")
    return [each if isinstance(each, Image) else Path(each).expanduser() for each in several]


@torch.no_grad()
def image_vectors(composer: Composer, encoder: Encoder, pictures: list[Path | Image]) -> Tensor:
    """Return Ft on the CPU, [N, (T,) D], without reading or writing the feature cache."""
    batches = encode_images(encoder, _opened, pictures)
    return torch.cat([composer.target(features.to(encoder.device).float()).cpu() for features in batches])


@torch.no_grad()
def query_vectors(composer: Composer, encoder: Encoder, references: Any, texts: list[str]) -> Tensor:
    """Return Fc on the CPU: [N, D]. `references` are as for `as_pictures`, or None for a model of pairs."""
    if (references is None) != (composer.task == "pairs"):
        need = "needs a reference image. Give one" if references is None else "takes no reference. Give None"
        raise ConeSepError(f"reference: this model was trained on {composer.task}, so a query {need}.")
    if references is not None:
        references = as_pictures(references, "references")
        if len(references) != len(texts):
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
