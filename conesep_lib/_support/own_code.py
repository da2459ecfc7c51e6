"""What a user gives in place of a built-in method, composer or noise: an object, FILE.py:NAME, or a run's noise.csv."""

import sys
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from conesep_lib._support.digests import digest
from conesep_lib._support.places import exists
from conesep_lib._support.storage import explaining_access
from conesep_lib.errors import ConeSepError

OURS = ("conesep_lib", "conesep_course")  # they lie beside a user's file in a checkout
FORMS = {
    "noise": "a function, FILE.py:FUNCTION, a run's noise.csv or an .npy of image indices",
    "composer": "a subclass of nn.Module, or FILE.py:CLASS",
    "method": "a subclass of Method, or FILE.py:CLASS",
    "compare_with": "a subclass of Method, or FILE.py:CLASS",
}


@dataclass(frozen=True)
class Own:
    setting: str
    label: str  # what run folders and tables call it; it holds no path
    source: Any  # the object, a UserFile, the path of a table, or None if only a run folder has named it

    @classmethod
    def of(cls, setting: str, value: Any, built_in: list[str]) -> "Own":
        """Make sense of what the user gave for `setting`. No code is run yet."""
        if isinstance(value, Own):
            return cls(setting, value.label, value.source)
        if callable(value):
            return cls(setting, getattr(value, "__name__", type(value).__name__), value)
        file, _, name = str(value).rpartition(":")
        if file.endswith(".py") and name.isidentifier():
            path = _existing(setting, file)
            with explaining_access(path):
                return cls(setting, f"{path.name}:{name}", UserFile(path, name, {path: path.read_bytes()}))
        if setting == "noise" and str(value).lower().endswith((".csv", ".npy")):
            return cls(setting, "recorded", _existing(setting, str(value)))
        raise ConeSepError(
            f"{setting}: {value!r} is not valid; choose from {', '.join(built_in)}, or give your own: {FORMS[setting]}."
        )

    @property
    def table(self) -> Path | None:
        return self.source if isinstance(self.source, Path) else None

    def load(self) -> Any:
        """Return the class or function. The first call runs the user's file."""
        if self.source is None:
            raise ConeSepError(
                f"{self.setting}: {self.label!r} is not built in, and code that a run folder names is never run. "
                f"To use it, give it yourself as {self.setting}: {FORMS[self.setting]}."
            )
        file = self.source
        if not isinstance(file, UserFile):
            return self.source
        try:
            found = getattr(file.module, file.name, None)
        except Exception as error:  # whatever the user's file raises
            raise ConeSepError(f"{self.setting}: could not run {file.path}: {type(error).__name__}: {error}") from error
        if not callable(found):
            raise ConeSepError(f"{self.setting}: {file.path} defines no class or function named {file.name}.")
        return found


def _existing(setting: str, file: str) -> Path:
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise ConeSepError(f"{setting}: there is no file {path}.")
    return path


@dataclass(unsafe_hash=True)
class UserFile:
    """FILE.py:NAME, with the modules below its folder that it imports.

    Each file is read once, and only that copy is run and hashed, here and in any worker that is sent this object.
    """

    path: Path
    name: str
    copies: dict[Path, bytes] = field(compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "name": self.name, "copies": self.copies}

    @cached_property
    def module(self) -> ModuleType:
        folder = self.path.parent
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for folders with no __init__.py, and for imports inside functions
        # A module that Python has already imported under a neighbour's name may be an earlier version, or another's.
        neighbours = {entry.stem for entry in folder.iterdir() if self._is_neighbour(entry.stem)}
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in neighbours}
        spec = self._spec(f"own_{digest(self.copies[self.path])[:8]}", self.path)
        module = sys.modules[spec.name] = module_from_spec(spec)
        sys.meta_path.insert(0, self)
        try:
            spec.loader.exec_module(module)
        finally:
            sys.meta_path.remove(self)
            sys.modules.update({name: old for name, old in hidden.items() if name.partition(".")[0] not in sys.modules})
        return module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Answer Python's imports while the file runs. As in a script, its neighbours come before other modules."""
        file = self._file_of(name)
        return self._spec(name, file) if file else None

    def _spec(self, name: str, file: Path) -> Any:
        return spec_from_file_location(name, file, loader=_FromCopy(name, file, self.copies))

    def _is_neighbour(self, name: str) -> bool:
        searched = getattr(sys.modules.get(name), "__path__", [])
        is_plain_folder = str(self.path.parent / name) in searched and not getattr(sys.modules[name], "__file__", None)
        return is_plain_folder or self._file_of(name) is not None

    def _file_of(self, name: str) -> Path | None:
        folder = self.path.parent
        top = name.partition(".")[0]
        is_installed = (folder / top).is_dir() and any(folder.glob("*.dist-info"))  # pip put it beside the file
        if not top.isidentifier() or top in sys.stdlib_module_names or top in OURS or is_installed:
            return None
        place = folder.joinpath(*name.split("."))
        return next((file for file in (place / "__init__.py", place.with_suffix(".py")) if exists(file)), None)


class _FromCopy(SourceFileLoader):
    def __init__(self, name: str, file: Path, copies: dict[Path, bytes]) -> None:
        super().__init__(name, str(file))
        self.file = file
        self.copies = copies

    def get_code(self, fullname: str) -> CodeType:
        if self.file not in self.copies:
            self.copies[self.file] = self.file.read_bytes()
        return self.source_to_code(self.copies[self.file], self.path)
