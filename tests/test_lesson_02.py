"""The exercises of the NBL lesson, and the figures of rankings behind its free-text widget."""

import pytest
import torch
from lesson_tools import hint, solutions
from matplotlib.colors import to_hex

from conesep_course.exercises import nbl as exercises
from conesep_course.plots.pictures import Ranking, ranking_figure, retrieval_figure
from conesep_course.plots.style import AMBER, BLUE, as_png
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
    figure = ranking_figure(load_dataset(Config()), [Ranking("with Fc", 0, text, [1, 2])], "A ranking")
    assert as_png(figure, dpi=30).startswith(b"\x89PNG")
    (drawn,) = [words for words in figure.axes[0].texts if words.get_text() == shown]
    assert not drawn.get_parse_math()


def test_a_figure_of_retrievals_frames_the_target_and_the_other_images_that_fit():
    dataset = load_dataset(Config())
    target = int(dataset.evaluation[0].triplets[0, 2])
    subjects = dataset.images.subjects()
    twin = next(image for image in (subjects == subjects[target]).nonzero()[:, 0].tolist() if image != target)
    stranger = int((subjects != subjects[target]).nonzero()[0])
    found = {"mine": torch.tensor([[stranger, twin, target, -1]])}
    canvas = retrieval_figure(dataset, found, [0], "A ranking", {"mine": torch.tensor([2])}).axes[0]
    frames = [to_hex(patch.get_edgecolor()).upper() for patch in canvas.patches]
    assert frames[2:] == [AMBER, BLUE, BLUE]  # after the reference and the stranger; the last is the labelled target
    assert "mine: rank 3" in [words.get_text() for words in canvas.texts]


def test_the_frame_stands_where_the_rank_says_though_a_pairs_text_has_other_right_images():
    dataset = load_dataset(Config(dataset="wardrobe_pairs"))
    labelled = int(dataset.evaluation[0].triplets[0, 2])
    found = {"mine": torch.tensor([[labelled + 1, labelled + 2, labelled]])}
    canvas = retrieval_figure(dataset, found, [0], "A ranking", {"mine": torch.tensor([1])}).axes[0]
    assert [to_hex(patch.get_edgecolor()).upper() == BLUE for patch in canvas.patches] == [False, True, False, True]
