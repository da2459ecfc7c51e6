"""A run's files: where they lie, who may write them, and what happens to an earlier run in the same place."""

import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conesep_lib import __version__
from conesep_lib._support import places
from conesep_lib._support.digests import digest, weights_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import explaining_access, remove_scratch, runs_root, write_json, write_tensors
from conesep_lib.config import OWN_DATA, Config
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.identity import chosen_settings, differences, has_objects, paths_in, with_paths

FORMAT = 1
# metrics.json says "finished" and run.json says "whose", so the first is moved first and the last last.
FILES = (
    *("metrics.json", "weights.safetensors", "checkpoint.safetensors", "history.json", "fidelity.csv"),
    *("noise.csv", "dropped.csv", "cirr_recall.json", "cirr_recall_subset.json", "run.json"),
)
IN_THE_NAME = {"dataset", "method", "sigma", "seed"}


@dataclass
class Progress:
    """What a checkpoint holds besides tensors."""

    history: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"evaluate": 0.0, "train": 0.0})
    unsaved: dict[str, str] = field(default_factory=dict)  # `checks.unsaved_state` of a user's method and network
    probe: list[list[float]] = field(default_factory=list)  # `checks.probe` of a user's network


def default_run_dir(config: Config) -> Path:
    """Name a folder after the main settings, with a digest of any others that are not at their defaults."""
    config = config.with_files_read()
    project = places.absolute(runs_root()).parent
    settings = config.identity
    # A path inside the project counts from there, so that the project can be moved.
    inside = {name: path for name, path in paths_in(settings).items() if places.absolute(path).is_relative_to(project)}
    settings = with_paths(settings, {name: places.relative(path, project) for name, path in inside.items()})
    if config.dataset in OWN_DATA:  # these are unknown until the table is read, and change when it is edited
        by_size = {"batch_size", "epochs", "warmup_epochs"} if "epochs" in config.automatic else {"batch_size"}
        settings |= dict.fromkeys(config.automatic & by_size, "auto")
    defaults = Config().identity
    others = [(name, settings[name]) for name in sorted(settings.keys() - IN_THE_NAME)]
    others = [(name, value) for name, value in others if value != defaults.get(name)]
    suffix = f"-{digest(repr(others))[:8]}" if others else ""
    return runs_root() / f"{config.dataset}-{folder_name(config.method)}-sigma{config.sigma}-seed{config.seed}{suffix}"


