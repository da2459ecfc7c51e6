import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises.noise import check_purity, check_recall_at, check_text_gain
from conesep_course.plots import noise_plots
from conesep_lib import Config
from conesep_lib.datasets import load_dataset
from conesep_lib.noise import KINDS, mixed_noise

CHECKS = {"purity": check_purity, "recall_at": check_recall_at, "text_gain": check_text_gain}


@pytest.mark.parametrize("name", CHECKS)
def test_each_solution_passes_its_check(name, capsys):
    CHECKS[name](solutions("00_ntc_noise")[name])
    assert capsys.readouterr().out == "Correct.\n"


def keeps_the_largest(losses, is_clean, keep):
    return is_clean[losses.topk(keep).indices].float().mean()


def divides_by_the_clean(losses, is_clean, keep):
    return is_clean[losses.argsort()[:keep]].sum() / is_clean.sum()


def ranks_the_reference(similarity, references, targets, k):
    return 100 * (similarity.topk(k).indices == targets[:, None]).any(1).float().mean()


def overwrites_its_input(similarity, references, targets, k):
    similarity[torch.arange(len(similarity)), references] = -9
    return ranks_the_reference(similarity, references, targets, k)


def zeroes_the_reference(similarity, references, targets, k):
    return ranks_the_reference(similarity.scatter(1, references[:, None], 0), references, targets, k)


def counts_its_own_text(query, references, texts, targets):
    s = torch.stack([(query(references, text.expand_as(texts)) * targets).sum(1) for text in texts], dim=1)
    return s.diagonal() - s.mean(1)


def varies_the_target(query, references, texts, targets):
    s = query(references, texts) @ targets.T
    return s.diagonal() - (s.sum(1) - s.diagonal()) / (len(s) - 1)


@pytest.mark.parametrize(
    ("check", "mistake", "words"),
    [
        (check_purity, keeps_the_largest, "smallest are wanted"),
        (check_purity, divides_by_the_clean, "Divide"),
        (check_purity, lambda losses, is_clean, keep: keeps_the_largest(-losses, ~is_clean, keep), "share of wrong"),
        (check_purity, lambda losses, is_clean, keep: is_clean[:keep].float().mean(), "What share"),
        (check_recall_at, ranks_the_reference, "own reference out"),
        (check_recall_at, zeroes_the_reference, "can be negative"),
        (check_text_gain, counts_its_own_text, "Leave text i out"),
        (check_text_gain, varies_the_target, "vary the text"),
    ],
)
def test_a_plausible_mistake_fails_with_a_hint(check, mistake, words):
    assert words in hint(check, mistake)


def test_a_right_answer_may_work_in_place(capsys):
    check_recall_at(overwrites_its_input)
    assert capsys.readouterr().out == "Correct.\n"


@pytest.fixture(scope="module")
def dataset():
    return load_dataset(Config())


@pytest.fixture
def game(dataset):
    triplets, record = mixed_noise(dataset.train, 0.5, torch.Generator().manual_seed(0))
    visibly_wrong = ~record.is_clean & (torch.arange(len(triplets)) % 2 == 0)
    return noise_plots.SpotTheWrongTriplet(dataset, triplets, record, visibly_wrong)


def words_in(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_each_puzzle_has_one_visibly_wrong_triplet(game):
    for puzzle in range(1, 31):
        rows, (letter, kind) = game.rows(puzzle), game.answer(puzzle)
        (wrong,) = rows[~game.record.is_clean[rows]].tolist()
        assert wrong % 2 == 0
        assert rows["ABCD".index(letter)] == wrong
        assert KINDS[game.record.kind[wrong]] == kind


def test_no_puzzle_repeats(game):
    assert len({tuple(sorted(game.rows(puzzle).tolist())) for puzzle in range(1, 31)}) == 30


def test_a_puzzle_hides_its_answer_until_a_guess(game):
    letter, kind = game.answer(1)
    assert not any("wrong" in words or "clean" in words for words in words_in(game.draw(1, "?")))
    assert game.draw(1, letter).get_suptitle() == f"Yes: {letter} has a wrong {kind}"
    assert game.draw(1, "B" if letter == "A" else "A").get_suptitle().startswith("No")


def test_a_new_puzzle_clears_the_guess(game, monkeypatch):
    controls = {}
    monkeypatch.setattr(noise_plots, "explore", lambda draw, name, **given: controls.update(given))
    game.show("puzzle")
    controls["guess"].value = "C"
    controls["puzzle"].value = 2
    assert controls["guess"].value == "?"
