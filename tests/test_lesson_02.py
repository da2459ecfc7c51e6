"""The exercises of the NBL lesson, and the figure behind its free-text widget."""

import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises import nbl as exercises
from conesep_course.plots.nbl_plots import side_by_side
from conesep_course.plots.style import as_png
from conesep_lib import Config, nbl
from conesep_lib.datasets import load_dataset


def band_with_the_diagonal_left_in(similarity):
    return similarity.mean(), similarity.diagonal().mean()


def gradient_of_infonce(similarity, tau):
    return ((similarity / tau).softmax(1) - torch.eye(len(similarity))) / (tau * len(similarity))


WRONG_ANSWERS = {
    "batch_band": (band_with_the_diagonal_left_in, "Leave the diagonal out"),
    "balanced_inter_loss": (nbl.inter_loss, "the same weight"),
    "robust_gradient": (gradient_of_infonce, "gradient of InfoNCE"),
}


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_the_folded_solution_passes(name, capsys):
    getattr(exercises, f"check_{name}")(solutions("02_nbl_negative_composition")[name])
    assert capsys.readouterr().out == "Correct.\n"


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_a_plausible_wrong_answer_gets_its_own_hint(name):
    mistake, words = WRONG_ANSWERS[name]
    assert words in hint(getattr(exercises, f"check_{name}"), mistake)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("", "(no text)"),
        ("$5 or $9", "$5 or $9"),
        (r"$\frac{$", r"$\frac{$"),
        ("红色", "红色"),
        ("red \ud83d", "red ?"),
    ],
)
def test_a_typed_text_is_drawn_as_text(text, shown):
    found = torch.arange(1, 3)
    figure = side_by_side(load_dataset(Config()), [(0, text, found, found)], "Two rankings")
    assert as_png(figure, dpi=30).startswith(b"\x89PNG")
    drawn = [words for words in figure.axes[0].texts if words.get_text() == shown]
    assert len(drawn) == 2
    assert not any(words.get_parse_math() for words in drawn)
