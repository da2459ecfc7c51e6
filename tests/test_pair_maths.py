"""The losses that came with pairs, against plain loops and POT."""

import naive
import numpy as np
import ot
import pytest
import synthetic
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_lib import ConeSepLoss, Config
from conesep_lib.composers import Twins, build_composer
from conesep_lib.composers.features import TrainingSet
from conesep_lib.methods import ncr, pair_judge
from conesep_lib.methods.conesep_variants import OneColumnLoss

ROWS = range(6)


def vectors():
    query, target, negative = torch.randn(3, 6, 4, generator=torch.Generator().manual_seed(0)).double()
    return normalize(query, dim=1), normalize(query + 1.5 * target, dim=1), normalize(negative, dim=1)


@pytest.mark.parametrize("warming_up", [False, True])
def test_symmetric_takes_the_mean_of_l_robust_in_both_directions_and_changes_no_other_term(warming_up):
    query, target, _ = given = vectors()
    clean = [warming_up or each for each in ConeSepLoss().verdict(query, target).clean.tolist()]
    assert warming_up or not all(clean)

    def on_clean_rows(first, second):  # one partition serves both directions
        by_row = naive.robust_by_row((first @ second.T).tolist(), 0.07)
        return naive.mean(by_row[i] for i in ROWS if clean[i])

    to_images, to_texts = on_clean_rows(query, target), on_clean_rows(target, query)
    change = ConeSepLoss(symmetric=True)(*given, warming_up) - ConeSepLoss()(*given, warming_up)
    assert change.item() == pytest.approx((to_texts - to_images) / 2) and abs(change) > 1e-4


def test_a_target_that_is_also_right_counts_as_furthest_from_the_query_and_nearest_to_its_anchor():
    query, target, negative = vectors()
    also_right = torch.eye(6, dtype=torch.bool).roll(1, 1)

    def cosines(vectors, fixed):
        return [[fixed if j == (i + 1) % 6 else float(vectors[i] @ target[j]) for j in ROWS] for i in ROWS]

    expected = naive.mean(naive.robust_by_row(cosines(query, -1), 0.5))
    expected += naive.match_probability(cosines(query, -1), 0.5) * naive.inter(cosines(negative, 1), 0.5)
    found = ConeSepLoss(tau=0.5, zeta=0, nu=1)(query, target, negative, True, also_right=also_right)
    assert found.item() == pytest.approx(expected)


def test_one_column_is_the_divergence_from_pots_plan():
    query, target, negative = vectors()
    clean = [True, False, True, True, False, True]
    z = np.array([[*(float(q @ t) for t in target), float(q @ n)] for q, n in zip(query, negative, strict=True)])
    cost, hard = 1 - z, np.zeros_like(z)
    for i in ROWS:
        cost[i, 6 if clean[i] else i], hard[i, i if clean[i] else 6] = 1e3, 1
    plan = ot.sinkhorn(np.full(6, 1 / 6), np.full(7, 1 / 7), cost, 0.3)
    labels = 0.6 * plan / plan.sum(1, keepdims=True) + 0.4 * hard
    loss = OneColumnLoss(epsilon=0.3, gamma=0.6, kappa=1, balance=False)
    found = loss.terms(query, target, negative, False, lambda _: torch.tensor(clean), loss.plan)["unlearning"]
    assert found.item() == pytest.approx(naive.unlearning(z.tolist(), labels.tolist(), 0.07), rel=1e-4)


@pytest.mark.parametrize("omega", [0, 1])
def test_one_column_has_a_plan_when_every_row_is_clean_or_none_is(omega):
    assert OneColumnLoss(omega=omega, partition="share")(*vectors()).isfinite()


@pytest.mark.parametrize("epoch", [2, 3, 6, 7])  # the warm-up's last, and either end of the first half after it
def test_ncr_equals_its_equations_and_each_network_trains_on_the_others_partition(epoch):
    torch.manual_seed(0)
    data = TrainingSet(synthetic.features(), synthetic.TRAIN[:6])
    twins = build_composer({"kind": "aligned", "image_width": synthetic.WIDTH, "twins": True}).eval()
    for weights in twins.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    method, batch = ncr.NCR(Config(epochs=12, warmup_epochs=3), data, twins), data.batch(torch.arange(6))
    method.epoch = epoch
    chances = method.clean_chance.uniform_().tolist()
    both = [(each.query(batch.reference, batch.text) @ each.target(batch.target).T).tolist() for each in twins.networks]

    def rivals(s, i):
        return [s[i][j] for j in ROWS if j != i], [s[j][i] for j in ROWS if j != i]

    def mean_hinges(s, i):
        return sum(naive.mean(max(0.2 - s[i][i] + each, 0) for each in way) for way in rivals(s, i))

    def predicted(s, i):
        reached = [max(0.2 - mean_hinges(s, k) / 2, 0) for k in ROWS]
        return reached[i] / max(reached)  # the top tenth of six pairs is one

    def loss(s, i, w):
        if epoch < 3:
            return mean_hinges(s, i)
        if epoch < 7 and w <= 0.5:
            return 0
        label = w + (1 - w) * predicted(s, i) if w > 0.5 else naive.mean(predicted(each, i) for each in both)
        semi_hard = [max([each for each in way if each < s[i][i]], default=-9) for way in rivals(s, i)]
        return sum(max(0.2 * (10**label - 1) / 9 - s[i][i] + each, 0) for each in semi_hard)

    expected = naive.mean(loss(both[k], i, chances[1 - k][i]) for k in (0, 1) for i in ROWS)
    assert method(twins, batch)["triplet"].item() == pytest.approx(expected, rel=1e-4) and expected > 0
    assert isinstance(twins, Twins) and both[0] != both[1]
    assert_close(method.similarity(twins, batch), torch.tensor(both).mean(0))


@pytest.mark.parametrize("sigma", [0, 0.5, 0.8])
def test_the_linear_judge_finds_shuffled_texts_and_their_share(sigma):
    torch.manual_seed(0)
    images, wrong = torch.randn(2000, 24), torch.arange(2000) < 2000 * sigma
    texts = (images + 0.5 * torch.randn(2000, 24)) @ torch.randn(24, 20)
    texts[wrong] = texts[wrong].roll(1, 0)
    _, chance = pair_judge.judge_pairs(texts, images, torch.arange(2000) % 5)
    assert ((chance < 0.5) == wrong).float().mean() > 0.95 and abs(1 - chance.mean() - sigma) < 0.05


def test_a_round_of_the_linear_judge_never_sees_the_fold_that_it_judges():
    torch.manual_seed(0)
    unrelated = torch.randn(300, 60), torch.randn(300, 80)
    texts, images = pair_judge.held_out_vectors(*unrelated, torch.arange(300) % 5, torch.ones(300))
    assert abs(torch.cosine_similarity(texts, images).mean()) < 0.05
