"""Stored paths, and finding their files again once a project folder has been moved or copied."""

import filecmp
import os
from pathlib import Path

exists = os.path.exists  # unlike Path.exists, it calls a closed place absent, such as a colleague's home


def absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (it removes "..", and follows no link)


def relative(path: Path | str, folder: Path) -> str:
    """Write `path` as seen from `folder`, in a form that every system reads. A path on another drive stays absolute."""
    same_drive = absolute(path).drive == absolute(folder).drive
    return Path(os.path.relpath(path, folder) if same_drive else absolute(path)).as_posix()


def followed(stored: str, folder: Path, otherwise: Path) -> Path:
    """Follow a `relative` path from `folder`. If nothing is there, the folder moved alone, so give `otherwise`."""
    place = absolute(folder / stored)
    return place if exists(place) else absolute(otherwise)


def alike(first: Path, second: Path) -> bool:
    """Say whether one may be a copy of the other: files with the same bytes, or folders with the same names."""
    try:
        if first.is_dir():
            return {each.name for each in first.iterdir()} == {each.name for each in second.iterdir()}
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def found_near(path: Path, folder: Path) -> Path:
    """Look in `folder`, and a little above it, for the end of an absolute path that an earlier release stored."""
    for start in (absolute(folder), *absolute(folder).parents[:3]):
        for place in (start.joinpath(*path.parts[cut:]) for cut in range(1, len(path.parts))):
            if exists(place) and (not exists(path) or alike(path, place)):
                return place
    return path
