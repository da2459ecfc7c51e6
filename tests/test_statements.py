"""The results that the pages quote, and the rule by which two are compared."""

import pandas as pd
import pytest

from benchmarks import statements
from conesep_course.studies.published import by_seed
from conesep_lib import comparing


@pytest.mark.parametrize("page", statements.PAGES, ids=lambda page: page.name)
def test_every_quoted_result_is_the_stored_one(page):
    text = page.read_text(encoding="utf-8")
    assert statements.with_fresh_numbers(text) == text, "run: make results"


@pytest.mark.parametrize(
    ("differences", "measure", "conclusion"),
    [
        ([2.0, 2.1, 1.9], "score", "higher"),
        ([-2.0, -2.1, -1.9], "R@1", "lower"),
        ([0.40, 0.41, 0.39], "score", "trivial"),
        ([-0.40, -0.41, -0.39], "untrained", "trivial"),
        ([0.40, 0.41, 0.39], "auroc", "higher"),
        ([0.009, 0.010, 0.008], "auroc", "trivial"),
        ([1.5, 2.7, 3.9], "score", "within noise"),
        ([9.0], "score", "within noise"),
    ],
)
def test_the_rule(differences, measure, conclusion):
    assert comparing.gap(pd.Series(differences), measure).conclusion == conclusion


def test_a_seed_that_was_run_at_only_some_sigmas_does_not_tilt_their_mean():
    table = pd.DataFrame({"label": "a", "seed": [0, 0, 1], "sigma": [0.2, 0.8, 0.8], "score": [70, 40, 41]})
    assert by_seed(table, "a").to_dict() == {0: 55}
    assert by_seed(table, "a", sigma=0.8).to_dict() == {0: 40, 1: 41}


def test_a_wrong_number_is_rewritten():
    table = pd.read_csv(statements.ROOT / "data/results/main.csv")
    mean = table.query("label == 'tme' and dataset == 'wardrobe' and noise == 'mixed' and sigma == 0.2")["score"].mean()
    marker = '<!-- runs("tme", "wardrobe", sigma=0.2) -->'
    assert statements.with_fresh_numbers(f"It scores 1.00{marker}.") == f"It scores {mean:.2f}{marker}."
