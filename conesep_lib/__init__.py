"""ConeSep: composed image retrieval that learns from noisy triplets. docs/library.md has a map of the modules."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from conesep_lib._support import import_times

if TYPE_CHECKING:
    from conesep_lib.config import Config
    from conesep_lib.errors import ConeSepError
    from conesep_lib.experiment import prepare
    from conesep_lib.loss import ConeSepLoss
    from conesep_lib.methods.base import Method, Verdict
    from conesep_lib.runs import load_run, train

__version__ = "0.4.0"  # it rises with each release, and run folders record it
__all__ = ["ConeSepError", "ConeSepLoss", "Config", "Method", "Verdict", "load_run", "prepare", "train"]

_HOMES = {"ConeSepError": "errors", "ConeSepLoss": "loss", "Config": "config", "Method": "methods.base"}
_HOMES |= {"Verdict": "methods.base", "prepare": "experiment", "load_run": "runs", "train": "runs"}

import_times.install()


def __getattr__(name: str) -> Any:
    """Each is imported when first asked for, so that the paper's modules need torch alone."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
