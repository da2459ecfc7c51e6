"""ConeSep: composed image retrieval that learns from noisy triplets. docs/contributing.md maps the modules."""

import hashlib
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conesep_lib.config import Config
    from conesep_lib.errors import ConeSepError
    from conesep_lib.experiment import prepare
    from conesep_lib.loss import ConeSepLoss
    from conesep_lib.methods.base import Method, Verdict
    from conesep_lib.runs import load_run, train

__version__ = "0.4.0"  # it rises with each release, and run folders record it
__all__ = ["ConeSepError", "ConeSepLoss", "Config", "Method", "Verdict", "load_run", "prepare", "train"]

_HOMES = {
    "ConeSepError": "errors",
    "ConeSepLoss": "loss",
    "Config": "config",
    "Method": "methods.base",
    "Verdict": "methods.base",
    "load_run": "runs",
    "prepare": "experiment",
    "train": "runs",
}


def hash_training_source() -> str:
    """Hash the files that decide how a model is trained, as they are on disk now. It is part of a run's identity."""
    folder = Path(__file__).parent
    patterns = ["similarity", "noise", "gfq", "nbl", "sinkhorn", "btu", "loss", "training", "methods/*", "composers/*"]
    files = [file for pattern in patterns for file in sorted(folder.glob(f"{pattern}.py")) if file.name[0] != "."]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files).replace(b"\r\n", b"\n")).hexdigest()


SOURCE_AT_IMPORT = hash_training_source()


def __getattr__(name: str) -> Any:
    """Import a name when it is first asked for, so that the paper's modules need torch alone."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
