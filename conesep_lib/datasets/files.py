"""Image files on disk: where they are, their digests, and everything that is wrong with them, reported at once."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize

import torch
from PIL import Image, UnidentifiedImageError

from conesep_lib._support.digests import digest, file_digest
from conesep_lib._support.storage import cache_root, replacing
from conesep_lib.datasets.base import Images
from conesep_lib.datasets.pixels import MAX_PIXELS, SUFFIXES, open_picture
from conesep_lib.errors import ConeSepError

NAMES_SHOWN = 5
IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, sorted(SUFFIXES)))})\b", re.IGNORECASE)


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


def locate(cell: str, folder: Path) -> tuple[Path, bool]:
    """Return a cell's file, and whether it is there. Systems differ in their slashes and in how they store accents."""
    written = cell.replace("\\", "/")
    unnumbered = re.sub(r"#\d+$", "", written)  # Flickr8k writes a.jpg#0 for its first caption
    with suppress(OSError):  # a name too long, or a folder closed to us: the check of the images says which
        for spelling in dict.fromkeys([written, normalize("NFC", written), normalize("NFD", written), unnumbered]):
            if (folder / spelling).is_file():
                return folder / spelling, True
    return folder / written, False


def are_images(cells: Sequence[str], folder: Path) -> bool:
    """Say whether most of the cells that are not empty name an image file. A web address names none."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    images = [cell for cell in filled if (IMAGE_NAME.search(cell) and "://" not in cell) or locate(cell, folder)[1]]
    return len(images) > len(filled) / 2


def digest_if_readable(path: Path) -> str:
    try:
        return file_digest(path) if path.is_file() else ""
    except OSError:  # the check of the images says why
        return ""


def inspect_files(paths: Mapping[str, Path], missing_images: str) -> tuple[ImageFiles, dict[str, str]]:
    """Return the sound images among `paths`, and the fault of each other one by name. Only "skip" allows faults."""
    digests = {name: digest_if_readable(path) for name, path in paths.items()}
    faults = _faults(paths, digests)
    if faults and (missing_images != "skip" or len(faults) == len(paths)):
        first = ", ".join(f"{name[-120:]} ({fault})" for name, fault in list(faults.items())[:NAMES_SHOWN])
        remedy = "Restore them, or go on without them: -p missing_images skip"
        if len(faults) == len(paths):
            remedy = "Check that data_root names the right place and that the images are there."
        raise ConeSepError(f"{len(faults)} of {len(paths)} images cannot be used. The first: {first}. {remedy}")
    names = [name for name in paths if name not in faults]
    return ImageFiles(names, [digests[name] for name in names], [paths[name] for name in names]), faults


def _faults(paths: Mapping[str, Path], digests: Mapping[str, str]) -> dict[str, str]:
    """Only decoding finds a truncated file, so content that has passed once, in any dataset, is remembered."""
    memory = cache_root() / "sound-images"
    sound: set[bytes] = set()
    for listing in memory.glob("[!.]*"):  # a name that starts with a dot is still being written
        with suppress(OSError):  # another user's, in a shared cache
            sound.update(listing.read_bytes().split())
    unseen = [name for name in paths if digests[name].encode() not in sound]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = pool.map(_fault, (paths[name] for name in unseen))
        faults = {name: fault for name, fault in zip(unseen, found, strict=True) if fault}
    passed = [digests[name].encode() for name in unseen if name not in faults]
    if passed:  # a cache that cannot be written only costs time
        with suppress(ConeSepError), replacing(memory / digest(*passed)) as scratch:
            scratch.write_bytes(b"\n".join(passed))
    return faults


def read_picture(path: Path, size: int | None) -> Image.Image:
    """Read one image, with no check beforehand and nothing remembered."""
    try:
        return open_picture(path, size)
    except Exception:  # its own check names the fault
        raise ConeSepError(f"The image {path} cannot be used: {_fault(path)}.") from None


def _fault(path: Path) -> str | None:
    try:
        if not path.is_file():
            return "missing"
        open_picture(path, size=1)
    except UnidentifiedImageError:
        return "not an image" if path.stat().st_size else "empty"
    except Image.DecompressionBombError:
        return f"over the limit of {MAX_PIXELS:,} pixels"
    except ImportError:
        return 'HEIC needs the extra "heic": pip install pillow-heif'
    except MemoryError:
        raise ConeSepError(f"There is not enough memory to decode {path}. Shrink it, or free some memory.") from None
    except Exception as error:  # decoders raise many types on damaged bytes, and only the system's have a strerror
        reason = getattr(error, "strerror", None)
        return f"unreadable: {reason}" if reason else f"truncated or damaged: {error}"
    return None
