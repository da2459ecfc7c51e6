"""Lesson 06: its exercises, and runs through papermill on tiny tables."""

import csv
import json

import papermill
import pytest
import torch
from lesson_tools import NOTEBOOKS, hint, solutions
from PIL import Image
from tiny_models import write_tiny_clip

from conesep_course.exercises import audit as checks
from conesep_lib import load_run
from conesep_lib.audit import read_cleaned

LESSON = "06_your_own_data"
PLAUSIBLE_MISTAKES = {
    "precision_at": lambda doubt, wrong, count: wrong[doubt.argsort()[:count]].float().mean(),
    "assign_folds": lambda pairs, folds: pairs.unique(dim=0, return_inverse=True)[1] % folds,
    "noise_shares": lambda log_evidence: torch.softmax(log_evidence, dim=1).mean(0),
}


@pytest.mark.parametrize("name", PLAUSIBLE_MISTAKES)
def test_the_solution_passes_and_a_mistake_fails(name, capsys):
    check = getattr(checks, f"check_{name}")
    check(solutions(LESSON)[name])
    assert capsys.readouterr().out == "Correct.\n"
    assert hint(check, PLAUSIBLE_MISTAKES[name])


@pytest.mark.slow
def test_papermill_audits_an_awkward_table(tmp_path, monkeypatch):
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "café").mkdir()
    texts = ["$5 or $9", "<b>", "=1+1", "NA", "null", "", r"$\frac{$", "très; 鞋", "two\nlines", "long " * 200] * 2
    for number in range(len(texts)):  # the last row's target is never written
        Image.new("RGB", (9, 6), (12 * number, 90, 0)).save(tmp_path / "café" / f"{number}.png")
    rows = [(f"café\\{number + 1}.png", text, f"café\\{number}.png", "x") for number, text in enumerate(texts)]
    with (tmp_path / "mine.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Target", "Text", "Reference", "line"), (), *rows])
    write_tiny_clip(tmp_path / "clip")
    parameters = {"data_root": "mine.csv", "backbone": "local-dir:clip", "run_dir": "run", "missing_images": "skip"}
    parameters |= {"epochs": 2, "folds": 2, "device": "cpu"}

    notebook = papermill.execute_notebook(
        NOTEBOOKS / f"{LESSON}.ipynb", tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False
    )

    with (tmp_path / "run" / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        found = sorted(csv.DictReader(file), key=lambda row: int(row["line"]))
    assert list(found[0])[:7] == ["line", "doubt", "suspect", "Target", "Text", "Reference", "your_line"]
    assert [row["Text"] for row in found] == [text.replace("=", "'=") for text in texts]
    assert [int(row["line"]) for row in found] == [*range(3, 12), *range(13, 23), 24]
    assert [bool(row["doubt"]) for row in found] == [True] * 19 + [False]
    outputs = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert str(tmp_path) not in outputs and "><b></" not in outputs
    matches = load_run(tmp_path / "run", "cpu").search(tmp_path / "café" / "0.png", "NA", tmp_path / "café", top=3)
    assert len(matches) == 3


@pytest.mark.slow
def test_papermill_audits_a_karpathy_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "images").mkdir()
    images = []
    for number, split in enumerate(["train"] * 16 + ["val", "test"] * 4):
        Image.new("RGB", (9, 6), (10 * number, 90, 0)).save(tmp_path / "images" / f"{number}.png")
        sentences = [{"raw": f"{colour} {number}"} for colour in ("red", "green")]
        images.append({"filename": f"{number}.png", "split": split, "sentences": sentences})
    (tmp_path / "dataset.json").write_text(json.dumps({"images": images}))
    write_tiny_clip(tmp_path / "clip")
    parameters = {"data_root": "dataset.json", "backbone": "local-dir:clip", "run_dir": "run", "epochs": 2, "folds": 2}
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "cleaned.csv").write_text("image,text\n")  # from decisions that have since been cleared

    notebook = papermill.execute_notebook(
        NOTEBOOKS / f"{LESSON}.ipynb", tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False
    )

    with (tmp_path / "run" / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        found = list(csv.DictReader(file))
    assert len({row["row_id"] for row in found}) == 48 and all(row["doubt"] for row in found)
    assert load_run(tmp_path / "run").config.method == "conesep_plus"
    cleaned = read_cleaned(tmp_path / "run" / "cleaned.csv")
    assert cleaned["image"].tolist() == [f"../images/{at // 2}.png" for at in range(48)]
    pages = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    by_text, by_image = (page for page in pages if "search-results" in page)
    assert by_text.count("<img") == 5 and by_image.count("<img") == 1
    assert by_image.count("red ") + by_image.count("green ") == 5
