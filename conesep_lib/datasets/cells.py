"""From a value in a table's file to the text of a cell. An image inside the table becomes a file, and its path."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from conesep_lib._support.digests import digest
from conesep_lib._support.storage import replacing, runs_root
from conesep_lib.datasets.pixels import usual_suffix


class Unusable(str):
    """A cell that can be carried along, but that is refused as part of a triplet."""

    problem: str


def unusable(shown: str, problem: str) -> Unusable:
    cell = Unusable(shown)
    cell.problem = problem
    return cell


def as_text(value: Any, table: Path) -> str:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # an image of Hugging Face datasets
        name = str(value["path"] or "")
        return _unpacked(value["bytes"], name, table) if isinstance(value["bytes"], bytes) else name
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            return unusable(str(value), "holds bytes that are not UTF-8 text. Store an image as {bytes, path}.")
    if isinstance(value, str) and "\0" in value:  # audit.csv could not be read with it
        return unusable(value.replace("\0", r"\x00"), "holds a NUL character. Remove that.")
    if isinstance(value, list | dict | bool):
        shown = json.dumps(value, ensure_ascii=False, default=lambda part: as_text(part, table))
        nested = isinstance(value, dict) or isinstance(value, list) and not all(map(_is_caption, value))
        return unusable(shown, "holds nested values. Give one path, one text or a list of texts.") if nested else shown
    return "" if value is None else str(value)


def _is_caption(value: Any) -> bool:
    return isinstance(value, str | bytes | None)


def _unpacked(image: bytes, name: str, table: Path) -> str:
    """The file lies under runs/, since the table's folder may be read-only, and the cache stays behind in a move."""
    given = PurePosixPath(re.sub(r"[^\w.\-/]", "_", name, flags=re.ASCII)[-80:] or "image")
    folder = runs_root().resolve() / "images" / table.name.partition(".")[0]
    path = folder / f"{given.stem}-{digest(image)[:16]}{given.suffix or usual_suffix(image)}"
    if not path.is_file() or path.read_bytes() != image:
        with replacing(path) as scratch:
            scratch.write_bytes(image)
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = Path(os.path.relpath(path, table.parent.resolve()))
    return path.as_posix()
