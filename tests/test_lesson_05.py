"""Lesson 05: its exercises, its figures, and a study redone through papermill."""

import math

import pandas as pd
import papermill
import pytest
import torch
from lesson_tools import NOTEBOOKS, hint, solutions
from tiny_datasets import own_cache, write_shoes  # noqa: F401
from tiny_models import write_tiny_clip

from conesep_course.exercises import studies as checks
from conesep_course.plots import study_plots
from conesep_course.studies.claims import by_setting, count
from conesep_course.studies.published import published
from conesep_lib.comparing import FAILS, HOLDS, TRIVIAL, UNCLEAR
from conesep_lib.studies.tables import read_table

LESSON = "05_benchmark"
PLAUSIBLE_MISTAKES = {
    "standard_errors": lambda ours, theirs: ((ours - theirs).std(), (ours.var() + theirs.var()).sqrt()),
    "optimism": lambda count, deviation: deviation * torch.randn(10_000, count).mean(0).max(),
    "seeds_needed": lambda deviation, margin: math.ceil((1.96 * deviation / margin) ** 2),
}


@pytest.mark.parametrize("name", PLAUSIBLE_MISTAKES)
def test_the_solution_passes_and_a_mistake_fails(name, capsys):
    check = getattr(checks, f"check_{name}")
    check(solutions(LESSON)[name])
    assert capsys.readouterr().out == "Correct.\n"
    assert hint(check, PLAUSIBLE_MISTAKES[name])


def test_a_formula_that_is_right_only_for_four_seeds_fails():
    def halved(ours, theirs):
        return (ours - theirs).std() / (len(ours) / 2), (ours.var() + theirs.var()).sqrt() / (len(ours) / 2)

    assert "divided by √n" in hint(checks.check_standard_errors, halved)


def test_the_explorer_names_the_setting_and_says_why_it_has_nothing_to_draw():
    for name, table in by_setting(published("main", None)).items():
        assert study_plots.column_figure(table, ("mixed", 0.5), "auroc").get_suptitle().startswith(f"{name}, σ = 0.5")
        assert "no triplet is wrong" in study_plots.column_figure(table, ("mixed", 0), "auroc").get_suptitle()


def test_the_count_of_claims_takes_in_every_verdict():
    verdicts = pd.DataFrame({"setting": [*"aaaab"], "verdict": [HOLDS, HOLDS, TRIVIAL, UNCLEAR, FAILS]})
    assert count(verdicts).to_numpy().tolist() == [["a", 2, 0, 2], ["b", 0, 1, 0]]


@pytest.mark.slow
def test_papermill_redoes_a_study_on_another_dataset(tmp_path):
    root, backbone = write_shoes(tmp_path / "shoes", size=21), write_tiny_clip(tmp_path / "clip")
    parameters = {"dataset": "shoes", "data_root": str(root), "backbone": backbone, "batch_size": 4, "epochs": 2}
    parameters |= {"studies": "choices", "sigmas": 0.8, "seeds": "0,1", "results_dir": "mine", "device": "cpu"}
    notebook = papermill.execute_notebook(
        NOTEBOOKS / f"{LESSON}.ipynb", tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False
    )
    table = read_table(tmp_path / "mine", "choices")
    assert len(table) == 10 and set(table["dataset"]) == {"shoes"}
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "choices, on shoes" in printed and "no factor w" in printed
