"""A wider search for settings on clean UCM-Captions over SigLIP. docs/pairs.md quotes its result.

python -m benchmarks.ucm_search path/to/ucm/dataset.json

Each method tries every combination once, on the val split. Only its best one is then scored on the test split.
"""

import argparse
from itertools import product
from statistics import fmean, stdev

from benchmarks.timing import print_header, print_row
from conesep_lib import Config, prepare
from conesep_lib.experiment import Experiment
from conesep_lib.studies.plans import SEEDS, TUNING

METHODS = ("infonce", "conesep_plus")
CHOICES = {"tau": (0.035, 0.07, 0.14), "dropout": (0.25, 0.5), "epochs": (8, 24), "learning_rate": (0.001, 0.004)}


def score(experiment: Experiment) -> float:
    return experiment.evaluate(experiment.trainer().fit().composer).score


def search(experiment: Experiment) -> None:
    tried = [dict(zip(CHOICES, values, strict=True)) for values in product(*CHOICES.values())]
    on_val = [score(experiment.replace(**settings, **TUNING)) for settings in tried]
    best = tried[on_val.index(max(on_val))]
    on_test = [score(experiment.replace(**best, seed=seed)) for seed in SEEDS]
    val = f"{min(on_val):.1f} to {max(on_val):.1f}"
    print_row(experiment.config.method, *best.values(), val, f"{fmean(on_test):.1f} ± {stdev(on_test):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", help="UCM-Captions in Karpathy's layout")
    clean = prepare(Config(dataset="karpathy", data_root=parser.parse_args().file, backbone="siglip", sigma=0))
    print_header("method", *CHOICES, "all tries, on val", "the best, on test")
    for method in METHODS:
        search(clean.replace(method=method))
