"""The experiments behind lesson 05 and docs/results.md. `python -m conesep_lib.studies` runs them."""

from pathlib import Path

from conesep_lib._support.storage import runs_root

__all__ = ["results_folder"]


def results_folder(given: str) -> Path:
    """Where a reader's own tables go. By default that is beside their runs, away from the published tables."""
    return Path(given).expanduser() if given else runs_root() / "studies"
