"""Each variant of the studies removes what its name says, and nothing else."""

import math

import numpy as np
import ot
import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings
from torch.testing import assert_close

from conesep_course.studies import ablations
from conesep_lib import gfq, prepare
from conesep_lib.methods.conesep import ConeSep
from conesep_lib.methods.conesep_plus import ConeSepPlus
from conesep_lib.studies.plans import ImageOnly, TextOnly
from conesep_lib.training import Trainer


def varied(variant, **settings):
    plain = synthetic.trainer(dropout=False, **settings)
    return Trainer(plain.composer, variant(plain.config, plain.data, plain.composer))


@pytest.mark.parametrize("variant", [ablations.InfoNCENoDropout, ablations.ConeSepNoDropout])
def test_without_dropout_two_training_passes_agree(variant):
    plain = synthetic.trainer()
    composer, batch = plain.composer.train(), plain.data.batch(torch.arange(8))
    assert not composer.query(batch.reference, batch.text).equal(composer.query(batch.reference, batch.text))
    variant(plain.config, plain.data, composer)
    assert composer.query(batch.reference, batch.text).equal(composer.query(batch.reference, batch.text))


@pytest.mark.parametrize(("variant", "unseen"), [(ImageOnly, 1), (TextOnly, 0)])
def test_a_half_blind_query_ignores_one_input_and_heeds_the_other(variant, unseen):
    trainer = varied(variant, epochs=1).fit()
    batch = trainer.data.batch(torch.arange(8))
    usual = trainer.composer.query(batch.reference, batch.text)
    shuffled = [(batch.reference.roll(1, 0), batch.text), (batch.reference, batch.text.roll(1, 0))]
    assert [trainer.composer.query(*inputs).equal(usual) for inputs in shuffled] == [unseen == 0, unseen == 1]


def test_each_judge_keeps_the_rows_that_its_rule_names(monkeypatch):
    monkeypatch.setattr(ConeSep, "boundary", lambda *_: torch.tensor(0.35))
    matching = torch.tensor([0.1, 0.2, 0.3, 0.34, 0.4, 0.6])
    kept = {}
    for variant in (ConeSep, ablations.NoBoundary, ablations.NoFidelity):
        trainer = varied(variant, partition="threshold", omega=0.3)
        kept[variant] = trainer.method.select(trainer.composer, trainer.data.batch(torch.arange(6)), matching).tolist()
    assert [sum(rows) for rows in kept.values()] == [1, 4, 2] and all(rows == sorted(rows) for rows in kept.values())


def test_a_judge_over_epochs_remembers_a_rows_earlier_visits():
    trainer = varied(ablations.JudgedOverEpochs)
    method, batch = trainer.method, trainer.data.batch(torch.arange(3))
    method.boundary = lambda *_: torch.tensor(0.0)
    method.split = lambda fidelity: fidelity
    visits = torch.tensor([[0.9, 0.1, 0.5], [0.2, 0.3, 0.5]])
    found = [method.select(trainer.composer, batch, matching) for matching in visits]
    assert_close(found[1], gfq.fidelity(visits, torch.tensor(0.0)).mean(0))


def test_a_judge_without_dropout_decides_alike_on_every_training_pass():
    plain = synthetic.trainer()
    composer, batch = plain.composer.train(), plain.data.batch(torch.arange(32))
    method = ablations.JudgedWithoutDropout(plain.config, plain.data, composer)
    method.split = lambda fidelity: fidelity
    found = []
    for _ in range(2):
        method.generator.manual_seed(0)
        found.append(method.select(composer, batch, method.similarity(composer, batch).diagonal()))
    assert found[0].any() and found[0].equal(found[1]) and composer.training


def balanced(similarity, closed):
    cost = (1 - similarity).masked_fill(closed, math.inf).double().numpy()
    rows, columns = (np.full(size, 1 / size) for size in cost.shape)
    return torch.from_numpy(ot.sinkhorn(rows, columns, cost, 0.05)).float()


