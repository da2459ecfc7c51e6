"""The first program of docs/own-code.md and its recipes, on small vectors in place of wardrobe."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import synthetic
import torch
from lesson_tools import ROOT
from PIL import Image
from safetensors.torch import load_file
from tiny_datasets import write_embeddings
from tiny_models import write_tiny_siglip2

from benchmarks.stored_numbers import PlainNetwork
from conesep_lib import prepare, train
from conesep_lib.composers import build_composer

PAGE = (ROOT / "docs" / "own-code.md").read_text(encoding="utf-8")
FROM_PYTHON, STATE, EXPORT = (
    re.search(rf"## {heading}.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    for heading in ("From Python", "A method with state", "Export a trained composer")
)


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return synthetic.on_embeddings(
        write_embeddings(tmp_path / "own.npz"), sigma=0.4, method="conesep", run_dir="runs/first"
    )


def test_a_method_with_state_finds_the_noise_and_resumes(config):
    Path("mine.py").write_text(STATE)
    experiment = prepare(config.replace(method="mine.py:Remembering", warmup_epochs=2))

    def stop(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(experiment, stop)
    run = train(experiment)
    assert run.history == train(experiment.replace(run_dir="unbroken")).history
    assert run.metrics["detection"]["purity"] > 0.75  # 0.6 by chance


def test_the_first_program_prints_every_epoch_and_a_second_methods_score(config, capsys):
    exec(FROM_PYTHON.replace('Config(sigma=0.8, run_dir="runs/first")', "config"), names := {"config": config})
    *epochs, score = capsys.readouterr().out.splitlines()
    assert epochs == [f"{record['epoch']} {record['score']}" for record in names["run"].history]
    assert float(score) > names["experiment"].untrained.score


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["combiner", "aligned", "own"])
def test_an_exported_composer_gives_the_same_vectors_without_the_library(kind, config, monkeypatch):
    spec = {"kind": kind, "image_width": 12, "text_width": 12, "of_pairs": False}
    composer = build_composer(spec, PlainNetwork if kind == "own" else None).eval()
    monkeypatch.setattr("conesep_lib.load_run", lambda folder, device: SimpleNamespace(composer=composer))
    exec(EXPORT.replace("960, 384", "12, 12"), {})
    reference, text, images = torch.randn(1, 12), torch.randn(1, 12), torch.randn(500, 12)
    query, gallery = torch.export.load("composer.pt2").module()(reference, text, images)
    torch.testing.assert_close(query, composer.query(reference, text))
    torch.testing.assert_close(gallery, composer.target(images))
    if kind == "combiner":  # one new process is enough to show that the file needs no library
        program = "import sys, torch; sys.modules['conesep_lib'] = None\n"
        program += "torch.export.load('composer.pt2').module()(*torch.randn(3, 5, 12))"
        subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["conesep", "infonce"])
def test_the_script_trains_the_last_blocks_and_no_others(loss, tmp_path, monkeypatch, capsys):
    write_tiny_siglip2(tmp_path / "model", layers=3)
    for number in range(21):
        Image.new("RGB", (20, 30), (12 * number, 90, 0)).save(tmp_path / f"{number}.png")
    rows = [(f"{number}.png", "redder " * number, f"{number + 1}.png") for number in range(20)]
    pd.DataFrame(rows, columns=["reference", "text", "target"]).to_csv(tmp_path / "t.csv", index=False)
    arguments = [tmp_path / "t.csv", "--model", tmp_path / "model", "--out", tmp_path / "out", "--loss", loss]
    arguments += ["--bf16"] * (loss == "conesep")
    monkeypatch.setattr(sys, "argv", ["finetune", *map(str, arguments), "--epochs", "2", "--batch-size", "6"])
    runpy.run_path(ROOT / "docs" / "examples" / "finetune_siglip.py")
    printed = capsys.readouterr().out
    assert printed.count(": loss") == 6 and printed.count("among 2 held-out") == 2 and "nan" not in printed
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("model", "out"))
    changed = {name.partition("layers.")[2][:1] + name[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"1t", "2t", "1v", "2v"}
