import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from conesep_lib import ConeSepError, evaluation
from conesep_lib.evaluation import Scores, detection
from conesep_lib.methods.base import Verdict
from conesep_lib.noise import NoiseRecord


@given(st.integers(0, 999), st.booleans(), st.sampled_from([(), (3,)]))
def test_ranks_and_matches_equal_a_stable_sort(seed, in_subset, tokens):
    generator = torch.Generator().manual_seed(seed)
    queries = torch.randint(-1, 2, (20, 3), generator=generator).float()  # whole numbers tie often
    gallery = torch.randint(-1, 2, (12, *tokens, 3), generator=generator).float()
    members = torch.stack([torch.randperm(12, generator=generator)[:5] for _ in queries])
    members[::2, 4] = -1
    targets, excluded = members[:, 0], torch.randint(-1, 12, (20,), generator=generator)
    among = members if in_subset else None

    ranks = evaluation.target_ranks(queries, gallery, targets, excluded, among)
    best, _ = evaluation.best_matches(queries, gallery, 6, excluded, among)
    for q, query in enumerate(queries):
        rivals = [g for g in range(12) if g != excluded[q] and (not in_subset or g in members[q])]
        order = sorted(rivals, key=lambda g: -float((gallery[g] @ query).max()))
        assert ranks[q] == (order.index(targets[q]) if targets[q] in order else evaluation.NEVER)
        assert best[q].tolist() == (order + [-1] * 6)[:6]


def test_ranking_never_holds_the_whole_matrix(monkeypatch):
    queries, gallery = torch.randn(2, 700, 4, generator=torch.Generator().manual_seed(0))
    whole = evaluation.target_ranks(queries, gallery, torch.arange(700))
    heights, cosines = [], evaluation.cosines
    monkeypatch.setattr(evaluation, "BLOCK", 1000)
    monkeypatch.setattr(evaluation, "TILE", 300)
    monkeypatch.setattr(evaluation, "cosines", lambda q, g: heights.append(len(q)) or cosines(q, g))
    assert evaluation.target_ranks(queries, gallery, torch.arange(700)).equal(whole)
    assert max(heights) == 128


def test_a_collapsed_model_scores_at_chance():
    same = normalize(torch.randn(1, 128, generator=torch.Generator().manual_seed(0))).repeat(333, 1)
    assert evaluation.target_ranks(same, same, torch.arange(333)).tolist() == list(range(333))


def test_a_broken_model_is_not_scored():
    with pytest.raises(ConeSepError, match="not finite"):
        evaluation.target_ranks(torch.full((1, 2), torch.nan), torch.eye(2), torch.tensor([0]))


def test_detection_by_hand():
    trust = torch.tensor([0.9, 0.5, 0.5, 0.7, 0.1])
    verdict = Verdict(trust, trust, trust, clean=trust > 0.6)
    found = detection(verdict, NoiseRecord(torch.tensor([0, 0, 1, 2, 3]), torch.arange(5)))
    assert found == pytest.approx({"auroc": 4.5 / 6, "hard_auroc": 0.5, "purity": 0.5})
    nothing_wrong = NoiseRecord(torch.zeros(5, dtype=torch.long), torch.arange(5))
    assert detection(verdict, nothing_wrong) == {"auroc": None, "hard_auroc": None, "purity": None}


def test_rsum_is_the_sum_of_the_recalls():
    assert Scores(20.0, {"i2t R@1": 10.0, "t2i R@1": 30.0}, {}).rsum == 40
