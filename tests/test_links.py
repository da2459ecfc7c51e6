"""The Gaussian model behind conesep_plus and the audit, and the method built on it."""

import pytest
import synthetic
import torch
from scipy.stats import multivariate_normal
from torch.testing import assert_close

from benchmarks.absent_partner import without_partners
from conesep_lib.composers.features import TrainingSet
from conesep_lib.evaluation import detection
from conesep_lib.methods import links
from conesep_lib.methods.conesep_plus import ConeSepPlus
from conesep_lib.noise import mixed_noise
from conesep_lib.training import Trainer


def noisy_parts(sigma, seed=0, count=1500):
    """Whitened parts in which the target shares axes with the reference, and others with the text."""
    generator = torch.Generator().manual_seed(seed)
    reference, text, own = (torch.randn(count, axes, generator=generator) for axes in (9, 7, 16))
    parts = [reference, text, 0.8 * torch.cat([reference, text], 1) + 0.6 * own]
    rows, record = mixed_noise(torch.arange(count)[:, None].repeat(1, 3), sigma, generator)
    return [part[rows[:, column]] for column, part in enumerate(parts)], record.kind


def test_the_likelihoods_equal_scipys():
    parts, kind = noisy_parts(0.3)
    covariance = links.clean_covariance(parts, torch.eye(4)[kind])
    joined, spans = torch.cat(parts, 1)[:5].double(), (range(9), range(9, 16), range(16, 32))

    def density(axes):
        return multivariate_normal(cov=covariance[axes][:, axes].double()).logpdf(joined[:, axes])

    expected = [density(list(range(32)))]
    expected += [density(list(span)) + density([axis for axis in range(32) if axis not in span]) for span in spans]
    expected = torch.stack([torch.from_numpy(column) for column in expected], 1)
    found = links.log_likelihoods([part[:5] for part in parts], covariance).double()
    assert_close(found, expected + 16 * torch.tensor(2 * torch.pi).log(), atol=1e-3, rtol=0)
    assert covariance[0, 16] == pytest.approx(0.8, abs=0.1) and covariance[9, 25] == pytest.approx(0.8, abs=0.1)


def test_a_texts_fit_equals_scipys():
    parts, kind = noisy_parts(0.3)
    covariance = links.clean_covariance(parts, torch.eye(4)[kind])
    joint, alone = multivariate_normal(cov=covariance.double()), multivariate_normal(cov=torch.eye(7))
    rows, donors = torch.arange(3), torch.arange(10, 15)
    expected = torch.tensor(
        [
            [
                joint.logpdf(torch.cat([parts[0][i], parts[1][j], parts[2][i]])) - alone.logpdf(parts[1][j])
                for j in donors
            ]
            for i in rows
        ]
    )
    found = links.text_fit(parts, covariance, rows, donors)
    assert_close(found.log_softmax(1), expected.log_softmax(1).float(), atol=1e-3, rtol=0)


def test_a_row_borrows_a_fitting_text_though_its_true_one_is_absent():
    plain = synthetic.trainer(method="conesep_plus", sigma=0)
    wrong = torch.arange(len(synthetic.TRAIN)) % 3 == 0
    data = TrainingSet(plain.data.features, without_partners(synthetic.TRAIN, wrong, seed=0))
    true_texts = synthetic.TRAIN[wrong, 1]
    assert not torch.isin(true_texts, data.triplets[:, 1]).any()
    method = ConeSepPlus(plain.config, data, plain.composer)
    method.start_epoch(plain.composer)
    texts = data.features.texts
    given, borrowed = (
        torch.cosine_similarity(texts[ids[wrong]], texts[true_texts]).mean()
        for ids in (data.triplets[:, 1], method.borrowed)
    )
    assert abs(given) < 0.1 and borrowed > 0.4


@pytest.mark.parametrize("shape", [(40, 6), (12, 30)], ids=["tall", "wide"])
def test_whitening_with_a_ridge_equals_its_formula(shape):
    features = 3 + torch.randn(shape, generator=torch.Generator().manual_seed(0))
    centred, covariance = features - features.mean(0), features.T.cov(correction=0)
    ridged = covariance + 0.5 * covariance.diagonal().mean() * torch.eye(shape[1])
    found, strongest = links.whitened(features, ridge=0.5), links.whitened(features, axes=3)
    assert_close(found @ found.T, centred @ ridged.inverse() @ centred.T, atol=1e-3, rtol=0)
    assert_close(strongest.T.cov(correction=0), torch.eye(3), atol=1e-3, rtol=0)
    left = torch.linalg.svd(centred).U[:, :3]
    assert_close(strongest @ strongest.T, len(features) * left @ left.T, atol=1e-2, rtol=0)


def test_a_link_by_chance_is_taken_off():
    first, second = torch.randn(2, 200, 30, generator=torch.Generator().manual_seed(0))
    assert links.link(first, second, torch.ones(200)).norm() < 0.2 * (first.T @ second / 200).norm()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("sigma", [0, 0.3, 0.7])
def test_it_names_the_wrong_part_and_estimates_sigma(sigma, seed):
    parts, kind = noisy_parts(sigma, seed)
    belief = links.posterior(links.evidence_by_round(parts, torch.arange(len(kind)) % 5)[-1])
    assert (belief.argmax(1) == kind).float().mean() > 0.8
    assert 1 - belief[:, 0].mean() == pytest.approx(sigma, abs=0.1)


def test_a_row_is_not_judged_by_its_own_fold():
    parts, _ = noisy_parts(0.3)
    fold = torch.arange(1500) % 5
    before = links.evidence_by_round(parts, fold, rounds=1)[0]
    parts[2][5::5] *= -1  # all of fold 0 but its first row
    after = links.evidence_by_round(parts, fold, rounds=1)[0]
    assert_close(after[0], before[0])
    assert not torch.allclose(after[1], before[1], atol=0.01)


def test_conesep_plus_finds_noise_that_it_is_not_told_of():
    plain = synthetic.trainer(method="conesep_plus", sigma=0)
    triplets, record = mixed_noise(synthetic.TRAIN, 0.4, torch.Generator().manual_seed(0))
    data = TrainingSet(plain.data.features, triplets)
    trainer = Trainer(plain.composer, ConeSepPlus(plain.config, data, plain.composer)).fit()
    assert detection(trainer.judge(), record)["hard_auroc"] > 0.9
    whole, _, _ = trainer.method.weights(torch.arange(len(data)))
    assert whole[record.is_clean].mean() > whole[record.of_kind("target")].mean() + 0.4


@pytest.mark.parametrize("triplets", [synthetic.TRAIN[:2], synthetic.TRAIN[:1].repeat(40, 1)], ids=["two", "all alike"])
def test_it_survives_a_set_with_nothing_to_learn(triplets):
    plain = synthetic.trainer(method="conesep_plus", batch_size=2, epochs=2)
    method = ConeSepPlus(plain.config, TrainingSet(plain.data.features, triplets), plain.composer)
    assert Trainer(plain.composer, method).fit().judge().trust.isfinite().all()
