"""No sentence may say more than its numbers."""

import pandas as pd
import pytest

from benchmarks import statements
from conesep_lib import comparing


@pytest.mark.parametrize("page", statements.PAGES, ids=lambda page: page.name)
def test_every_quoted_result_is_the_stored_one_and_its_words_agree(page):
    prose = statements.prose_of(page)
    assert statements.with_fresh_numbers(prose) == prose, "run: make results"
    assert list(statements.disagreements(prose)) == []


def test_the_readme_compares_over_ten_seeds():
    marked = [each["expression"] for each in statements.MARKED.finditer(statements.prose_of(statements.PAGES[0]))]
    assert marked and {int(eval(expression, vars(statements)).count()) for expression in marked} == {10}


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
    assert comparing.by_seed(table, "a").to_dict() == {0: 55}
    assert comparing.by_seed(table, "a", sigma=0.8).to_dict() == {0: 40, 1: 41}


CLEAR = '(0.0 ± 0.0<!-- lead("conesep", "infonce", "wardrobe", sigma=0.8) -->)'
UNCLEAR = '(0.0 ± 0.0<!-- lead("conesep", "infonce", "siglip", sigma=0.5) -->)'


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (f"ConeSep beats InfoNCE {CLEAR}, but over SigLIP the gap is within\nnoise {UNCLEAR}.", None),
        ("ConeSep beats InfoNCE here. That is one seed.", None),
        (f"ConeSep trails InfoNCE {CLEAR}.", "is higher"),
        (f"ConeSep beats InfoNCE. They differ {CLEAR}.", "no gap"),
        (f"ConeSep trails InfoNCE {UNCLEAR}.", "is within noise"),
        (f"ConeSep is behind, though within noise {UNCLEAR}.", "is within noise"),
        (f"ConeSep beats InfoNCE {CLEAR}, and is ahead of TME too.", "no gap"),
        ("The gap is clear (+2.7 ± 3.0).", "no expression"),
    ],
)
def test_wording_that_outruns_its_numbers_is_caught(text, fault):
    found = list(statements.disagreements(text))
    assert fault in found[0] if fault else found == []


def test_a_wrong_number_is_rewritten():
    table = pd.read_csv(statements.ROOT / "data/results/main.csv")
    mean = table.query("label == 'tme' and dataset == 'wardrobe' and noise == 'mixed' and sigma == 0.2")["score"].mean()
    marker = '<!-- runs("tme", "wardrobe", sigma=0.2) -->'
    assert statements.with_fresh_numbers(f"It scores 1.00{marker}.") == f"It scores {mean:.2f}{marker}."
