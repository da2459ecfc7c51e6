"""Run folders: what they hold, when one is current, training into one, and opening it to search."""

from conesep_lib.runs.job import claimed_folder, train, train_baselines
from conesep_lib.runs.opened import Run, load_run

__all__ = ["Run", "claimed_folder", "load_run", "train", "train_baselines"]
