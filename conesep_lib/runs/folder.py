"""A run's files: who may write them, and what happens to an earlier run in the same place."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from os.path import commonprefix
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conesep_lib import __version__
from conesep_lib._support import places
from conesep_lib._support.digests import digest, weights_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import (
    explaining_access,
    remove_scratch,
    runs_root,
    write_json,
    write_tensors,
)
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.identity import changed_parts

FORMAT = 1
# metrics.json says "finished" and run.json says "whose", so the first is moved first and the last last.
FILES = (
    *("metrics.json", "weights.safetensors", "checkpoint.safetensors", "history.json", "fidelity.csv"),
    *("noise.csv", "dropped.csv", "cirr_recall.json", "cirr_recall_subset.json", "run.json"),
)


@dataclass
class Progress:
    """What a checkpoint holds besides tensors."""

    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"evaluate": 0.0, "train": 0.0})


def default_run_dir(config: Config) -> Path:
    """The folder that holds this run, wherever the project was when it was named; or else a new one."""
    config, project = config.with_files_read(), places.absolute(runs_root()).parent
    if not (paths := _paths(config.identity)):
        return _named(config, {})
    inside = {name: path for name, path in paths.items() if places.absolute(path).is_relative_to(project)}
    new = _named(config, {name: places.relative(path, project) for name, path in inside.items()})
    named = (new, _named(config, {}))  # earlier releases hashed the absolute path
    for path in named:
        if places.exists(path) and not RunFolder._readable(RunFolder(path).settings):
            return path  # it holds an audit alone, or damage that the user is to be told of
    others = sorted(runs_root().glob(f"{new.name.rpartition('-')[0]}-*"))
    if _likeness(best := max([*named, *others], key=lambda path: _likeness(path, config)), config):
        return best
    while places.exists(new):  # its run has followed its data to another place
        new = new.with_name(f"{new.name}+")
    return new


def _named(config: Config, paths: dict[str, Any]) -> Path:
    """After the main settings, with a digest of any others that are not at their defaults."""
    named, defaults = ("dataset", "method", "sigma", "seed"), Config().identity
    settings = _with_paths(config.identity, paths)
    others = {name: value for name, value in settings.items() if name not in named and value != defaults.get(name)}
    suffix = f"-{digest(repr(sorted(others.items())))[:8]}" if others else ""
    return runs_root() / f"{config.dataset}-{folder_name(config.method)}-sigma{config.sigma}-seed{config.seed}{suffix}"


def _likeness(folder: Path, config: Config) -> int:
    """0 unless the folder has these settings and these files, or lost files of these names; more as more agrees."""
    try:
        stored = RunFolder(folder).settings()
    except ConeSepError:
        return 0
    was, now = _paths(stored.identity), _paths(config.identity)
    if _other_settings(stored, config, copies=False):
        return 0
    return min(len(commonprefix([places.absolute(each[name]).parts[::-1] for each in (was, now)])) for name in now)


def _other_settings(stored: Config, asked: Config, copies: bool) -> list[str]:
    """How they differ. A path does not if its file has gone from the stored place, nor, with `copies`, for a copy."""
    was, now = _paths(stored.identity), _paths(asked.identity)

    def same(old: Path, new: Path) -> bool:
        return not places.exists(old) or (places.exists(new) and old.samefile(new)) or copies and places.alike(old, new)

    old = _with_paths(stored.identity, {name: now[name] for name in was if name in now and same(was[name], now[name])})
    new = asked.identity
    return [f"{name} {old.get(name)!r}, not {new.get(name)!r}" for name in old | new if old.get(name) != new.get(name)]


def _paths(settings: dict[str, Any]) -> dict[str, Path]:
    """The settings that say where something is: the data, and a backbone that is on disk."""
    given = {"data_root": settings["data_root"], "backbone": settings["backbone"].partition(":")[2]}
    return {name: Path(path) for name, path in given.items() if Path(path).is_absolute()}


def _with_paths(settings: dict[str, Any], paths: dict[str, Any]) -> dict[str, Any]:
    before = {"data_root": "", "backbone": f"{settings['backbone'].partition(':')[0]}:"}
    return settings | {name: f"{before[name]}{path}" for name, path in paths.items()}


def folder_name(method: str) -> str:
    return re.sub(r"\W", "-", method.replace(".py:", "-"))


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        with explaining_access(self.path), suppress(FileNotFoundError, NotADirectoryError):
            (self.path / "run.json").stat()

    @classmethod
    def of(cls, config: Config) -> "RunFolder":
        return cls(config.run_dir or default_run_dir(config))

    @property
    def finished(self) -> bool:
        return (self.path / "metrics.json").exists()

    def manifest(self) -> dict[str, Any]:
        """The content of run.json."""
        path = self.path / "run.json"
        if not path.exists():
            raise ConeSepError(f"{self.path} is not a run folder: it has no run.json.")
        manifest = self.read_json("run.json")
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if version != FORMAT:
            raise ConeSepError(
                f"{path} has format {version}, and this version of ConeSep reads format {FORMAT}. "
                "Upgrade ConeSep, or choose another run_dir."
            )
        return manifest

    def settings(self) -> Config:
        """With each path as it is now, if the project has been moved or copied."""
        manifest = self.manifest()
        config = Config.stored(manifest["config"])
        paths = _paths(config.identity)
        if "relative_paths" in manifest:
            moved = manifest["relative_paths"].items()
            paths = {name: places.followed(path, self.path, paths.get(name, path)) for name, path in moved}
        else:
            paths = {name: places.found_near(path, self.path) for name, path in paths.items()}
        run_dir = {"run_dir": str(self.path)} if config.run_dir else {}
        return Config.stored(_with_paths(manifest["config"], paths) | run_dir)

    def check_available(self, config: Config, copies: bool = True) -> None:
        """Refuse a folder that holds anything but a run with these settings, on this data or on what may be a copy."""
        if not next(place for place in (self.path, *self.path.parents) if place.exists()).is_dir():
            raise ConeSepError(f"run_dir: {self.path} is a file, or lies under one. Name a folder.")
        if not (self.path / "run.json").exists():
            if foreign := [name for name in FILES if (self.path / name).exists()]:
                raise ConeSepError(
                    f"run_dir: {self.path} holds a {foreign[0]} that no run describes. Choose another run_dir."
                )
            return
        if config.retrain and not self._readable(self.read_json, "run.json"):
            return
        if changed := _other_settings(self.settings(), config.with_files_read(), copies):
            raise ConeSepError(
                f"run_dir: {self.path} holds a run with other settings ({'; '.join(changed)}). "
                "Choose another run_dir, or leave it empty to get a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock if its holder is killed."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise ConeSepError(
                f"run_dir: another process is writing to {self.path}. Wait for it, or choose another run_dir."
            ) from None
        except OSError as error:
            raise ConeSepError(f"run_dir: could not write to {self.path}: {error}. Choose another.") from error
        try:
            remove_scratch(self.path)
            yield
        finally:
            lock.release()

    def claim(self, config: Config, fingerprint: dict[str, str], model: dict[str, Any]) -> None:
        """Make this the folder of this very run. Called under the lock."""
        self.check_available(config)
        if (self.path / "run.json").exists() and not self._readable(self.read_json, "run.json"):
            self._set_aside(f"damaged-{time.time_ns()}", "Its run.json is damaged")
        if (self.path / "run.json").exists():
            stored = self.manifest()
            changed = changed_parts(stored["fingerprint"], fingerprint)
            if not changed and (not config.retrain or self._is_retraining()):
                if not all(map(places.exists, _paths(self.settings().identity).values())):  # the data moved alone
                    moved = _with_paths(stored["config"], _paths(config.identity))
                    write_json(self.path / "run.json", stored | {"config": moved, **self._relative_paths(config)})
                return
            self.check_available(config, copies=changed in ([], ["code"]))  # or it was no copy after all
            reason = f"Its {' and '.join(changed)} changed" if changed else "retrain is set"
            if changed == ["code"] and "version" not in stored and (config.own("method") or config.own("noise")):
                reason = "An earlier release made it, and recorded your own code in another way"
            self._set_aside(re.sub(r"\W", "-", str(stored["started"])), reason)
        started = f"{time.strftime('%Y-%m-%d %H:%M:%S')}.{time.time_ns() % 10**9:09d}"
        manifest = {"format": FORMAT, "version": __version__, "config": config.model_dump()}
        manifest |= self._relative_paths(config) | {"fingerprint": fingerprint, "started": started}
        write_json(self.path / "run.json", manifest | model)

    def _relative_paths(self, config: Config) -> dict[str, Any]:
        return {"relative_paths": {k: places.relative(path, self.path) for k, path in _paths(config.identity).items()}}

    def save_checkpoint(self, state: dict[str, Tensor], progress: Progress) -> None:
        self.write_tensors("checkpoint.safetensors", state, progress=json.dumps(asdict(progress)))

    def checkpoint(self) -> tuple[dict[str, Tensor], Progress] | None:
        if not (self.path / "checkpoint.safetensors").exists():
            return None
        state, metadata = self.read_tensors("checkpoint.safetensors")
        return state, Progress(**json.loads(metadata["progress"]))

    def write_tensors(self, name: str, tensors: dict[str, Tensor], **notes: str) -> None:
        write_tensors(self.path / name, tensors, {"format": str(FORMAT), "checksum": weights_digest(tensors), **notes})

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        try:
            with safe_open(self.path / name, "pt") as file:
                tensors, notes = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise self._damaged(name, error) from None
        if "checksum" in notes and notes["checksum"] != weights_digest(tensors):  # the first release stored none
            raise self._damaged(name, "its checksum is wrong")
        return tensors, notes

    def read_json(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(name, error) from None

    def _damaged(self, name: str, why: object) -> ConeSepError:
        return ConeSepError(
            f"{self.path / name} is damaged or missing ({why}). Restore it, or train again: -p retrain true"
        )

    @staticmethod
    def _readable(read: Callable[..., object], *names: str) -> bool:
        try:
            read(*names)
        except ConeSepError:
            return False
        return True

    def _is_retraining(self) -> bool:
        """Whether a retraining was stopped, in this run or in its baseline, and can go on."""
        if not (self._readable(self.manifest) and self.manifest()["config"]["retrain"]):
            return False
        baseline = RunFolder(self.path / folder_name(self.manifest()["config"]["compare_with"]))
        return baseline._is_retraining() if self.finished else self._readable(self.checkpoint)

    def _set_aside(self, name: str, reason: str) -> None:
        archive = self.path / "superseded" / name
        archive.mkdir(parents=True, exist_ok=True)
        for file in FILES:
            if (self.path / file).exists():
                (self.path / file).replace(archive / file)
        notice(f"{reason}, so this run starts afresh. The earlier one is kept in {archive}.")
