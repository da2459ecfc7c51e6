"""Hashes of source code. It is parsed, so comments, docstrings, layout and Python's version do not count."""

import ast
import math
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from conesep_lib._support.digests import digest
from conesep_lib._support.import_times import IMPORTED_AT
from conesep_lib._support.progress import notice

Files = dict[str, Path]  # by the name of the module that each holds

_AS_IMPORTED: dict[tuple[Path, float], str] = {}  # a file's hash, by the time of its import


def with_imports(files: Files, locate: Callable[[str], Path | None]) -> Files:
    """These files, and all that they import, directly or not, for which `locate` gives a file."""
    found, unread = dict(files), list(files)
    for module in unread:  # it grows
        package = module if found[module].name == "__init__.py" else module.rpartition(".")[0]
        for name in _imports(_read(found[module]), package):
            if name not in found and (file := locate(name)):
                found[name] = file
                unread.append(name)
    return found


def with_neighbours(module: str, file: Path) -> Files:
    """A user's file, and the files and packages beside it that it imports."""
    folder = file.parents[module.count(".") + (file.name == "__init__.py")]
    holds_installed = any(folder.glob("*.dist-info"))  # then the packages beside it are not the user's

    def locate(name: str) -> Path | None:
        top, place = name.partition(".")[0], folder.joinpath(*name.split("."))
        installed = holds_installed and (folder / top).is_dir() and top != module.partition(".")[0]
        if installed or top in sys.stdlib_module_names or top == "conesep_lib":
            return None
        return next((each for each in (place / "__init__.py", place.with_suffix(".py")) if each.is_file()), None)

    return with_imports({module: file}, locate)


def hash_files(files: Files) -> str:
    return digest(*sorted(f"{file.name} {_hash_as_imported(module, file)}" for module, file in files.items()))


def hash_definition(source: str, name: str, line: int | None = None) -> str | None:
    """Of the class or function of this name, if the source defines one, and one that spans `line` if that is given."""

    def is_it(node: Any) -> bool:
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda):
            return False
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        return getattr(node, "name", "<lambda>") == name and (not line or first <= line <= (node.end_lineno or first))

    found = list(filter(is_it, ast.walk(_parse(source))))
    return digest(_canonical(found)) if found else None


def _hash_as_imported(module: str, file: Path) -> str:
    """Python goes on running a file that has since been edited. Such a run passes for neither version."""
    present = _hash(_read(file))
    imported_at = IMPORTED_AT.get(module, math.inf) if module in sys.modules else math.inf
    if file.is_file() and not imported_at < file.stat().st_mtime < time.time():
        _AS_IMPORTED[file, imported_at] = present
    if _AS_IMPORTED.get((file, imported_at)) == present:
        return present
    _say_edited(file, present)
    return digest(present, repr(imported_at))


@cache
def _say_edited(file: Path, _content: str) -> None:
    notice(f"{file.name} has been edited since it was imported. Restart the kernel to run the new code.")


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def _parse(source: str | bytes) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # half-way through an edit
        return ast.Constant(source)


@cache
def _hash(source: bytes) -> str:
    return digest(_canonical(_parse(source)))


@cache
def _imports(source: bytes, package: str) -> list[str]:
    """Every name that may be a module which the source imports, inside functions too. `a.b` imports `a` as well."""

    def names() -> Iterator[str]:
        for node in ast.walk(_parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = package.rsplit(".", node.level - 1)[0] if node.level else ""
                yield from (".".join(filter(None, [start, node.module, alias.name])) for alias in node.names)

    return sorted({each for name in names() for each in accumulate(name.split("."), "{}.{}".format)})


def _canonical(node: Any) -> str:
    """Unlike `ast.dump` and `ast.unparse`, the same under every Python, since what is empty is left out."""
    if isinstance(node, list):
        code = (each for each in node if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant)))
        return f"[{','.join(map(_canonical, code))}]"
    if isinstance(node, ast.JoinedStr):
        return "f" + _canonical([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_canonical(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"
