"""A gallery, embedded once and searched many times."""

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
from conesep_lib._support.digests import digest, weights_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import write_tensors
from conesep_lib._support.threads import one_thread
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.composers import Composer
from conesep_lib.composers.inference import embed_images
from conesep_lib.datasets.files import SUFFIXES, find_images, inspect_files
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.vectors import Picture, as_pictures, image_vectors, query_vectors
from conesep_lib.similarity import cosines

__all__ = ["Index", "Match"]

FORMATS = ("index 1", "index 2")  # the first stored absolute paths; the last is written


class Match(NamedTuple):
    path: Any  # a Path; for a PIL image, its place in the list that was indexed
    similarity: float


class Index:
    """Made by `Run.index` or `Run.open_index`. Row i of `vectors`, [N, (T,) D] in float32, belongs to `paths[i]`."""

    def __init__(
        self, composer: Composer, cache: FeatureCache, paths: list[Any], vectors: Tensor, left_out: dict[Path, str]
    ) -> None:
        self._composer, self._cache = composer, cache
        self.paths, self.left_out = paths, left_out
        self.vectors: np.ndarray = vectors.cpu().contiguous().numpy()

    def __len__(self) -> int:
        return len(self.paths)

    def search(self, reference: Picture | None, text: str, top: int = 10) -> list[Match]:
        """The images that best fit `reference` as changed by `text`, best first, without the reference's own file.

        A model of pairs searches by the text alone, and takes None as the reference.
        """
        check_top(top)
        references = None if reference is None else as_pictures([reference], "reference")
        query = query_vectors(self._composer, self._cache.checked_encoder, references, [text])
        if references and (
            file := getattr(reference, "filename", "") if isinstance(reference, Image) else references[0]
        ):
            return self._nearest(query, top, self._places.get(os.path.realpath(str(file)), []))
        return self._nearest(query, top, [])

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
        """One safetensors file. Its paths are relative to it, so that it can move together with the images."""
        path = Path(path).expanduser()
        folder = places.absolute(path.parent)
        paths = json.dumps([places.relative(each, folder) if isinstance(each, Path) else each for each in self.paths])
        listed = json.dumps({places.relative(each, folder): why for each, why in self.left_out.items()})
        vectors = torch.from_numpy(self.vectors)
        tensors = {"vectors": vectors, "paths": torch.frombuffer(bytearray(paths.encode()), dtype=torch.uint8)}
        notes = {"format": FORMATS[-1], "model": _model(self._composer), "checksum": digest(vectors, paths)}
        write_tensors(path, tensors, notes | {"left_out": listed, "saved_in": str(folder)})


def check_top(top: int) -> None:
    if not isinstance(top, int | np.integer) or top < 1:
        raise ConeSepError(f"top: {top!r} is not valid; ask for 1 match or more.")


def build_index(
    composer: Composer, cache: FeatureCache, images: Picture | Iterable[Picture], missing_images: str
) -> Index:
    """Files go through the feature cache, so that indexing them again is quick. PIL images do not."""
    given, left_out = as_pictures(images, "images"), dict[Path, str]()
    if isinstance(images, str | os.PathLike):
        folder = Path(images).expanduser()
        found, left_out = find_images(folder)
        if not (given := list(found)):
            raise ConeSepError(f"folder: {folder} holds no images ({', '.join(sorted(SUFFIXES))}).")
    paths: list[Any] = [place if isinstance(each, Image) else each for place, each in enumerate(given)]
    if not all(isinstance(each, Path) for each in paths):
        return Index(composer, cache, paths, image_vectors(composer, cache.checked_encoder, given), {})
    files, skipped = inspect_files({str(path): path for path in paths}, missing_images)
    if left_out := left_out | {Path(name): fault for name, fault in skipped.items()}:
        example = {why: path for path, why in reversed(left_out.items())}
        counts = (f"{count} {why}, such as {example[why].name}" for why, count in Counter(left_out.values()).items())
        notice(f"Left out of the search: {'; '.join(counts)}.")
    return Index(
        composer, cache, files.paths, embed_images(composer, cache.images(files), torch.arange(len(files))), left_out
    )


def read_index(composer: Composer, cache: FeatureCache, path: Path) -> Index:
    try:
        with safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            if notes.get("format") not in FORMATS:
                raise ValueError(f"its format is none of those that this version reads ({', '.join(FORMATS)})")
            vectors, paths = file.get_tensor("vectors").clone(), file.get_tensor("paths").numpy().tobytes()
        if notes["checksum"] != digest(vectors, paths):
            raise ValueError("its checksum is wrong")
        model, listed, left_out = notes["model"], json.loads(paths), dict(json.loads(notes["left_out"]))
        saved_in = None if notes["format"] == "index 1" else Path(notes["saved_in"])
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        why = f"its header lacks {error}" if isinstance(error, KeyError) else error
        raise ConeSepError(f"Could not open the index {path}: {why}. Make it again with run.index.") from None
    if model != _model(composer):
        raise ConeSepError(f"The index {path} was made by another model. Make it again with this run's index.")
    names = [each for each in listed if isinstance(each, str)]
    files = _files_now(names, path.parent, saved_in)
    if lost := [file for file in files.values() if not places.exists(file)]:
        notice(f"{len(lost):,} of the index's {len(files):,} images are no longer there, such as {lost[0]}.")
    unread = _files_now(list(left_out), path.parent, saved_in)
    reasons = {unread[name]: why for name, why in left_out.items()}
    return Index(composer, cache, [files.get(each, each) for each in listed], vectors, reasons)


def _files_now(names: list[str], folder: Path, saved_in: Path | None) -> dict[str, Path]:
    """Each stored path, as it is now that the index lies in `folder`."""
    if saved_in or not names:
        return {name: places.followed(name, folder, Path(saved_in or "", name)) for name in names}
    first = Path(names[0])  # of absolute paths; the others are taken to have moved as this one has
    moved_to = places.found_near(first, folder).parent
    return {name: places.followed(places.relative(name, first.parent), moved_to, Path(name)) for name in names}


def _model(composer: Composer) -> str:
    return weights_digest(composer.state_dict())
