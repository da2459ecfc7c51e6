"""Run folders: what they hold, when one is current, training into one, and opening it to search."""

from conesep_lib.runs.job import train, train_baselines
from conesep_lib.runs.opened import load_run

__all__ = ["load_run", "train", "train_baselines"]
