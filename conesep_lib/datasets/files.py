"""Image files on disk: their digests, and everything that is wrong with them, reported at once."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, UnidentifiedImageError

from conesep_lib._support.digests import digest, file_digest
from conesep_lib._support.storage import cache_root, replacing
from conesep_lib.datasets.base import Images
from conesep_lib.datasets.pixels import MAX_PIXELS, SUFFIXES, open_picture
from conesep_lib.errors import ConeSepError

NAMES_SHOWN = 5


@dataclass
class ImageFiles(Images):
    names: list[str]
    digests: list[str]
    paths: list[Path]

    def open(self, index: int, size: int | None = None) -> Image.Image:
        return open_picture(self.paths[index], size)


def find_images(folder: Path) -> tuple[list[Path], dict[Path, str]]:
    """List the images under a folder and its linked subfolders, and say why each other file is left out."""
    found = []
    left_out = {}
    seen = {folder.resolve()}

    def closed(error: OSError) -> None:
        left_out[Path(error.filename)] = f"unreadable: {error.strerror}"

    for parent, folders, files in os.walk(folder, onerror=closed, followlinks=True):
        for name in sorted(folders):
            path = Path(parent, name)
            if name.startswith(".") or path.resolve() in seen:
                left_out[path] = "hidden" if name.startswith(".") else "a folder that was read under another name"
                folders.remove(name)
            else:
                seen.add(path.resolve())
        folders.sort()
        for path in (Path(parent, name) for name in files):
            if path.name.startswith(".") or path.suffix.lower() not in SUFFIXES:
                left_out[path] = "hidden" if path.name.startswith(".") else "not named as an image"
            else:
                found.append(path)
    return sorted(found), left_out


def inspect_files(paths: Mapping[str, Path], missing_images: str) -> tuple[ImageFiles, dict[str, str]]:
    """Return the sound images among `paths`, and the fault of each other one by name. Only "skip" allows faults."""
    digests: dict[str, str] = {}
    faults: dict[str, str] = {}
    for name, path in paths.items():
        try:
            if not path.is_file():
                faults[name] = "missing"
            elif path.stat().st_size == 0:
                faults[name] = "empty"
            else:
                digests[name] = file_digest(path)
        except OSError as error:
            faults[name] = f"unreadable: {error.strerror}"
    faults |= _decoding_faults({name: paths[name] for name in digests}, digests)
    faults = {name: faults[name] for name in paths if name in faults}

    if faults and (missing_images != "skip" or len(faults) == len(paths)):
        first = ", ".join(f"{_shortened(name)} ({fault})" for name, fault in list(faults.items())[:NAMES_SHOWN])
        remedy = (
            "Check that data_root names the right place and that the images are there."
            if len(faults) == len(paths)
            else "Restore them, or go on without them: -p missing_images skip"
        )
        raise ConeSepError(f"{len(faults)} of {len(paths)} images cannot be used. The first: {first}. {remedy}")
    names = [name for name in paths if name not in faults]
    return ImageFiles(names, [digests[name] for name in names], [paths[name] for name in names]), faults


def _shortened(name: str) -> str:
    return name if len(name) < 200 else f"{name[:60]}…{name[-60:]}"


def _decoding_faults(paths: Mapping[str, Path], digests: Mapping[str, str]) -> dict[str, str]:
    """Only decoding finds a truncated file, so content that has passed once, in any dataset, is remembered."""
    memory = cache_root() / "sound-images"
    sound: set[bytes] = set()
    for listing in memory.glob("[!.]*"):  # a name that starts with a dot is still being written
        with suppress(OSError):  # another user's, in a shared cache
            sound.update(listing.read_bytes().split())
    unseen = [name for name in paths if digests[name].encode() not in sound]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(_decoding_fault, (paths[name] for name in unseen))
        faults = {name: fault for name, fault in zip(unseen, found, strict=True) if fault}
    passed = [digests[name].encode() for name in unseen if name not in faults]
    if passed:
        with (
            suppress(ConeSepError),
            replacing(memory / digest(*passed)) as scratch,
        ):  # a read-only cache only costs time
            scratch.write_bytes(b"\n".join(passed))
    return faults


def read_picture(path: Path, size: int | None) -> Image.Image:
    """Read one image, with no check beforehand and nothing remembered."""
    try:
        return open_picture(path, size)
    except Exception:  # its own check names the fault
        raise ConeSepError(f"The image {path} cannot be used: {_decoding_fault(path)}.") from None


def _decoding_fault(path: Path) -> str | None:
    try:
        open_picture(path, size=1)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        return error.strerror
    except UnidentifiedImageError:
        return "not an image"
    except Image.DecompressionBombError:
        return f"over the limit of {MAX_PIXELS:,} pixels"
    except MemoryError:
        raise ConeSepError(
            f"There is not enough memory to decode {path}. Shrink it, or close other programs."
        ) from None
    except Exception as error:  # decoders raise many types on damaged bytes
        return f"truncated or damaged: {error}"
    return None
