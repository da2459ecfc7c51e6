"""What users stored with each release still opens, and the commands that stored it still work.

The releases made everything in released/, so never remake it. wardrobe_run and unfinished_clip_run are of 9f23f18,
shop is of 28e0dde, and 0ccddc1 is of that release. test_moved_projects.py opens the indexes.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from conesep_lib import ConeSepError, Config, __version__, load_run, prepare, train
from conesep_lib.runs import claimed_folder, train_baselines
from conesep_lib.runs.folder import RunFolder, default_run_dir

RELEASED = Path(__file__).with_name("released")
NUMBERS = json.loads((RELEASED / "numbers.json").read_text())
FINISHED = sorted(file.parent.relative_to(RELEASED) for file in RELEASED.rglob("weights.safetensors"))


def test_the_version_has_risen():
    assert tuple(map(int, __version__.split("."))) > (0, 3, 0)


@pytest.mark.parametrize("folder", FINISHED, ids=str)
def test_every_finished_run_opens_whole(folder):
    run = load_run(RELEASED / folder, "cpu")
    assert run.metrics["score"] == run.history[-1]["score"]
    assert len(run.verdict.trust) == len(run.record.kind) == run.metrics["counts"]["train"]
    assert (run.config.partition, run.config.balance) == ("share", False)
    assert run.config.own("composer") or run.composer.width


@pytest.fixture(scope="module")
def experiment():
    return prepare(Config(sigma=0.5, epochs=2, device="cpu", compare_with="none"))  # as wardrobe_run was made


def test_a_run_folder_opens_with_the_same_numbers(experiment):
    run = load_run(RELEASED / "wardrobe_run", "cpu")
    assert run.metrics["score"] == NUMBERS["score"]
    assert experiment.evaluate(run.composer).score == pytest.approx(NUMBERS["score"], abs=0.15)
    assert int((~run.record.is_clean).sum()) == NUMBERS["wrong"] and run.record.donor.equal(experiment.record.donor)
    assert float(run.verdict.fidelity.mean()) == pytest.approx(NUMBERS["mean_fidelity"])


def test_its_command_keeps_it_in_superseded_and_another_command_is_refused(experiment, tmp_path):
    folder = shutil.copytree(RELEASED / "wardrobe_run", tmp_path / "run")
    with pytest.raises(ConeSepError, match=r"other settings \(sigma 0.5, not 0.8\)"):
        train(experiment.replace(run_dir=folder, sigma=0.8))
    with claimed_folder(experiment.replace(run_dir=folder)) as claimed:
        assert not claimed.finished
    (earlier,) = (folder / "superseded").iterdir()
    assert load_run(earlier).metrics["score"] == NUMBERS["score"]


def test_make_run_takes_over_the_folders_in_which_the_last_release_began_it(experiment, tmp_path):
    shutil.copytree(RELEASED / "0ccddc1" / "runs", tmp_path / "runs")
    main = type(experiment)(Config(sigma=0.8), experiment.source)
    folder = tmp_path / "runs" / "wardrobe-conesep-sigma0.8-seed0"
    baseline = main.replace(method="infonce", compare_with="none", run_dir=folder / "infonce")
    for each, path in ((main, folder), (baseline, folder / "infonce")):
        with claimed_folder(each) as claimed:
            assert claimed.path == path and claimed.settings().partition == "mean"
        (earlier,) = (path / "superseded").iterdir()
        assert RunFolder(earlier).settings().partition == "share"


def test_an_old_command_on_ones_own_data_works_although_its_defaults_have_changed(tmp_path, monkeypatch):
    """It had noise, ConeSep, batches of 128 and the empirical sampler. Its network has a tensor that is not saved."""
    monkeypatch.chdir(shutil.copytree(RELEASED / "0ccddc1", tmp_path / "project"))
    scores = json.loads(Path("numbers.json").read_text())
    Path("runs/mine/audit.csv").write_text("typed decisions")
    command = Config(dataset="embeddings", data_root="vectors.npz", composer="net.py:Net", run_dir="runs/mine")
    experiment = prepare(command)
    for name in ("mine", "mine/infonce"):
        assert experiment.evaluate(load_run(f"runs/{name}", composer="net.py:Net").composer).score == scores[name]
    with pytest.raises(ConeSepError, match="leave out network.unsaved"):
        train(experiment)
    assert not Path("runs/mine/superseded").exists()

    mended = Path("net.py").read_text().replace("self.unsaved = torch.randn(8, 8)", "self.unsaved = torch.eye(8)")
    Path("net.py").write_text(mended)
    experiment = prepare(command.replace(composer="net.py:Net"))  # naming the file again reads it again
    for run, name in zip([train(experiment), *train_baselines(experiment)], ("mine", "mine/infonce"), strict=True):
        (earlier,) = (run.path / "superseded").iterdir()
        assert (run.config.sigma, load_run(earlier).config.sigma) == (0, 0.2)
        assert load_run(earlier).metrics["score"] == scores[name]
        assert load_run(earlier).config.data_root == str(Path("vectors.npz").absolute())
    assert Path("runs/mine/audit.csv").read_text() == "typed decisions"


def test_default_folders_keep_their_names():
    assert default_run_dir(Config(gamma=0.5)).name == NUMBERS["default_folder"]


def test_an_unfinished_run_over_clip_keeps_its_composer():
    run = load_run(RELEASED / "unfinished_clip_run", "cpu")
    features = torch.linspace(-1, 1, 32).view(2, 16).sin()
    assert not run.finished and len(run.history) == 1
    assert run.composer.query(features, features.flip(0))[0].tolist() == pytest.approx(NUMBERS["clip_query"], abs=1e-5)
