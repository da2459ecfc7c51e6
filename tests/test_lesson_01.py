"""Lesson 01: each folded solution passes its check, and plausible mistakes do not."""

import math

import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises import gfq as checks
from conesep_course.plots.gfq_plots import batch_figure
from conesep_course.plots.style import as_png

EXERCISES = ("best_purity", "exact_boundary", "threshold_cut")


def cut(similarity, boundary, omega, root=-1, ceiling=0.5**0.5):
    x = (similarity - boundary).clamp(0, ceiling)
    return boundary + math.sqrt((1 + root * math.sqrt(1 - 4 * omega * (x**2 * (1 - x**2)).mean().abs())) / 2)


def off_diagonal_sum(queries, targets):
    return queries.sum(0) @ targets.sum(0) - (queries * targets).sum()


MISTAKES = [
    ("best_purity", lambda sigma, omega: (1 - sigma) / (1 - omega), "greater than 1"),
    ("best_purity", lambda sigma, omega: min(1, (1 - sigma) / omega), "not the share kept"),
    ("exact_boundary", lambda q, t: q.mean(0) @ t.mean(0), "still in your sum"),
    ("exact_boundary", lambda q, t: off_diagonal_sum(q, t) / len(q) ** 2, "divide by N(N − 1)"),
    ("exact_boundary", lambda q, t: (q @ t.T)[~torch.eye(len(q), dtype=torch.bool)].mean(), "N × N matrix"),
    ("threshold_cut", lambda *given: cut(*given, root=1), "falling side"),
    ("threshold_cut", lambda *given: cut(*given, ceiling=2), "clamped"),
    ("threshold_cut", lambda *given: cut(*given) - given[1], "not a height"),
]


@pytest.mark.parametrize("name", EXERCISES)
def test_the_folded_solution_passes(name, capsys):
    getattr(checks, f"check_{name}")(solutions("01_gfq_geometry")[name])
    assert capsys.readouterr().out == "Correct.\n"


@pytest.mark.parametrize(("name", "mistake", "words"), MISTAKES)
def test_a_plausible_mistake_gets_its_own_hint(name, mistake, words):
    assert words in hint(getattr(checks, f"check_{name}"), mistake)


@pytest.mark.parametrize(("kept", "counts"), [([0, 0, 0, 0], (0, 0)), ([1, 0, 1, 0], (2, 1)), ([1, 1, 1, 1], (4, 2))])
def test_the_widget_counts_what_is_kept(kept, counts):
    figure = batch_figure(torch.tensor([0, 0, 2, 3]), torch.zeros(4), 0.1, torch.tensor(kept).bool(), "made up")
    assert figure.get_suptitle() == "GFQ keeps {} of 4 triplets, and {} of those are clean\nmade up".format(*counts)
    assert as_png(figure).startswith(b"\x89PNG")
