"""The baselines' formulas, against naive loops and scikit-learn."""

import math

import numpy as np
import ot
import pytest
import synthetic
import torch
from sklearn.cluster import DBSCAN
from sklearn.metrics import mutual_info_score
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_lib import nbl
from conesep_lib.methods import conesep_variants, rivals

TAU = 0.07


def unit_vectors(seed, count=6, width=128):
    return normalize(torch.randn(2, count, width, generator=torch.Generator().manual_seed(seed)), dim=2)


def information(first, second):
    plain = [
        mutual_info_score(None, None, contingency=np.histogram2d(first, second.roll(by), 10)[0]) for by in range(5)
    ]
    return max(plain[0] - np.mean(plain[1:]), 0)


def test_habit_finds_next_to_no_information_in_unrelated_vectors():
    first, second = map(rivals.binned, unit_vectors(0, count=200))
    assert rivals.information(first, second).mean() < 0.03 and rivals.mutual_information(first, second).mean() > 0.25


@pytest.mark.parametrize("seed", range(3))
def test_habits_weights_equal_a_naive_loop(seed):
    query, noise = unit_vectors(seed)
    target = normalize(query + torch.linspace(0.3, 3, 6).roll(seed)[:, None] * noise, dim=1)
    a = int(nbl.robust_by_row(query @ target.T, TAU).argmin())

    def rho(i, j):
        return abs(1 - information(query[i], target[j]) / information(query[a], target[a]))

    expected = [1 / (1 + rho(i, i) + abs(rho(a, i) - rho(i, a))) for i in range(6)]
    assert rivals.cleanliness(query, target, TAU).tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_habits_outliers_are_dbscans(seed):
    values = 0.6 + 0.08 * torch.randn(256, generator=torch.Generator().manual_seed(seed))
    expected = DBSCAN(eps=0.01, min_samples=10).fit_predict(values[:, None]) == -1
    assert 0 < expected.sum() < 256 and rivals.outliers(values).tolist() == expected.tolist()


def test_habit_finds_as_many_outliers_in_a_smaller_batch():
    values = 0.6 + 0.08 * torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
    full, half = (torch.cat([rivals.outliers(row[:size]) for row in values]).float().mean() for size in (256, 128))
    assert abs(full - half) < 0.03


def test_habits_divergence_runs_from_this_epoch_to_the_last():
    trainer, logs = synthetic.trainer(method="habit"), []
    for epoch in (0, 1):
        term, method = synthetic.terms_and_gradients(trainer, epoch)["habit"], trainer.method
        logs.append((10 * method.weight[:32, None] * method.query[:32] @ method.target[:32].T).log_softmax(1))
    assert_close(term, 10 * (logs[1].exp() * (logs[1] - logs[0])).mean())


def test_habit_drops_a_row_only_the_second_time_and_remembers_the_last(monkeypatch):
    monkeypatch.setattr(rivals, "outliers", lambda values: torch.arange(len(values)) < 3)
    trainer = synthetic.trainer(method="habit")
    first = synthetic.terms_and_gradients(trainer, 0)
    assert first["habit"] == 0 and not trainer.method.dropped.any()
    second = synthetic.terms_and_gradients(trainer, 1)
    assert second["habit"] > 0 and trainer.method.dropped.nonzero()[:, 0].tolist() == [0, 1, 2]
    assert trainer.method.weight[:4].eq(0).tolist() == [True, True, True, False]


def test_intents_loyalty_equals_a_naive_loop():
    p = torch.randn(5, 5, generator=torch.Generator().manual_seed(0)).softmax(1)
    rival = [max(p[i, j] for j in range(5) if j != i) for i in range(5)]
    expected = [[(p[i, j] + 1 - (rival[i] if i == j else p[i, i])) / 2 for j in range(5)] for i in range(5)]
    assert_close(rivals.loyalty(p), torch.tensor(expected))


def test_tme_learns_from_a_noisy_row_only_through_its_pseudo_text():
    trainer = synthetic.trainer(method="tme", dropout=False)
    whole = synthetic.terms_and_gradients(trainer, 1)
    trainer.method.clean.fill_(False)
    terms = synthetic.terms_and_gradients(trainer, 1)
    assert terms["pseudo_text"] == whole["pseudo_text"] > 0
    assert all(terms[name] == 0 < whole[name] for name in ("robust", "text_error", "prompted"))
    assert whole["method.reference_prompt"].abs().sum() > 0


