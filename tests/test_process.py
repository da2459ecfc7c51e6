"""Importing the library, and training with it, leave the caller's process as it was."""

import random
import subprocess
import sys

import numpy as np
import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings

from benchmarks.stored_numbers import PlainNetwork
from conesep_lib import load_run, prepare, train

# Other libraries add hooks and filters of their own. So everything is imported once, which brings those in, and the
# effects of our own modules are undone. Then only our modules are imported again.
IMPORT_TWICE = """
import csv, importlib, os, pkgutil, sys, warnings
import torch
from PIL import Image, ImageFile

def import_all():
    package = importlib.import_module("conesep_lib")
    for module in pkgutil.walk_packages(package.__path__, "conesep_lib."):
        if not module.name.endswith(("__main__", "qformer", "huggingface", "openclip")):
            importlib.import_module(module.name)

def state():
    return {
        "import hooks": list(sys.meta_path), "import path": list(sys.path), "filters": list(warnings.filters),
        "csv": csv.field_size_limit(), "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "environment": dict(os.environ), "threads": torch.get_num_threads(), "seed": torch.get_rng_state().tolist(),
    }

first = state()
import_all()
for name in [name for name in sys.modules if name.startswith("conesep_lib")]:
    del sys.modules[name]
warnings.resetwarnings()
before = state() | {name: first[name] for name in ("csv", "pillow", "threads", "seed")}
import_all()
print([name for name, value in state().items() if value != before[name]])
"""


@pytest.mark.slow
def test_importing_the_library_changes_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORT_TWICE], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr[-2000:]


def generators():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize("settings", [{"method": "conesep"}, {"method": "conesep_plus", "composer": PlainNetwork}])
def test_training_neither_reads_nor_moves_the_callers_generators(settings, tmp_path):
    config = synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), epochs=2, sigma=0.2, **settings)
    histories = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = generators()
        run = train(prepare(config.replace(run_dir=tmp_path / str(seed))))
        assert not load_run(run.path, composer=settings.get("composer", "auto")).composer.training
        assert generators() == before
        histories.append(run.history)
    assert histories[0] == histories[1]