def test_each_plan_equals_one_built_by_hand():
    joint = 0.1 * torch.randn(3, 6, generator=torch.Generator().manual_seed(0))
    clean, closed = torch.tensor([True, False, True]), torch.zeros(3, 6, dtype=torch.bool)
    closed[[0, 1, 2], [3, 1, 5]] = True
    expected = {
        ConeSep: balanced(joint, closed),
        ablations.NoMask: balanced(joint, closed & False),
    }
    for variant, plan in expected.items():
        found = varied(variant).method.plan(joint, clean)
        assert_close(found / found.sum(1, keepdim=True), plan / plan.sum(1, keepdim=True), atol=1e-3, rtol=0)


def test_l_robust_on_all_rows_ignores_the_partition():
    found = {}
    for variant in (ConeSep, ablations.RobustOnAllRows):
        trainer = varied(variant)
        trainer.method.split = lambda values: torch.arange(32) % 2 == 0
        found[variant] = synthetic.terms_and_gradients(trainer, 1)["robust"]
    everywhere = synthetic.terms_and_gradients(synthetic.trainer(dropout=False, method="robust"), 1)["robust"]
    assert_close(found[ablations.RobustOnAllRows], everywhere)
    assert not found[ConeSep].isclose(everywhere)


def test_without_l_robust_the_other_terms_stay():
    whole, rest = (synthetic.terms_and_gradients(varied(each), 1) for each in (ConeSep, ablations.NoRobust))
    assert "robust" not in rest and all(rest[name] == whole[name] for name in ("intra", "unlearning"))


def test_without_a_negative_prompt_it_stays_at_zero():
    composer = varied(ablations.NoNegativePrompt, epochs=2).fit().composer
    assert not composer.negative_prompt.any() and composer.prompt.any()


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (ConeSepPlus, [0.4 + 0.32 * 0.6, 0.3, 0.36 * 0.2]),
        (ablations.NoPardon, [0.4, 0.3, 0.36 * 0.2]),
        (ablations.NoTextAlone, [0.4 + 0.32 * 0.6, 0, 0.36 * 0.2]),
        (ablations.NoBorrowing, [0.4 + 0.32 * 0.6, 0.3, 0]),
    ],
)
def test_each_ablation_of_conesep_plus_drops_one_weight(variant, expected):
    method = varied(variant).method
    method.belief[:] = torch.tensor([0.4, 0.3, 0.2, 0.1])
    assert [float(each) for each in method.weights(torch.tensor([5]))] == pytest.approx(expected, abs=1e-5)


def test_over_a_shared_space_conesep_plus_moves_from_l_robust_to_infonce(tmp_path):
    plain = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz", shared_space=True), sigma=0))
    for variant, loss in ((ConeSepPlus, "infonce"), (ablations.NoInfoNCE, "robust")):
        ours, theirs = plain.trainer(variant=variant), plain.replace(method=loss).trainer()
        ours.method.belief[:] = torch.tensor([1.0, 0, 0, 0])
        batch = plain.data.batch(torch.arange(32))
        assert_close(ours.model.eval()(batch)["whole"], theirs.model.eval()(batch)[loss])


@pytest.mark.parametrize("shared_space", [True, False])
def test_the_untrained_model_votes_only_over_a_shared_space_and_changes_no_weight(shared_space, tmp_path):
    plain = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz", shared_space=shared_space)))
    ours, without = (plain.trainer(variant=each) for each in (ConeSepPlus, ablations.NoUntrainedVote))
    before = plain.replace(method="infonce").trainer().judge().similarity.numpy()
    assert_close(ours.fit().composer.state_dict(), without.fit().composer.state_dict(), rtol=0, atol=0)
    rest = without.judge().trust.numpy()
    vote = shared_space * 0.5 * rest.std() * (before - before.mean()) / before.std()
    assert ours.judge().trust.numpy() == pytest.approx(rest + vote, abs=1e-4)