def test_tme_warms_up_in_three_phases_and_learns_its_temperature():
    trainer, changed = synthetic.trainer(method="tme", epochs=7, warmup_epochs=6), []
    watched = (trainer.composer.hidden.weight, trainer.method.to_words.weight, trainer.method.cooled.log_factor)
    for _ in range(6):
        before = [weights.clone() for weights in watched]
        trainer.train_epoch()
        changed.append([not old.equal(new) for old, new in zip(before, watched, strict=True)])
    assert changed == [[True, False, True]] * 3 + [[False, True, False]] * 2 + [[True, True, True]]
    assert synthetic.trainer(method="tme", dataset="fashioniq", data_root=".").method.pseudo_text_weight == 0.1


def test_sprcs_terms_equal_those_by_hand():
    trainer = synthetic.trainer(method="sprc", dropout=False)
    terms, composer = synthetic.terms_and_gradients(trainer, 0), trainer.composer
    batch, prompt = trainer.data.batch(torch.arange(32)), trainer.method.sentence_prompt.expand(32, -1)
    whole, alone = (
        torch.nn.functional.cross_entropy(
            composer.query(each, batch.text) @ composer.target(batch.target).T / TAU, batch.ids
        )
        for each in (batch.reference, prompt)
    )
    align = (2 - 2 * (composer.target(batch.reference) * composer.target(prompt)).sum(1)).mean()
    assert_close([terms[name] for name in ("infonce", "text_only", "align")], [whole, 0.4 * alone, 0.4 * align])
    assert terms["method.sentence_prompt"].any()


def test_the_releases_fidelity_is_zero_for_the_best_match():
    found = conesep_variants.release_fidelity(torch.tensor([0.0, 0.3, 0.5]), torch.tensor(0.1))
    assert found.tolist() == pytest.approx([0, 0.25 * 0.75, 0])


def test_the_releases_band_equals_a_naive_loop():
    query, negative = unit_vectors(0, count=3, width=40)
    query[0, :2] = torch.tensor([0.0, -0.0])
    inputs = [query.requires_grad_(), negative.requires_grad_()]
    products = query[:, None] * negative
    expected = ((products + 0.002).relu() + (-0.007 - products).relu()).mean() / TAU
    found = conesep_variants.release_intra_loss(query, negative, TAU)
    assert_close([found, *torch.autograd.grad(found, inputs)], [expected, *torch.autograd.grad(expected, inputs)])


def test_the_releases_unlearning_equals_one_built_on_pot():
    similarity, to_negative = 0.02 * torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).double()
    clean = torch.tensor([True, False, True, False])
    joint = torch.cat([(similarity / TAU).softmax(1), to_negative], 1)
    cost, hard = (1 - joint) / (1 - joint).max(), torch.zeros(4, 8).double()
    for row in range(4):
        cost[row, 7 if clean[row] else row] = math.inf
        hard[row, row if clean[row] else 7] = 1
    expected = 0
    for logits, costs, hot in ((joint, cost, hard), (joint.T, cost.T, hard.T)):  # the very same problem, transposed
        plan = torch.from_numpy(ot.sinkhorn(*(np.full(n, 1 / n) for n in costs.shape), costs.numpy(), 0.03))
        labels = (0.7 * len(plan) * plan + 0.3 * hot).softmax(1)
        expected += (labels * (labels / logits.softmax(1)).log()).sum() / len(plan) / 2
    assert_close(
        conesep_variants.release_unlearning_loss(similarity, to_negative, clean, TAU, 0.7), expected, rtol=1e-2, atol=0
    )


@pytest.mark.parametrize("omega", [0, 1])
def test_the_release_trains_when_every_row_gets_one_verdict(omega):
    trainer = synthetic.trainer(method="conesep_release", omega=omega, warmup_epochs=0, epochs=1)
    assert trainer.train_epoch()["unlearning"] > 0


def test_the_release_keeps_its_own_choices_whatever_the_settings_say():
    def trained(**settings):
        trainer = synthetic.trainer(method="conesep_release", epochs=2, **settings)
        return trainer.fit().judge()

    usual, other = trained(), trained(sampler="empirical", partition="threshold", balance=False, boundary_samples=9)
    assert_close(vars(usual), vars(other))
    assert usual.clean.float().mean() == 0.5
