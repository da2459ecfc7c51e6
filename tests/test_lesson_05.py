"""Lesson 05: its exercises, its unmarked statements on the stored tables, and a study redone through papermill."""

import math
from itertools import product

import papermill
import pytest
import torch
from lesson_tools import NOTEBOOKS, hint, solutions
from tiny_datasets import own_cache, write_shoes  # noqa: F401
from tiny_models import write_tiny_clip

from benchmarks.statements import lead, runs
from conesep_course.exercises import studies as checks
from conesep_course.plots import study_plots
from conesep_course.studies import plans
from conesep_course.studies.claims import by_setting
from conesep_course.studies.published import published
from conesep_lib.comparing import LOWER, UNCLEAR, gap
from conesep_lib.studies.tables import read_table, rows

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


def test_the_explorer_names_the_dataset_and_the_backbone():
    titles = [
        study_plots.ranking_figure(table, table["dataset"].iloc[0], ("mixed", 0.5), "auroc").get_suptitle()
        for table in by_setting(published("main", None)).values()
    ]
    assert [title.partition(", σ")[0] for title in titles] == ["Shoes, SigLIP", "Shoes, small", "wardrobe, small"]


@pytest.mark.parametrize("setting", ["wardrobe", "siglip"])
def test_at_the_papers_sigma_only_the_main_loss_is_clearly_needed(setting):
    changes = {part: gap(lead(part, "conesep", setting, study="ablations", sigma=0.2)) for part in plans.ABLATIONS}
    assert [part for part, change in changes.items() if change.conclusion == LOWER] == ["L_robust"]


def test_the_sweeps_on_wardrobe_are_as_described():
    means = rows(published("sweeps"), dataset="wardrobe").groupby("label")["score"].mean()
    peaks = [means.filter(like=setting).idxmax() for setting in ("omega", "kappa", "zeta")]
    assert peaks == ["omega 0.2 share", "kappa 0 share", "zeta 0 share"]
    for setting, rule in product(("sampler", "boundary_samples"), ("share", "threshold")):
        for value in plans.SWEPT[setting]:
            change = lead(f"{setting} {value} {rule}", f"sampler gaussian {rule}", "wardrobe", study="sweeps")
            assert gap(change).conclusion == UNCLEAR


def test_with_siglip_the_boundary_lies_above_the_mean_of_the_clean_triplets():
    for sigma in (0, 0.2, 0.5, 0.8):
        boundary, clean = (runs("conesep", "siglip", measure=m, sigma=sigma) for m in ("boundary", "clean_similarity"))
        assert boundary.mean() > clean.mean()


def test_the_first_examples_show_the_four_conclusions():
    rivals = (("infonce", "mixed"), ("tme", "hard"), ("robust", "mixed"))
    examples = [lead("conesep", rival, "wardrobe", noise=noise, sigma=0.5) for rival, noise in rivals]
    gaps = [*map(gap, examples), gap(runs("conesep", "siglip", measure="auroc", noise="hard") - 0.5, "auroc")]
    assert [each.conclusion for each in gaps] == ["higher", "lower", "within noise", "trivial"]
    assert examples[2].min() < 0 < examples[2].max()


@pytest.mark.slow
def test_papermill_redoes_a_study_on_another_dataset(tmp_path):
    root, backbone = write_shoes(tmp_path / "shoes", size=21), write_tiny_clip(tmp_path / "clip")
    parameters = {"dataset": "shoes", "data_root": str(root), "backbone": backbone, "batch_size": 4, "epochs": 2}
    parameters |= {"studies": "btu", "seeds": "0,1", "results_dir": "mine", "device": "cpu"}
    notebook = papermill.execute_notebook(
        NOTEBOOKS / f"{LESSON}.ipynb", tmp_path / "out.ipynb", parameters, cwd=tmp_path, progress_bar=False
    )
    table = read_table(tmp_path / "mine", "btu")
    assert len(table) == 12 and set(table["dataset"]) == {"shoes"}
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", []))
    assert "btu, on shoes" in printed and "unbalanced plan" in printed
