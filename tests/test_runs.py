"""Run folders: one on wardrobe with the real small backbone, and the rest on small vectors."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import synthetic
import torch
from huggingface_hub import close_session
from tiny_datasets import write_embeddings, write_pair_embeddings

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones.base import Backbone
from conesep_lib.methods import method_names
from conesep_lib.runs import train_baselines
from conesep_lib.runs.folder import default_run_dir


@pytest.fixture(scope="module")
def experiment():
    return prepare(Config(sigma=0.5, epochs=2, device="cpu"))


@pytest.fixture(scope="module")
def finished(experiment, tmp_path_factory):
    return train(experiment.replace(run_dir=tmp_path_factory.mktemp("finished")))


@pytest.fixture
def again(tmp_path):
    """An experiment whose run is finished."""
    vectors = write_embeddings(tmp_path / "own.npz")
    brief = prepare(synthetic.on_embeddings(vectors, method="conesep", sigma=0.5, epochs=2, run_dir=tmp_path / "run"))
    train(brief)
    return brief


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*.*")}


def test_the_folder_describes_the_last_epoch(finished, experiment):
    metrics = json.loads((finished.path / "metrics.json").read_text())
    assert (metrics["format"], metrics["resumed_from_epoch"], metrics["config"]["sigma"]) == (1, 0, 0.5)
    assert metrics["counts"] == {"train": 6000, "queries": 1650, "gallery": 1980}
    assert metrics["score"] == pytest.approx((metrics["recall"]["R@5"] + metrics["recall"]["Rsubset@1"]) / 2)
    assert set(metrics["detection"]) == {"auroc", "hard_auroc", "purity"} and metrics["detection"]["auroc"] > 0.6
    assert set(metrics["seconds"]) == {"features", "evaluate", "train"}
    assert len({path.stat().st_mode for path in finished.path.glob("[!.]*.*")}) == 1
    run = load_run(finished.path, "cpu")
    assert experiment.evaluate(run.composer).score == metrics["score"] == run.history[-1]["score"]
    assert run.record.kind.equal(experiment.record.kind) and run.record.donor.equal(experiment.record.donor)
    assert (
        run.verdict.fidelity.shape == (6000,) and 0 <= run.verdict.fidelity.min() <= run.verdict.fidelity.max() <= 0.25
    )


def test_a_finished_run_is_loaded(again, monkeypatch):
    before = contents(again.config.run_dir)
    monkeypatch.setattr("conesep_lib.runs.train_into", lambda *_: pytest.fail("trained again"))
    train(again.replace(compare_with="none"))
    assert contents(again.config.run_dir) == before


@pytest.mark.parametrize("retrain", [False, True])
def test_other_settings_never_overwrite_a_folder(again, retrain):
    before = contents(again.config.run_dir)
    with pytest.raises(ConeSepError, match="run_dir: .*sigma 0.5, not 0.8"):
        train(again.replace(sigma=0.8, retrain=retrain))
    assert contents(again.config.run_dir) == before


def test_retraining_gives_the_same_numbers_and_keeps_the_earlier_run(again):
    before = contents(again.config.run_dir)
    run = train(again.replace(retrain=True))
    (earlier,) = (run.path / "superseded").iterdir()
    assert contents(earlier) == before
    assert all(contents(run.path)[name] == before[name] for name in ("history.json", "fidelity.csv"))


def test_an_edit_to_the_maths_is_never_shown_the_old_numbers(again, monkeypatch, capsys):
    monkeypatch.setattr("conesep_lib.btu.ITERATIONS", 1)
    monkeypatch.setattr("conesep_lib.runs.identity.SOURCE_AT_IMPORT", "edited")  # test_identity.py edits files
    old = load_run(again.config.run_dir).history
    assert train(again).history != old and "code changed" in capsys.readouterr().err


def test_a_setting_that_an_old_folder_lacks_takes_its_default(again):
    manifest = Path(again.config.run_dir, "run.json")
    stored = json.loads(manifest.read_text())
    del stored["config"]["precision"]
    manifest.write_text(json.dumps(stored))
    assert train(again).config.precision == "auto"
    manifest.write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(ConeSepError, match="Upgrade"):
        load_run(manifest.parent)


def test_a_reviewers_sheet_stays_when_the_run_starts_afresh(again):
    sheet = Path(again.config.run_dir, "audit.csv")
    sheet.write_text("typed decisions")
    train(again.replace(retrain=True))
    assert sheet.with_name("superseded").exists() and sheet.read_text() == "typed decisions"


def test_a_folder_with_someone_elses_files_is_refused(experiment, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    with pytest.raises(ConeSepError, match="no run describes"):
        train(experiment.replace(run_dir=tmp_path))
    with pytest.raises(ConeSepError, match="is a file"):
        train(experiment.replace(run_dir=tmp_path / "metrics.json" / "run"))
    assert contents(tmp_path) == {"metrics.json": b"mine"}


def test_the_baselines_get_the_same_noise_in_subfolders(tmp_path):
    brief = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), sigma=0.5, epochs=1))
    run = train(brief)
    baselines = train_baselines(brief)
    assert [each.path for each in baselines] == [run.path / "infonce", run.path / "infonce_early"]
    assert [each.config.method for each in baselines] == ["infonce", "infonce_early"]
    assert all(contents(each.path)["noise.csv"] == contents(run.path)["noise.csv"] for each in baselines)
    assert train_baselines(brief.replace(compare_with="none")) == []


def test_a_method_that_stops_early_resumes_with_the_epochs_that_it_first_chose(tmp_path, monkeypatch):
    brief = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), method="infonce_early", epochs=6))
    monkeypatch.setattr(type(brief), "_best_epoch", lambda *_: 3)
    unbroken = train(brief.replace(run_dir=tmp_path / "unbroken"))

    def stop(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(brief, stop)
    monkeypatch.setattr(type(brief), "_best_epoch", lambda *_: 1)  # as another machine's rounding might
    run = train(brief)
    assert (run.metrics["resumed_from_epoch"], len(run.history), run.config.epochs) == (2, 3, 6)
    assert run.history == unbroken.history


def test_default_folders_are_shared_by_the_root_and_notebooks(tmp_path, monkeypatch):
    monkeypatch.delenv("CONESEP_RUNS")
    (tmp_path / "notebooks").mkdir()
    found = set()
    for start in (tmp_path, tmp_path / "notebooks"):
        monkeypatch.chdir(start)
        found.add(default_run_dir(Config(device="cpu", retrain=True)).resolve())
    assert found == {tmp_path / "runs" / "wardrobe-conesep-sigma0.2-seed0"}
    assert default_run_dir(Config(gamma=0.5)) != default_run_dir(Config())


@pytest.mark.parametrize("method", method_names())
def test_the_noise_record_reaches_the_oracle_alone(method, tmp_path):
    """With a false record and the same triplets, every other method must end exactly as it did."""
    data = write_pair_embeddings if method == "ncr" else write_embeddings
    chosen = prepare(synthetic.on_embeddings(data(tmp_path / "own.npz"), method=method, epochs=2, sigma=0.2))

    def outcome():
        trainer = chosen.trainer().fit()
        return [*trainer.state().values(), trainer.judge().trust]

    before = outcome()
    chosen.record.kind.copy_(chosen.record.kind.roll(1)), chosen.record.donor.zero_()
    assert all(map(torch.equal, before, outcome())) == (method != "oracle")


@pytest.mark.slow
def test_training_on_cached_features_imports_no_backbone_and_no_jupyter(experiment):
    program = (
        "import sys, conesep_lib as c; c.train(c.prepare(c.Config(epochs=1, holdout=0.5)));"
        "print({'open_clip', 'transformers', 'timm', 'IPython', 'ipywidgets', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


def test_search_finds_what_evaluation_ranks_first(finished, experiment, tmp_path):
    queries = experiment.dataset.evaluation[0]
    reference, text, _ = queries.triplets[0].tolist()
    for image in queries.subsets[0].tolist():
        experiment.dataset.images.open(image).save(tmp_path / f"{image}.png")
    matches = load_run(finished.path, "cpu").search(
        tmp_path / f"{reference}.png", experiment.dataset.texts[text], tmp_path
    )
    expected = experiment.retrieval(finished.composer).best_images(5, in_subset=True)[0].tolist()
    assert [int(match.path.stem) for match in matches] == expected


def test_once_downloaded_the_small_backbone_loads_without_the_network(monkeypatch):
    small, cpu = Backbone("small", 64), torch.device("cpu")
    expected = small.load(cpu).encode_texts(["is red"])
    close_session()  # or a connection that is already open would be used again
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("looked for the network"))
    assert small.load(cpu).encode_texts(["is red"]).equal(expected)
