"""The lesson on image-text pairs: its exercises, and its methods under a reader's own constants."""

import ast
import math

import pandas as pd
import pytest
import torch
from lesson_tools import NOTEBOOKS, hint, solutions

from conesep_course.exercises import pairs
from conesep_course.plots.pair_plots import mixture_figure
from conesep_lib.comparing import gap

MISTAKES = {
    "keep_rate": (lambda epoch, sigma, ramp: 1 - sigma * epoch / ramp, "stop falling"),
    "crossing": (lambda low, high, deviation, share: (low + high) / 2, "ignores the shares"),
    "hardest_negative_loss": (lambda similarity, margins: similarity @ margins[:3], "raised RuntimeError"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_solution_passes_and_a_mistake_gets_its_hint(name, capsys):
    check = getattr(pairs, f"check_{name}")
    check(solutions("07_image_text_pairs")[name])
    assert capsys.readouterr().out == "Correct.\n"
    assert MISTAKES[name][1] in hint(check, MISTAKES[name][0])


@pytest.mark.parametrize("batch", [128, 299, 300])
def test_the_batch_size_need_not_divide_the_pairs(batch):
    torch.manual_seed(0)
    lesson = {"SIGMA": 0.5, "PAIRS": 300, "BATCH": batch, "EPOCHS": 2, "WARMUP": 1, "TAU": 0.07}
    lesson |= {"images": torch.randn(300, 8), "texts": torch.randn(300, 4), "test": torch.arange(20)}
    source = ast.parse((NOTEBOOKS / "07_image_text_pairs.py").read_text(encoding="utf-8"))
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    exec(compile(ast.Module([node for node in source.body if isinstance(node, kinds)], []), "lesson", "exec"), lesson)

    partner = lesson["shuffled"](0)
    selecting = lesson["fit"](partner, 0, judge=lesson["by_own_loss"])
    for model in (selecting, lesson["co_teach"](partner, 0), lesson["stop_early"](partner, 0)):
        assert lesson["pair_losses"](model, partner).isfinite().all()

    # A model that cannot tell pairs apart costs each 2 log(the size of its batch), so every pair had a fair batch.
    sizes = (lesson["pair_losses"](lambda ids, _: torch.zeros(len(ids), len(ids)), partner) / 2).exp().round()
    assert sizes.unique().tolist() == [300 / math.ceil(300 / batch)]


def test_a_sum_over_the_pairs_is_told_to_take_their_mean():
    solution = solutions("07_image_text_pairs")["hardest_negative_loss"]
    assert "not their sum" in hint(pairs.check_hardest_negative_loss, lambda *given: len(given[1]) * solution(*given))


def test_the_mixture_figure_counts_what_it_draws():
    losses = torch.arange(10.0)
    title = mixture_figure(losses, losses < 4, losses < 5, 7).get_suptitle()
    assert " ".join(title.split()) == "After epoch 7, the mixture selects 50% of the pairs, and 80% of those are clean"


def test_one_seed_gives_a_gap_with_no_margin():
    assert str(gap(pd.Series([2.0]))) == "+2.0"
