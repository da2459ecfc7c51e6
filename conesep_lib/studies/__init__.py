"""The grid: train methods over noises and seeds, and keep a row for each run. `python -m conesep_lib.studies`."""

from pathlib import Path

from conesep_lib._support.storage import runs_root


def results_folder(given: str) -> Path:
    """Return the folder that was given, or else one beside the user's runs, away from the published tables."""
    return Path(given).expanduser() if given else runs_root() / "studies"
