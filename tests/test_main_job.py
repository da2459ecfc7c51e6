"""The papermill command, as users type it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import papermill
import pytest
from lesson_tools import NOTEBOOKS, ROOT
from tiny_datasets import write_embeddings, write_image
from tiny_models import write_tiny_blip2

from conesep_lib import Config

pytestmark = pytest.mark.slow
TRAIN = NOTEBOOKS / "04_train.ipynb"


def run_papermill(folder, notebook=TRAIN, environment=os.environ, **parameters):
    flags = [str(word) for name, value in parameters.items() for word in ("-p", name, value)]
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)


def outputs_of(cell):
    return " ".join(each.get("text") or each.data["text/plain"] for each in cell.get("outputs", []))


def reported_metrics(done, folder, run_dir):
    """Checks first that these scores lead the notebook, and end the terminal."""
    assert done.returncode == 0, done.stderr[-3000:]
    metrics = json.loads((run_dir / "metrics.json").read_text())
    result = f"{metrics['config']['method']} scores {metrics['score']:.1f}"
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    assert all(words in outputs_of(cells[1]) for words in (result, "one seed", "untrained", "R@k is"))
    assert all(words in " ".join(map(outputs_of, cells)) for words in ("<figure 04_training>", run_dir.name))
    (defaults,) = (cell for cell in cells if "parameters" in cell.metadata.tags)
    assert defaults.metadata.jupyter.source_hidden and defaults.source.startswith("# The default settings")
    terminal = done.stderr[done.stderr.rindex("We trained") :]
    assert result in terminal and f"is saved in {run_dir.resolve()}" in terminal
    return metrics


def test_every_setting_is_a_listed_parameter_with_the_librarys_default():
    listed = papermill.inspect_notebook(str(TRAIN))
    assert set(listed) == set(Config.model_fields)
    assert all(parameter["help"] for parameter in listed.values())
    assert Config(**{name: eval(parameter["default"]) for name, parameter in listed.items()}) == Config()


def test_a_mistyped_name_fails_before_any_work(tmp_path):
    done = run_papermill(tmp_path, sigmaa=0.8)
    assert done.returncode != 0 and "Did you mean sigma?" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_it_runs_on_pairs_at_extreme_settings(tmp_path):
    extreme = {"sigma": 1, "epsilon": 0.001, "omega": 1, "gamma": 1, "sampler": "empirical", "balance": "false"}
    settings = {"dataset": "wardrobe_pairs", "epochs": 1, "batch_size": 1500, "compare_with": "none", "run_dir": "run"}
    done = run_papermill(tmp_path, **extreme, **settings)
    assert reported_metrics(done, tmp_path, tmp_path / "run")["config"]["balance"] is False
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    read = " ".join(cell.source if cell.cell_type == "markdown" else outputs_of(cell) for cell in cells)
    assert not re.findall("reference|Rsubset|triplet", read)


def test_it_reports_on_a_table_with_the_papers_architecture(tmp_path):
    texts = ["$5 or $9", r"$\frac{$", "<b>", "NA", "", "鞋"] * 2
    for number in range(len(texts) + 1):
        write_image(tmp_path / f"{number}.png")
    rows = [f"{number}.png,{text},{number + 1}.png" for number, text in enumerate(texts)]
    (tmp_path / "mine.csv").write_text("\n".join(["reference,text,target", *rows]), encoding="utf-8")
    backbone = write_tiny_blip2(tmp_path / "blip2")
    environment = os.environ | {"CONESEP_CACHE": str(tmp_path / "cache")}
    settings = {"dataset": "table", "data_root": "mine.csv", "batch_size": 4, "epochs": 2, "run_dir": "run"}
    done = run_papermill(tmp_path, TRAIN, environment, backbone=backbone, method="conesep", **settings)
    metrics = reported_metrics(done, tmp_path, tmp_path / "run")
    assert (metrics["counts"]["train"], metrics["counts"]["queries"], metrics["texts"]["empty"]) == (9, 3, 2)


def test_it_runs_a_users_method_on_a_users_embeddings(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from conesep_lib.methods.baselines import Robust\nclass Mine(Robust):\n options = {'a': 1}"
    )
    settings = {"dataset": "embeddings", "data_root": write_embeddings(tmp_path / "own.npz"), "epochs": 2}
    done = run_papermill(tmp_path, **settings, method="mine.py:Mine", options='{"a": 2}', run_dir="run")
    assert reported_metrics(done, tmp_path, tmp_path / "run")["config"]["options"] == {"a": 2}


def test_a_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    for name in ("conesep_lib", "notebooks", "docs", "data/results"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "requirements.txt", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "conesep_lib").rglob("*.py")}
        assert modules | {"conesep_lib/datasets/assets/NOTICE", "conesep_lib/results/main.csv"} <= set(wheel.namelist())

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    copy = [Path(sys.executable).with_name("conesep-notebooks"), tmp_path / "course"]
    subprocess.run(copy, env=environment, check=True)
    done = run_papermill(tmp_path, "course/04_train.ipynb", environment, sigma=0.8, epochs=2)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "conesep: 100%" in done.stderr and "infonce: 100%" in done.stderr  # the bars reach the terminal
    (metrics,) = (tmp_path / "runs").glob("*/metrics.json")
    assert reported_metrics(done, tmp_path, metrics.parent)["config"]["sigma"] == 0.8
    assert "infonce_early stops early" in done.stderr and "the best baseline" in done.stderr

    edited = tmp_path / "course" / "04_train.py"
    edited.write_text("my notes")
    assert subprocess.run(copy, env=environment, capture_output=True).returncode != 0
    assert edited.read_text() == "my notes"
