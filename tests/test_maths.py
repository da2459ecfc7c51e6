"""The similarity, GFQ, NBL and BTU, one function at a time, against naive.py. test_loss.py tests them assembled."""

import math

import naive
import pytest
import torch
from scipy import stats
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_lib import btu, gfq, nbl
from conesep_lib.similarity import as_tokens, cosines, paired_cosines

TAU = 0.07
SIZES = range(2, 10)  # each is its own seed, too


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def units(*shape, seed=0):
    return normalize(torch.randn(*shape, 5, generator=seeded(seed)).double(), dim=-1)


def matrix(size, seed):
    return 0.4 * units(size, seed=seed) @ units(size, seed=seed + 1).T


@pytest.mark.parametrize("tokens", [[], [3]], ids=["one token", "three"])
def test_a_target_scores_its_best_token(tokens):
    queries, targets = units(4).requires_grad_(), units(4, *tokens, seed=1).requires_grad_()
    listed = targets.tolist() if tokens else [[vector] for vector in targets.tolist()]
    expected = torch.tensor([[naive.s(query, target) for target in listed] for query in queries.tolist()]).double()
    assert as_tokens(targets).tolist() == listed
    assert_close(cosines(queries[:2], targets), expected[:2])
    assert_close(paired_cosines(queries, targets), expected.diagonal())
    assert_close(gfq.boundary(queries, targets), expected.diagonal().mean())
    assert not gfq.boundary(queries, targets).requires_grad


def test_the_mismatched_boundary_leaves_out_the_diagonal():
    assert gfq.mismatched_boundary(torch.tensor([[9.0, 1, 2], [3, 9, 4], [5, 6, 9]])) == 3.5
    also_right = torch.tensor([[False, True, False], [False] * 3, [False] * 3])
    assert gfq.mismatched_boundary(torch.tensor([[9.0, 1, 2], [3, 9, 4], [5, 6, 9]]), also_right) == 4
    assert gfq.mismatched_boundary(torch.ones(2, 2), ~torch.eye(2, dtype=torch.bool)) == 0
    assert gfq.mismatched_boundary(torch.ones(2, 2), torch.tensor([[False, True], [False, False]])) == 1


def test_each_sampler_has_its_distribution_and_follows_its_generator():
    expected = [stats.norm(), stats.uniform(-math.sqrt(3), 2 * math.sqrt(3)), stats.laplace(scale=math.sqrt(0.5))]
    for sampler, distribution in zip(gfq.SAMPLERS, expected, strict=True):
        drawn, again = (gfq.standard_noise(sampler, (50, 100), seeded()) for _ in range(2))
        assert drawn.shape == (50, 100) and drawn.equal(again)
        assert stats.kstest(drawn.flatten(), distribution.cdf, method="asymp").statistic < 0.025
    with pytest.raises(ValueError, match="sampler must be one of"):
        gfq.standard_noise("empirical", (2,), seeded())


def test_a_seed_keeps_giving_the_same_standard_noise():
    """Stored runs rely on it. A mirror image of a sampler would pass the test above."""
    first, second = torch.empty(2, 9).exponential_(generator=seeded())
    assert_close(gfq.standard_noise("laplace", (9,), seeded()), math.sqrt(0.5) * (first - second))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("shape", [(5,), (3, 5)], ids=["one vector", "tokens"])
def test_random_features_have_each_features_own_mean_and_deviation(shape, dtype):
    images = (torch.randn(7, *shape, generator=seeded(1)) * 300 + torch.randn(shape, generator=seeded(2))).to(dtype)
    draws = gfq.standard_noise("laplace", (4, *shape), seeded())
    expected = naive.random_features(images.flatten(1).tolist(), draws.flatten(1).tolist())
    found = gfq.random_features(images.requires_grad_(), 4, "laplace", seeded())  # a square of these overflows float16
    assert_close(found, torch.tensor(expected, dtype=dtype).view(4, *shape))
    assert not found.requires_grad


def test_the_mean_rule_keeps_rows_from_a_share_of_the_mean_up():
    for size in SIZES:
        fidelity = torch.rand(size, generator=seeded(size)) / 4
        for omega in (0, 0.5, 1):
            assert gfq.partition(fidelity, omega).tolist() == naive.clean_rows(fidelity.tolist(), omega, "mean")
    assert gfq.partition(torch.tensor([0.1875, 0.0625]), 0.5).all(), "a row at the threshold is clean"
    assert gfq.partition(torch.zeros(3), 0.5).all()


def test_the_match_probability_is_the_mean_p_ii_and_has_no_gradient():
    for size in SIZES:
        similarity = matrix(size, size).requires_grad_()
        found = nbl.match_probability(similarity, TAU)
        assert not found.requires_grad and found == pytest.approx(naive.match_probability(similarity.tolist(), TAU))


