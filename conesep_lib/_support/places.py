"""Stored paths, and finding their files again once a project folder has been moved or copied."""

import filecmp
import os
from pathlib import Path

# Unlike Path's, the first calls a closed place absent, such as a colleague's home, and the second resolves "..".
exists, _tidy = os.path.exists, os.path.abspath


def absolute(path: Path | str) -> Path:
    return Path(_tidy(path))


def relative(path: Path | str, folder: Path) -> str:
    """As seen from `folder`, in a form that every system reads. A path on another drive stays absolute."""
    same_drive = absolute(path).drive == absolute(folder).drive
    return Path(os.path.relpath(path, folder) if same_drive else _tidy(path)).as_posix()


def followed(stored: str, folder: Path, otherwise: Path) -> Path:
    """Where a `relative` path leads from `folder`. If nothing is there, the folder moved alone."""
    return absolute(place if exists(place := _tidy(folder / stored)) else otherwise)


def alike(first: Path, second: Path) -> bool:
    """Whether one may be a copy of the other: files with the same bytes, or folders that list the same names."""
    try:
        if first.is_dir():
            return {each.name for each in first.iterdir()} == {each.name for each in second.iterdir()}
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def found_near(path: Path, folder: Path) -> Path:
    """For the absolute paths that earlier releases stored: the end of `path`, in `folder` or a little above it."""
    for start in (absolute(folder), *absolute(folder).parents[:3]):
        for place in (start.joinpath(*path.parts[cut:]) for cut in range(1, len(path.parts))):
            if exists(place) and (not exists(path) or alike(path, place)):
                return place
    return path