def folder_name(text: str) -> str:
    return re.sub(r"\W", "-", text.replace(".py:", "-"))


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        with explaining_access(self.path), suppress(FileNotFoundError, NotADirectoryError):
            (self.path / "run.json").stat()

    @classmethod
    def of(cls, config: Config) -> "RunFolder":
        return cls(config.run_dir or default_run_dir(config))

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    @property
    def finished(self) -> bool:
        return self.has("metrics.json")

    def manifest(self) -> dict[str, Any]:
        """Return the content of run.json."""
        if not self.has("run.json"):
            raise ConeSepError(f"{self.path} is not a run folder: it has no run.json.")
        manifest = self.read_json("run.json")
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if version != FORMAT:
            raise ConeSepError(
                f"{self.path / 'run.json'} has format {version}, and this version of ConeSep reads format {FORMAT}. "
                "Upgrade ConeSep, or choose another run_dir."
            )
        return manifest

    def settings(self) -> Config:
        """Return the run's settings, with each path as it is now if the project has been moved or copied."""
        manifest = self.manifest()
        config = Config.stored(manifest["config"])
        paths = paths_in(config.identity)
        trained_in = self.path.parents[1] if self.path.parent.name == "superseded" else self.path
        if "relative_paths" in manifest:
            relative = manifest["relative_paths"].items()
            paths = {name: places.followed(path, trained_in, paths.get(name, path)) for name, path in relative}
        else:
            paths = {name: places.found_near(path, trained_in) for name, path in paths.items()}
        run_dir = {"run_dir": str(self.path)} if config.run_dir else {}
        return Config.stored(with_paths(manifest["config"], paths) | run_dir)

    def check_available(self, config: Config, allow_copies: bool = True) -> None:
        """Refuse a folder that holds other files, or a run that differs in a setting which either command chose."""
        if not next(place for place in (self.path, *self.path.parents) if place.exists()).is_dir():
            raise ConeSepError(f"run_dir: {self.path} is a file, or lies under one. Name a folder.")
        if not self.has("run.json"):
            foreign = [name for name in FILES if self.has(name)]
            if foreign:
                raise ConeSepError(
                    f"run_dir: {self.path} holds a {foreign[0]} that no run describes. Choose another run_dir."
                )
            return
        if config.retrain and not _succeeds(self.read_json, "run.json"):
            return
        chosen = chosen_settings(config) + self.manifest().get("chosen", [])
        changed = differences(self.settings(), config.with_files_read(), allow_copies)
        conflicts = [text for name, text in changed.items() if name in chosen]
        if conflicts:
            raise ConeSepError(
                f"run_dir: {self.path} holds a run with other settings ({'; '.join(conflicts)}). "
                "Choose another run_dir, or leave it empty to get a new folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system frees the lock if its holder is killed."""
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
        """Make this the folder of this very run, and move any other to superseded/. The caller holds the lock."""
        self.check_available(config)
        if self.has("run.json") and not _succeeds(self.read_json, "run.json"):
            self._set_aside(self.archive(f"damaged-{time.time_ns()}"), "Its run.json is damaged")
        paths = paths_in(config.identity)
        relative_paths = {name: places.relative(path, self.path) for name, path in paths.items()}
        if self.has("run.json"):
            stored = self.manifest()
            reason = self._why_start_afresh(config, fingerprint)
            if not reason:
                if not all(map(places.exists, paths_in(self.settings().identity).values())):  # the data moved alone
                    moved = {"config": with_paths(stored["config"], paths), "relative_paths": relative_paths}
                    write_json(self.path / "run.json", stored | moved)
                return
            self._set_aside(self.archive(stored["started"]), reason)
        manifest = {
            "format": FORMAT,
            "version": __version__,
            "config": config.model_dump(),
            "chosen": chosen_settings(config),
            "relative_paths": relative_paths,
            "fingerprint": fingerprint,
            "started": f"{time.strftime('%Y-%m-%d %H:%M:%S')}.{time.time_ns() % 10**9:09d}",
        }
        write_json(self.path / "run.json", manifest | model)

    def _why_start_afresh(self, config: Config, fingerprint: dict[str, str]) -> str:
        """Say why the stored run cannot serve, or return "" if it is certainly the one that is asked for."""
        stored = self.manifest()["fingerprint"]
        changed = [part for part in fingerprint if stored.get(part) != fingerprint[part]]
        if {"data", "backbone"} & set(changed):
            self.check_available(config, allow_copies=False)  # what looked like a copy was none
        defaults = differences(self.settings(), config, allow_copies=True)
        if defaults:
            return f"It had other defaults ({'; '.join(defaults.values())})"
        if has_objects(config) and (self.finished or "code" in changed):
            return "Code that is passed as an object may have changed"
        if changed:
            return f"Its {' and '.join(changed)} changed"
        return "retrain is set" if config.retrain and not self._is_retraining() else ""

    def _is_retraining(self, since: str = "") -> bool:
        """Say whether a retraining was stopped, in this run or in one of its baselines, and can go on."""
        if not _succeeds(self.manifest):
            return False
        manifest = self.manifest()
        if not manifest["config"]["retrain"] or manifest["started"] < since:
            return False
        if not self.finished:
            return _succeeds(self.checkpoint)
        return any(RunFolder(file.parent)._is_retraining(manifest["started"]) for file in self.path.glob("*/run.json"))

    def archive(self, started: str) -> Path:
        """Return where the run that started at this time lies, once another has taken its place."""
        return self.path / "superseded" / folder_name(str(started))

    def _set_aside(self, archive: Path, reason: str) -> None:
        archive.mkdir(parents=True, exist_ok=True)
        for name in filter(self.has, FILES):
            (self.path / name).replace(archive / name)
        notice(f"{reason}, so this run starts afresh. The earlier one is kept in {archive}.")

    def save_checkpoint(self, state: dict[str, Tensor], progress: Progress) -> None:
        self.write_tensors("checkpoint.safetensors", state, progress=json.dumps(asdict(progress)))

    def checkpoint(self) -> tuple[dict[str, Tensor], Progress] | None:
        if not self.has("checkpoint.safetensors"):
            return None
        state, notes = self.read_tensors("checkpoint.safetensors")
        return state, Progress(**json.loads(notes["progress"]))

    def write_tensors(self, name: str, tensors: dict[str, Tensor], **notes: str) -> None:
        write_tensors(self.path / name, tensors, {"format": str(FORMAT), "checksum": weights_digest(tensors), **notes})

    def read_tensors(self, name: str) -> tuple[dict[str, Tensor], dict[str, str]]:
        try:
            with safe_open(self.path / name, "pt") as file:
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
                notes = file.metadata()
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


def _succeeds(read: Callable[..., object], *names: str) -> bool:
    try:
        read(*names)
    except ConeSepError:
        return False
    return True
