"""A project folder that is moved, or copied to a colleague, keeps its runs and its indexes."""

import json
import shutil
from pathlib import Path

import pytest
from colour_table import ColourEncoder
from lesson_tools import ROOT

from conesep_lib import ConeSepError, Config, __version__, load_run, prepare, train
from conesep_lib.backbones.base import Backbone
from conesep_lib.runs.folder import default_run_dir

SHOP = ROOT / "tests" / "released" / "shop"  # release 28e0dde made it, in a place that is no longer there
LATER = SHOP.with_name("0ccddc1")  # what that release made from the same table and photos
NUMBERS = json.loads((SHOP / "numbers.json").read_text())
BRIEF = {"epochs": 2, "batch_size": 4, "device": "cpu", "compare_with": "none"}
TABLE = {"dataset": "table", "data_root": "table.csv", "backbone": "small", **BRIEF}
VECTORS = {"dataset": "embeddings", "data_root": "own.npz", **BRIEF}


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch, fresh_runs):
    monkeypatch.delenv("CONESEP_RUNS")
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Backbone, "load", lambda self, device: ColourEncoder())
    monkeypatch.setattr(ColourEncoder, "composer_spec", lambda self: {"kind": "aligned"})
    shutil.copytree(LATER, tmp_path / "shop")
    monkeypatch.chdir(shutil.copytree(SHOP, tmp_path / "shop", dirs_exist_ok=True))
    return tmp_path / "shop"


def loaded(**settings):
    return train(prepare(Config(**settings)), on_epoch=lambda _: pytest.fail("trained again"))


@pytest.mark.parametrize(("name", "data"), [("table", "table.csv"), ("replayed", "own.npz"), ("own", "own.npz")])
def test_a_released_run_finds_its_data_after_a_move(shop, name, data):
    folder, score = NUMBERS[name]
    run = load_run(Path("runs", folder))
    assert (run.metrics["score"], run.config.data_root) == (score, str(shop / data))


@pytest.mark.parametrize(("made_in", "file"), [(SHOP, "photos.index"), (LATER, "second.index")])
def test_a_released_index_follows_its_images(shop, made_in, file):
    numbers = json.loads((made_in / "numbers.json").read_text())
    index = load_run(shop / "runs" / numbers["table"][0], "cpu").open_index(file)
    matches = index.search("photos/0.png", "text 1", 3)
    assert [match.path for match in matches] == [shop / "photos" / name for name, _ in numbers["matches"]]
    assert [match.similarity for match in matches] == pytest.approx([each for _, each in numbers["matches"]], abs=1e-4)


@pytest.mark.parametrize("named", [False, True])
def test_the_command_of_a_released_run_works_and_the_run_still_opens(named):
    folder, score = NUMBERS["table"]
    folder = Path("runs", folder)
    run = train(prepare(Config(**TABLE, run_dir=folder if named else "")))
    earlier = next((folder / "superseded").iterdir()) if named else folder
    assert run.finished and load_run(earlier).metrics["score"] == score


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("made", ["default", "named"])
def test_a_run_and_its_index_go_with_the_project(shop, tmp_path, monkeypatch, transfer, made):
    settings = TABLE | {"seed": 1, "run_dir": "runs/named" if made == "named" else ""}
    run = train(prepare(Config(**settings)))
    assert json.loads((run.path / "run.json").read_text())["version"] == __version__
    run.index("photos").save("indexes/new.index")
    folder = run.path
    monkeypatch.chdir(tmp_path)
    there = Path(transfer(shop, tmp_path / "colleague" / "project"))

    opened = load_run(there / folder, "cpu")  # from another working folder
    assert opened.config.data_root == str(there / "table.csv")
    assert opened.open_index(there / "indexes" / "new.index").paths == sorted(there.glob("photos/*"))
    monkeypatch.chdir(there)
    assert loaded(**settings).path == folder
    assert train(prepare(opened.config)).path.samefile(folder) and not (folder / "superseded").exists()


def test_a_run_or_an_index_that_moves_alone_still_finds_its_files(shop, tmp_path, capsys):
    run = train(prepare(Config(**TABLE, seed=1)))
    run.index("photos").save("new.index")
    (tmp_path / "far").mkdir()
    opened = load_run(shutil.move(run.path, tmp_path / "far"), "cpu")
    assert opened.config.data_root == str(shop / "table.csv")
    assert opened.open_index(shutil.move("new.index", tmp_path / "far")).paths == sorted(shop.glob("photos/*"))
    (shop / "photos" / "3.png").unlink()
    opened.open_index(tmp_path / "far" / "new.index")
    assert "1 of the index's 13 images are no longer there" in capsys.readouterr().err


def test_a_named_run_follows_data_that_moves_alone(tmp_path):
    train(prepare(Config(**VECTORS, run_dir="runs/named")))
    moved = shutil.move("own.npz", tmp_path)
    assert loaded(**VECTORS | {"data_root": moved}, run_dir="runs/named").config.data_root == moved


def test_another_table_never_takes_a_runs_folder(shop):
    folder = train(prepare(Config(**TABLE))).path
    lines = Path("table.csv").read_text().splitlines()
    Path("other.csv").write_text("\n".join(lines[:-1]))
    assert default_run_dir(Config(**TABLE | {"data_root": "other.csv"})) != folder
    shutil.copytree("photos", "second/photos")
    shutil.copy("table.csv", "second")  # the same bytes, beside other images
    shutil.copy("photos/0.png", "second/photos/5.png")
    for other in ("other.csv", "second/table.csv"):
        with pytest.raises(ConeSepError, match="other settings .data_root"):
            train(prepare(Config(**TABLE | {"data_root": other, "run_dir": folder})))
    assert not (folder / "superseded").exists()


def test_a_backbone_inside_the_project_moves_with_it(shop, tmp_path, monkeypatch):
    Path("model").mkdir()
    Path("model", "weights").write_text("the same everywhere")
    folder = train(prepare(Config(**TABLE | {"backbone": "local-dir:model"}))).path
    monkeypatch.chdir(shop.rename(tmp_path / "moved"))
    run = loaded(**TABLE | {"backbone": "local-dir:model"})
    assert run.path == folder and len(run.index("photos")) == 13
