"""Where files go, and how they are written so that a kill or a full disk never leaves half of one."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from conesep_lib.errors import ConeSepError


def cache_root() -> Path:
    return Path(os.environ.get("CONESEP_CACHE") or user_cache_path("conesep")).expanduser()


def shipped(folder: str) -> Path:
    """Return a folder of the checkout, or the copy of it that an installed package holds."""
    package = Path(__file__).parents[1]
    return package / Path(folder).name if (package / Path(folder).name).is_dir() else package.parent / folder


def project_root() -> Path:
    """Return the same folder, as a relative path, whether a notebook starts in the root or in notebooks/."""
    return Path("..") if Path.cwd().name == "notebooks" else Path()


def runs_root() -> Path:
    return Path(os.environ.get("CONESEP_RUNS") or project_root() / "runs").expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write. It takes the place of `path` only once it is whole and on disk."""
    scratch = path.with_name(f".{uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise ConeSepError(
            f"Could not write {path}: {error}. What was saved before is whole. Free some disk space, "
            "or choose a folder that can be written (run_dir, CONESEP_CACHE), and run the same command again."
        ) from error
    finally:
        if scratch.exists():
            scratch.unlink()


@contextmanager
def explaining_access(path: Path | str) -> Iterator[None]:
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            Path(path).stat()  # from Python 3.14, `exists` calls a closed place absent
        yield
    except PermissionError as error:
        raise ConeSepError(
            f"Could not open {path}: {error.strerror}. Get access to it, or name another place."
        ) from None


def remove_scratch(folder: Path) -> None:
    """Delete what killed writers left. The caller holds the folder's lock."""
    for pattern in (".*.part", ".tmp??????"):  # the second is safetensors' own
        for scratch in folder.glob(pattern):
            scratch.unlink()


def write_json(path: Path, value: Any, *, compact: bool = False) -> None:
    text = json.dumps(value, separators=(",", ":")) if compact else json.dumps(value, indent=1)
    with replacing(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConeSepError(f"Could not read {path} as JSON: {error}") from None


def separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Move tensors to the CPU, with a copy for each use of tied weights, which safetensors would refuse."""
    uses = Counter(value.untyped_storage().data_ptr() for value in tensors.values())
    return {
        name: value.to("cpu", copy=uses[value.untyped_storage().data_ptr()] > 1).contiguous()
        for name, value in tensors.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as scratch:
        scratch.touch()
        usual_mode = scratch.stat().st_mode
        save_file(separate(tensors), scratch, metadata)
        scratch.chmod(usual_mode)  # safetensors makes its files private, and caches and runs are shared