def test_fidelity_rises_from_the_boundary_to_its_peak_and_stays_there():
    similarity = torch.linspace(-1, 1, 41)
    for boundary in (-0.6, 0, 0.25):
        expected = [naive.fidelity(each, boundary) for each in similarity.tolist()]
        assert gfq.fidelity(similarity, boundary).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("size", "omega", "noisy"),
    [(7, 0.5, 3), (9, 0, 0), (9, 1, 9), (100, 0.29, 29), (3, 0.3333333, 1), (3, 0.333333, 0)],
)
def test_the_share_rule_drops_the_lowest_and_its_generator_breaks_ties(size, omega, noisy):
    fidelity = torch.randint(3, (size,), generator=seeded(1)) / 8
    lowest = sorted(torch.randperm(size, generator=seeded()).tolist(), key=fidelity.tolist().__getitem__)[:noisy]
    clean = gfq.partition(fidelity, omega, "share", seeded())
    assert_close(clean, torch.tensor([row not in lowest for row in range(size)]))


def test_the_threshold_rule_is_relative_to_the_best():
    assert gfq.partition(torch.tensor([0.2, 0.1, 0.09, 0]), 0.5, "threshold").tolist() == [True, True, False, False]
    assert not gfq.partition(torch.zeros(3), 0.5, "threshold").any()
    assert gfq.partition(torch.zeros(3), 0, "threshold").all()
    with pytest.raises(ValueError, match="rule must be"):
        gfq.partition(torch.zeros(3), 0.5, "half")


def test_robust_loss_on_all_rows_some_or_none():
    for size in SIZES:
        similarity = matrix(size, size)
        by_row = naive.robust_by_row(similarity.tolist(), TAU)
        assert nbl.robust_by_row(similarity, TAU).tolist() == pytest.approx(by_row)
        assert nbl.robust_loss(similarity, TAU) == pytest.approx(naive.mean(by_row))
        assert nbl.robust_loss(similarity, TAU, torch.arange(size) > 0) == pytest.approx(naive.mean(by_row[1:]))
        assert nbl.robust_loss(similarity, TAU, torch.zeros(size, dtype=torch.bool)) == 0


def test_robust_loss_stays_finite_when_a_wrong_pair_is_certain():
    similarity = torch.tensor([[-1.0, 1.0], [1.0, -1.0]], requires_grad=True)
    loss = nbl.robust_loss(similarity, 0.01)
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(1e-6), abs=0.05) and similarity.grad.isfinite().all()


def test_the_anchor_losses():
    for size in SIZES:
        similarity = matrix(size, size)
        assert nbl.inter_loss(similarity, TAU) == pytest.approx(naive.inter(similarity.tolist(), TAU))
        assert nbl.intra_loss(similarity[0]) == pytest.approx(naive.intra(similarity[0].tolist()))
    assert nbl.intra_loss(torch.tensor([-0.9, -0.5, 0.1]), band=(-0.7, -0.2)) == pytest.approx((0.2 + 0 + 0.3) / 3)


@pytest.mark.parametrize("gamma", [0, 0.7, 1])
def test_btu_from_similarities_to_loss(gamma):
    for size in SIZES:
        left, right = matrix(size, size), matrix(size, size + 7)
        clean = torch.rand(size, generator=seeded(size)) < 0.5
        z = [left[i].tolist() + right[i].tolist() for i in range(size)]
        expected = naive.soft_labels(z, clean.tolist(), gamma, 0.05)

        joint = btu.joint_similarity(left, right).requires_grad_()
        labels = btu.soft_labels(btu.transport(joint, btu.forbidden_routes(clean), 0.05).plan, clean, gamma)
        assert not labels.requires_grad
        assert_close(labels, torch.tensor(expected, dtype=torch.float64))
        assert btu.unlearning_loss(joint, labels, TAU).item() == pytest.approx(naive.unlearning(z, expected, TAU))


def test_btu_runs_its_twenty_iterations_even_where_one_is_enough():
    assert len(btu.transport(torch.zeros(2, 4), None, 0.05).errors) == 20
    assert len(btu.transport(torch.zeros(2, 4), None, 0.05, with_errors=False).errors) == 0


@pytest.mark.parametrize("epsilon", [0.05, 0.001])
@pytest.mark.parametrize("rule", gfq.RULES)
def test_gfq_and_btu_read_no_value_from_the_device(rule, epsilon):
    """A tensor on the meta device has no values, so any wait for the host raises."""
    joint = torch.empty(3, 6, device="meta")
    clean = gfq.partition(gfq.fidelity(joint.diagonal(), gfq.mismatched_boundary(joint[:, :3])), 0.5, rule)
    assert btu.transport(joint, btu.forbidden_routes(clean), epsilon).plan.is_meta


def test_random_features_lie_on_the_device_of_their_images():
    assert gfq.random_features(torch.empty(3, 6, device="meta"), 2, "gaussian", seeded()).is_meta
