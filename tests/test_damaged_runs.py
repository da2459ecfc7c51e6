"""A run folder that was sorted, cut short or damaged gives the right values or a remedy that works."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import synthetic
from lesson_tools import ROOT
from tiny_datasets import write_embeddings

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.runs import train_baselines


@pytest.fixture
def experiment(tmp_path):
    return prepare(
        synthetic.on_embeddings(
            write_embeddings(tmp_path / "own.npz"), epochs=2, run_dir=tmp_path / "run", method="conesep", sigma=0.2
        )
    )


def everything(path):
    run = load_run(path)
    tensors = [run.verdict.fidelity, run.verdict.clean, run.record.kind, run.record.donor, run.composer.hidden.weight]
    return [run.history, run.metrics["score"], *(each.tolist() for each in tensors)]


def test_sorted_tables_give_the_same_values(experiment, tmp_path):
    for path in (train(experiment).path, shutil.copytree(ROOT / "tests/released/wardrobe_run", tmp_path / "old")):
        before = everything(path)
        for name, column in (("fidelity.csv", "trust"), ("noise.csv", "kind")):
            table = pd.read_csv(path / name, dtype=str, keep_default_na=False).sort_values(column)
            table.replace({"True": "TRUE", "False": "FALSE"}).to_csv(path / name, index=False, lineterminator="\r\n")
        assert everything(path) == before


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "last line lost": lambda path: path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1])),
    "half zeroed": lambda path: path.write_bytes((data := path.read_bytes())[: len(data) // 2].ljust(len(data), b"\0")),
}


@pytest.mark.parametrize(
    "name", ["fidelity.csv", "noise.csv", "weights.safetensors", "history.json", "metrics.json", "run.json"]
)
def test_a_damaged_file_is_an_error_that_retraining_mends(experiment, name):
    path = train(experiment).path
    before = everything(path)
    for damage in DAMAGE:
        if damage == "deleted" and name in ("metrics.json", "run.json"):
            continue  # the folder is then an unfinished run, or nobody's
        DAMAGE[damage](path / name)
        with pytest.raises(ConeSepError, match=f"{name}.*retrain"):
            everything(path)
        assert everything(train(experiment.replace(retrain=True)).path) == before


def stop(record):
    raise KeyboardInterrupt


def test_a_retraining_whose_checkpoint_is_damaged_starts_afresh(experiment):
    again = experiment.replace(retrain=True)
    with pytest.raises(KeyboardInterrupt):
        train(again, on_epoch=stop)
    DAMAGE["half zeroed"](Path(again.config.run_dir, "checkpoint.safetensors"))
    with pytest.raises(ConeSepError, match="checkpoint.safetensors is damaged.*retrain"):
        train(experiment)
    assert train(again).metrics["resumed_from_epoch"] == 0


@pytest.mark.parametrize("baseline", ["infonce", "infonce_early"])
def test_a_retraining_stopped_in_a_baseline_resumes_there(experiment, baseline, monkeypatch):
    again = experiment.replace(retrain=True)
    epochs = []
    train(again)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("conesep_lib.runs._write_verdict", lambda folder, *_: folder.name == baseline and stop(None))
        train_baselines(again)
    train(again, on_epoch=epochs.append)
    resumed = {run.path.name for run in train_baselines(again) if run.metrics["resumed_from_epoch"]}
    assert not epochs and resumed == {baseline}
    train(again, on_epoch=epochs.append)
    assert len(epochs) == 2


def test_a_closed_folder_is_named(experiment, tmp_path, monkeypatch):
    """Root is refused nothing, so the refusal is made here."""
    closed, stat = tmp_path / "closed" / "inside", Path.stat

    def refusing(path, **options):
        if closed.parent in path.parents:
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(Path, "stat", refusing)
    for attempt in (
        lambda: train(experiment.replace(run_dir=closed)),
        lambda: experiment.replace(data_root=closed),
        lambda: load_run(closed),
    ):
        with pytest.raises(ConeSepError, match="inside.*Permission denied"):
            attempt()


def test_a_folder_read_as_a_number_is_pointed_out(capsys):
    assert Config(run_dir=2024_10).run_dir == "202410" and "-r run_dir" in capsys.readouterr().err
