"""The two promises, held against releases 9f23f18 and 28e0dde. They made everything in released/, so never remake it.

test_moved_projects.py opens released/shop, which holds the run folders and the index of 28e0dde.
"""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from colour_table import chain, prepared  # noqa: F401

from conesep_lib import Config, __version__, load_run, prepare, train

RELEASED = Path(__file__).with_name("released")
NUMBERS = json.loads((RELEASED / "numbers.json").read_text())
LATEST_RELEASED_VERSION = (0, 1, 0)  # both releases carried it
SETTINGS = {"sigma": 0.5, "epochs": 2, "device": "cpu", "compare_with": "none"}  # of wardrobe_run


def test_the_version_has_risen():
    assert tuple(map(int, __version__.split("."))) > LATEST_RELEASED_VERSION


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (["-m", "conesep_lib.distributed"], "settings --run-dir --device --retrain"),
        (["-c", "from conesep_lib.copy_notebooks import main; main()"], "DIR"),
        (
            ["-m", "conesep_lib.studies"],
            "--dataset --data-root --backbone --device --missing-images --epochs --batch-size --methods --sigmas "
            "--seeds --workers --results-dir main ablations sweeps btu dropout plus --options --noises aligned start",
        ),
    ],
)
def test_every_command_keeps_its_flags(command, flags):
    usage = subprocess.run([sys.executable, *command, "--help"], capture_output=True, text=True, check=True).stdout
    assert [flag for flag in flags.split() if flag not in usage] == []


@pytest.fixture(scope="module")
def experiment():
    return prepare(Config(**SETTINGS))


def test_a_run_folder_opens_with_the_same_numbers(experiment):
    run = load_run(RELEASED / "wardrobe_run", "cpu")
    assert run.metrics["score"] == run.history[-1]["score"] == NUMBERS["score"]
    assert experiment.evaluate(run.composer).score == pytest.approx(NUMBERS["score"], abs=0.15)
    assert int((~run.record.is_clean).sum()) == NUMBERS["wrong"] and run.record.donor.equal(experiment.record.donor)
    assert float(run.verdict.fidelity.mean()) == pytest.approx(NUMBERS["mean_fidelity"])


@pytest.mark.slow
def test_the_same_command_loads_it_and_another_folder_gets_its_numbers(experiment, tmp_path):
    folder = shutil.copytree(RELEASED / "wardrobe_run", tmp_path / "run")
    stored = train(experiment.replace(run_dir=folder))
    assert not (folder / "superseded").exists()
    again = train(experiment.replace(run_dir=tmp_path / "again"))
    assert again.history[0]["losses"] == pytest.approx(stored.history[0]["losses"], rel=0.01)


def test_default_folders_keep_their_names():
    assert import_module("conesep_lib.run_folder").default_run_dir(Config(gamma=0.5)).name == NUMBERS["default_folder"]


def test_an_unfinished_run_over_clip_keeps_its_composer():
    run, features = load_run(RELEASED / "unfinished_clip_run", "cpu"), torch.linspace(-1, 1, 32).view(2, 16).sin()
    assert not run.finished and len(run.history) == 1
    assert run.composer.query(features, features.flip(0))[0].tolist() == pytest.approx(NUMBERS["clip_query"], abs=1e-5)


@pytest.mark.slow
def test_a_grid_table_opens_and_its_rows_are_not_trained_again(tmp_path, monkeypatch):
    grid, plans = (import_module(f"conesep_lib.studies.{name}") for name in ("grid", "plans"))
    folder = shutil.copytree(RELEASED / "grid", tmp_path / "grid")
    monkeypatch.setattr(grid.Bench, "measure", lambda *_: pytest.fail("trained again"))
    table = grid.Grid(Config(epochs=1, device="cpu"), folder).run(plans.Selection("main", "infonce", 0.8, 0))["main"]
    header, row = ((RELEASED / "grid" / "main.csv").read_text().splitlines()[line].split(",") for line in (0, 1))
    assert table["score"].tolist() == [float(row[header.index("score")])]
