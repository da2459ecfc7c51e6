"""Lesson 01: each folded solution passes its check, and plausible mistakes do not."""

import math

import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises import gfq as checks
from conesep_course.plots.gfq_plots import crossings
from conesep_course.plots.style import as_png
from conesep_lib.config import Config
from conesep_lib.datasets import wardrobe

EXERCISES = ("best_purity", "exact_boundary", "threshold_cut")


def cut(boundary, best, omega, root=-1, ceiling=0.5**0.5):
    x = min(best - boundary, ceiling)
    return boundary + math.sqrt((1 + root * math.sqrt(1 - 4 * omega * x**2 * (1 - x**2))) / 2)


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
    ("threshold_cut", lambda *given: cut(*given) - given[0], "not a height"),
]


@pytest.mark.parametrize("name", EXERCISES)
def test_the_folded_solution_passes(name, capsys):
    getattr(checks, f"check_{name}")(solutions("01_gfq_geometry")[name])
    assert capsys.readouterr().out == "Correct.\n"


@pytest.mark.parametrize(("name", "mistake", "words"), MISTAKES)
def test_a_plausible_mistake_gets_its_own_hint(name, mistake, words):
    assert words in hint(getattr(checks, f"check_{name}"), mistake)


@pytest.mark.parametrize(
    ("kept", "title", "images"),
    [
        ([0, 0, 0, 0], "GFQ keeps 0 of 4 triplets, 0 of them clean; 2 changed sides", 4),
        ([1, 0, 1, 0], "GFQ keeps 2 of 4 triplets, 1 of them clean; 0 changed sides", 0),
        ([0, 1, 0, 1], "GFQ keeps 2 of 4 triplets, 1 of them clean; 4 changed sides", 6),
    ],
)
def test_the_widget_counts_and_shows_what_crossed(kept, title, images):
    dataset = wardrobe.read(Config())
    kind, before = torch.tensor([0, 0, 2, 3]), torch.tensor([True, False, True, False])
    figure = crossings(dataset, dataset.train[:4], kind, torch.zeros(4), 0.1, torch.tensor(kept).bool(), before)
    assert figure.get_suptitle() == title
    assert sum(len(axis.images) for axis in figure.axes) == images
    assert as_png(figure).startswith(b"\x89PNG")
