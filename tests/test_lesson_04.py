import numpy as np
import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course import links
from conesep_course.exercises import btu
from conesep_course.exercises.checking import as_numbers, check, expect_close
from conesep_lib.sinkhorn import sinkhorn

WRONG_ANSWERS = {
    "purity": lambda called, truly: called[truly].float().mean(),
    "unlearning_gradient": lambda joint, labels, tau: (torch.softmax(joint / tau, 1) - labels) / len(joint),
    "label_marginal_plan": lambda cost, forbidden, clean, epsilon: sinkhorn(cost, epsilon, forbidden).plan,
}


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_the_solution_passes_and_a_wrong_answer_fails(name, capsys):
    check_answer = getattr(btu, f"check_{name}")
    check_answer(solutions("04_train")[name])
    assert capsys.readouterr().out == "Correct.\n"
    assert hint(check_answer, WRONG_ANSWERS[name])


def test_the_hard_labels_over_b_get_a_hint_about_that_mistake():
    def hard_labels(cost, forbidden, clean, epsilon):
        return torch.cat([clean.diag(), (~clean).diag()], dim=1) / len(clean)

    assert "the hard labels divided by B" in hint(btu.check_label_marginal_plan, hard_labels)


@pytest.mark.parametrize("form", [float, np.float32, torch.tensor, lambda value: [np.array(value)]])
def test_a_check_blames_a_nan_only_on_an_answer_that_holds_one(form):
    @check
    def check_logarithm(attempt):
        expect_close(as_numbers(attempt()).log(), 0, "It should be 1.")

    assert hint(check_logarithm, lambda: form(-1.0)) == "Not yet. It should be 1."
    assert "holds a NaN" in hint(check_logarithm, lambda: form(float("nan")))


def test_the_links_start_with_the_tour(tmp_path, monkeypatch):
    for name in ("04_train", "00_ntc_noise", "tour", "out"):
        (tmp_path / f"{name}.ipynb").touch()
    shown = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(links, "display", shown.append)
    links.show_links()
    assert shown[0].data == "Lessons: [tour](<tour.ipynb>) · [00](<00_ntc_noise.ipynb>) · [04](<04_train.ipynb>)"
