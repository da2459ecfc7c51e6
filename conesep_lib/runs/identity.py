"""When two runs are the same: their settings, their data, their backbone and their code. In doubt, they are not."""

import inspect
import sys
from functools import cache
from pathlib import Path
from typing import Any
from uuid import uuid4

from conesep_lib import SOURCE_AT_IMPORT, hash_training_source
from conesep_lib._support import places
from conesep_lib._support.digests import digest
from conesep_lib._support.own_code import Own, UserFile
from conesep_lib._support.progress import notice
from conesep_lib.config import AUTOMATIC, Config
from conesep_lib.experiment import Experiment
from conesep_lib.methods.base import Method

RESULTS_VERSION = 1  # raise it when an edit outside the training source changes a result; every run is then stale
OWN_CODE = ("method", "composer", "noise")  # the settings that can name a user's code

_objects: dict[int, tuple[Any, str]] = {}  # by id: the object, held so that its id is not reused, and its random name


def fingerprint(experiment: Experiment) -> dict[str, str]:
    """Return the digests that, with the settings, are a run's identity."""
    return {
        "data": digest(experiment.dataset.fingerprint, experiment.data.triplets),
        "backbone": experiment.source.cache.fingerprint,
        "code": code_of(experiment.config),
    }


def code_of(config: Config, variant: type[Method] | None = None) -> str:
    """Hash the training source, the user's own code, and the files of a lesson's variant of the method."""
    source = hash_training_source()
    if source != SOURCE_AT_IMPORT:  # modules are imported when first needed, so this process may run a mixture
        _say_edited(source)
    own = [_hash_own(each) for each in _own_code(config)]
    files = [_hash_module(kind.__module__) for kind in variant.__mro__ if issubclass(kind, Method)] if variant else []
    return digest(str(RESULTS_VERSION), SOURCE_AT_IMPORT, source, *own, *files)


def has_objects(config: Config) -> bool:
    """Say whether a class or function was passed as an object. Nothing tells us what the globals it reads hold."""
    return any(callable(own.source) for own in _own_code(config))


def _own_code(config: Config) -> list[Own]:
    given = [config.own(setting) for setting in OWN_CODE]
    return [own for own in given if own and not own.table]  # a noise.csv's digest is in the settings


def _hash_own(own: Own) -> str:
    code = own.load()  # only running a file shows which modules it imports
    if isinstance(own.source, UserFile):
        return digest(*own.source.copies.values())
    return _objects.setdefault(id(code), (code, uuid4().hex))[1]


@cache
def _hash_module(name: str) -> str:
    return digest(inspect.getsource(sys.modules[name]))


@cache
def _say_edited(source: str) -> None:
    notice("The library has been edited since it was imported. Restart the kernel to run the new code.")


def chosen_settings(config: Config) -> list[str]:
    """Name the settings that the user chose. All the others are defaults, which an upgrade may change."""
    changed = config.model_dump(exclude_unset=True, exclude_defaults=True).keys()
    return sorted({"dataset", "data_root"} | changed | (set(AUTOMATIC) - config.automatic))


def differences(stored: Config, asked: Config, allow_copies: bool) -> dict[str, str]:
    """Describe each setting that differs. A path does not, if its file has only been moved, or perhaps copied."""
    old = stored.identity
    new = asked.identity
    old_paths = paths_in(old)
    for name, path in paths_in(new).items():
        if name in old_paths and _is_same_place(old_paths[name], path, allow_copies):
            old = with_paths(old, {name: path})
    changed = [name for name in old | new if old.get(name) != new.get(name)]
    return {name: f"{name} {old.get(name)!r}, not {new.get(name)!r}" for name in changed}


def _is_same_place(old: Path, new: Path, allow_copies: bool) -> bool:
    if not places.exists(old):
        return True
    return places.exists(new) and (old.samefile(new) or (allow_copies and places.alike(old, new)))


def paths_in(settings: dict[str, Any]) -> dict[str, Path]:
    """Return the settings that say where something is: the data, and a backbone that is on disk."""
    given = {"data_root": settings["data_root"], "backbone": settings["backbone"].partition(":")[2]}
    return {name: Path(path) for name, path in given.items() if Path(path).is_absolute()}


def with_paths(settings: dict[str, Any], paths: dict[str, Any]) -> dict[str, Any]:
    """Put other paths in the place of those that `paths_in` finds."""
    before = {"data_root": "", "backbone": f"{settings['backbone'].partition(':')[0]}:"}
    return settings | {name: f"{before[name]}{path}" for name, path in paths.items()}
