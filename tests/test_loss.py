"""The assembled loss and its gradients against naive.py: as ConeSepLoss in somebody else's loop, and as a method."""

import naive
import pytest
import synthetic
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from conesep_lib import ConeSepLoss, Config, btu, gfq, nbl
from conesep_lib.composers.features import TrainingSet
from conesep_lib.methods.conesep import ConeSep
from conesep_lib.methods.conesep_variants import ConeSepRandom
from conesep_lib.noise import pair_noise

OTHER = {"tau": 0.11, "omega": 0.35, "kappa": 2, "zeta": 0.3, "nu": 0.8, "gamma": 0.4, "epsilon": 0.03}
CASES = {  # whether it is warming up, and the settings
    "mean": (False, {}),
    "mean, other settings": (False, OTHER),
    "the paper's weights": (False, {"balance": False}),
    "share": (False, OTHER | {"partition": "share"}),
    "threshold": (False, OTHER | {"partition": "threshold"}),
    "warm-up": (True, {}),
    "warm-up, other settings": (True, OTHER),
    "warm-up, the paper's weights": (True, {"balance": False}),
}
each_case = pytest.mark.parametrize(("warming_up", "settings"), CASES.values(), ids=CASES)
one_or_two_tokens = pytest.mark.parametrize("tokens", [None, 2])


def vectors(seed=0, tokens=None, dtype=torch.float64):
    """Fc, Ft and Fneg of 6 triplets, of any length. Some targets are near their query, and some are far."""
    query, negative, *noise = torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(seed)).double()
    target = query[:, None] + torch.linspace(0.5, 4, 6)[:, None, None] * torch.stack(noise, dim=1)
    return [each.to(dtype).requires_grad_() for each in (query, target if tokens else target[:, 0], negative)]


def by_naive_loops(query, target, negative, *arguments, **settings):
    tokens = target.view(len(target), -1, target.shape[-1])
    terms, gradients = naive.conesep(query.tolist(), tokens.tolist(), negative.tolist(), *arguments, **settings)
    inputs = zip(gradients, (query, target, negative), strict=True)
    return terms, [torch.tensor(gradient, dtype=each.dtype).view_as(each) for gradient, each in inputs]


@one_or_two_tokens
@each_case
def test_the_loss_and_its_gradients_equal_the_naive_ones(warming_up, settings, tokens):
    given = vectors(tokens=tokens)
    terms, gradients = by_naive_loops(*given, warming_up, **settings)
    found = ConeSepLoss(**settings)(*given, warming_up)
    assert found.item() == pytest.approx(sum(terms.values()), rel=1e-9)
    assert_close(torch.autograd.grad(found, given), gradients, rtol=1e-5, atol=1e-6)


@one_or_two_tokens
@pytest.mark.parametrize("boundary", [None, -0.3])
def test_the_verdict_is_the_losss_own_and_disturbs_nothing(boundary, tokens, monkeypatch):
    query, target, negative = vectors(tokens=tokens)
    loss, also_right, before = ConeSepLoss(), torch.eye(6, dtype=torch.bool).roll(1, 0), torch.get_rng_state()
    found = loss.verdict(query, target, boundary, also_right)
    assert torch.get_rng_state().equal(before) and not any(each.requires_grad for each in found)
    queries, targets = normalize(query).tolist(), normalize(target, dim=-1).view(6, -1, 4).tolist()
    others = [naive.s(queries[i], targets[j]) for i in range(6) for j in range(6) if i != j and not also_right[i, j]]
    matching = list(map(naive.s, queries, targets))
    excess = [min(max(each - (boundary or naive.mean(others)), 0), 0.5**0.5) for each in matching]
    assert found.similarity.tolist() == pytest.approx(matching)
    assert found.fidelity.tolist() == pytest.approx([x**2 * (1 - x**2) for x in excess])
    assert found.clean.tolist() == naive.clean_rows(found.fidelity.tolist(), 0.5, "mean")

    used = []
    monkeypatch.setattr(gfq, "partition", lambda fidelity, *_: used.append(fidelity) or found.clean)
    loss(query, target, negative, False, boundary, also_right)
    assert_close(used, [found.fidelity])
    with pytest.raises(ValueError, match="must be"):
        loss.verdict(query, target[1:])


def test_the_verdict_breaks_ties_without_the_callers_generator():
    before = torch.get_rng_state()
    ConeSepLoss(partition="share").verdict(*vectors()[:2])
    assert torch.get_rng_state().equal(before)


def test_the_verdict_is_in_float32_under_autocast_too():
    query, target, _ = (each.detach().bfloat16() for each in vectors())
    expected = ConeSepLoss().verdict(query.float(), target.float())
    assert expected.similarity.dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ConeSepLoss().verdict(query, target), expected)


def next_boundary(method, composer, batch):
    """The 𝔹 that the method will draw next: of 4 triplets, each a text of the batch and two random features."""
    method.generator.manual_seed(0)
    draws = torch.Generator().manual_seed(0)
    texts = batch.text[torch.randint(6, (3, 4), generator=draws)[0]]
    images = torch.tensor(naive.random_features(batch.target.tolist(), torch.randn(8, 4, generator=draws).tolist()))
    queries, targets = composer.query(images[:4], texts), composer.target(images[4:]).view(4, -1, 4)
    return naive.mean(map(naive.s, queries.tolist(), targets.tolist()))


@one_or_two_tokens
def test_the_method_measures_fidelity_from_the_boundary_of_random_triplets(tokens):
    data, composer, matching = synthetic.tiny_set(6), synthetic.Tiny(tokens=tokens), torch.linspace(-1, 1, 9)
    method, batch = ConeSep(Config(), data, composer), data.batch(torch.arange(6))
    boundary, method.split = next_boundary(method, composer, batch), lambda fidelity: fidelity
    expected = [naive.fidelity(each, boundary) for each in matching.tolist()]
    assert method.select(composer, batch, matching).tolist() == pytest.approx(expected, abs=1e-5)


@one_or_two_tokens
@each_case
def test_the_methods_terms_and_gradients_equal_the_naive_ones(warming_up, settings, tokens):
    data, composer = synthetic.tiny_set(6), synthetic.Tiny(tokens=tokens)
    method, batch = ConeSep(Config(warmup_epochs=2, **settings), data, composer), data.batch(torch.arange(6))
    method.epoch = 1 if warming_up else 2
    boundary = next_boundary(method, composer, batch)
    query, negative = composer.query_and_negative(batch.reference, batch.text)
    given, weights = [query, composer.target(batch.target), negative], list(composer.parameters())
    terms, gradients = by_naive_loops(*given, warming_up, boundary, **settings)
    found = method(composer, batch)
    assert {name: term.item() for name, term in found.items()} == pytest.approx(terms, rel=1e-4)
    expected = torch.autograd.grad(given, weights, gradients)  # the chain rule, through the composer alone
    assert_close(torch.autograd.grad(sum(found.values()), weights), expected, rtol=1e-3, atol=1e-4)


def test_the_control_calls_as_many_rows_noisy_as_gfq_does_and_draws_which():
    data, composer = synthetic.tiny_set(6), synthetic.Tiny()
    control, fidelity = ConeSepRandom(Config(), data, composer), torch.tensor([0.2, 0.1, 0.15, 0.2, 0.01, 0])
    control.generator.manual_seed(0)
    drawn = torch.stack([control.split(fidelity) for _ in range(600)])
    assert drawn.sum(1).eq(sum(naive.clean_rows(fidelity.tolist(), 0.5, "mean"))).all()
    assert drawn.float().mean(0).tolist() == pytest.approx([4 / 6] * 6, abs=0.07)


def test_on_clean_data_few_rows_are_called_noisy_and_under_noise_the_wrong_ones_are():
    clean = synthetic.trainer(epochs=8).fit().judge().clean
    assert clean.float().mean() > 0.9
    trainer = synthetic.trainer(epochs=8)
    noisy, record = pair_noise(synthetic.TRAIN, 0.3, torch.Generator().manual_seed(0))
    trainer.data = trainer.method.data = TrainingSet(trainer.data.features, noisy)
    clean = trainer.fit().judge().clean
    assert (clean == record.is_clean).float().mean() > 0.85


@pytest.mark.parametrize(("warming_up", "last"), [(True, "inter"), (False, "unlearning")])
def test_the_terms_have_the_names_that_run_folders_store(warming_up, last):
    loss, unit = ConeSepLoss(), [normalize(each, dim=-1) for each in vectors()]
    assert list(loss.terms(*unit, warming_up, lambda _: torch.arange(6) < 3, loss.plan)) == ["robust", "intra", last]


def test_a_given_boundary_is_used_and_warm_up_is_over_unless_asked_for():
    given, loss = vectors(), ConeSepLoss(partition="threshold")
    terms, _ = by_naive_loops(*given, False, 0.6, partition="threshold")
    assert loss(*given, boundary=0.6).item() == pytest.approx(sum(terms.values()))
    assert loss(*given).item() != pytest.approx(sum(terms.values()))


@pytest.mark.parametrize("warming_up", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_neither_length_nor_float_type_nor_autocast_matters(dtype, warming_up):
    loss = ConeSepLoss(partition="threshold")
    for seed in range(3):
        given = [(300 * each).to(dtype) for each in vectors(seed)]
        with torch.autocast("cpu", torch.bfloat16):
            found = loss(*given, warming_up)
        plain = [each.float() / 7 for each in given]
        assert found.item() == pytest.approx(loss(*plain, warming_up).item(), rel=1e-4)
        assert found.item() == pytest.approx(loss(plain[0], *given[1:], warming_up).item(), rel=1e-4)
        assert all(each.isfinite().all() and each.any() for each in torch.autograd.grad(found, given))


@pytest.mark.parametrize("warming_up", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("part", range(3), ids=["query", "target", "negative"])
def test_a_row_of_zeros_gets_an_ordinary_gradient(part, dtype, warming_up):
    given = vectors(tokens=2, dtype=dtype)
    given[part].data[1] = 0
    found = ConeSepLoss()(*given, warming_up)
    gradients = torch.autograd.grad(found, given)
    assert found.isfinite() and all(each.abs().max() < 100 for each in gradients)
    assert gradients[part][1].any(), "a layer that starts at zero must be able to leave it"


def test_any_other_row_is_normalised_as_torch_does_it_to_the_bit():
    given, loss = vectors(tokens=2, dtype=torch.float32), ConeSepLoss()
    given[0].data[0, 1:] = given[1].data[:, :, 2] = 0
    terms = loss.terms(*(normalize(each, dim=-1) for each in given), True, None, None)
    found, expected = loss(*given, True), torch.stack(list(terms.values())).sum()
    assert_close(
        [found, *torch.autograd.grad(found, given)], [expected, *torch.autograd.grad(expected, given)], rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_part_is_safe_in_half_precision(dtype):
    similarity, clean = torch.tensor([[0.1, 0.9], [0.2, 0.8]]).to(dtype), torch.tensor([True, False])

    def parts(values):
        joint = btu.joint_similarity(values, -values)
        labels = btu.soft_labels(btu.transport(joint, btu.forbidden_routes(clean), 0.05).plan, clean, 0.7)
        losses = nbl.robust_loss(values, 0.07), nbl.inter_loss(values, 0.07), btu.unlearning_loss(joint, labels, 0.07)
        return *losses, gfq.fidelity(values.diagonal(), 0.05)

    assert_close(parts(similarity), parts(similarity.float()))
    assert parts(similarity)[0] == pytest.approx(5.72, abs=0.03)


@pytest.mark.parametrize("share", [0, 1])
def test_the_ends_of_each_range_are_allowed_and_so_is_a_batch_of_two(share):
    given = [each[:2] for each in vectors()]
    loss = ConeSepLoss(omega=share, gamma=share, kappa=0, zeta=0, nu=0)
    found = loss(*given)
    similarity = [[naive.cosine(query, target) for target in given[1].tolist()] for query in given[0].tolist()]
    by_row, clean = naive.robust_by_row(similarity, 0.07), loss.verdict(*given[:2]).clean
    assert found.item() == pytest.approx(naive.mean(by_row[i] for i in (0, 1) if clean[i]))


def test_a_setting_out_of_range_is_named():
    below, above = ["omega", "gamma", "kappa", "zeta", "nu"], ["omega", "gamma"]
    for name, value in [
        ("tau", 0),
        ("epsilon", 0),
        *((name, -0.1) for name in below),
        *((name, 1.1) for name in above),
    ]:
        with pytest.raises(ValueError, match="tau and epsilon must be above 0, omega and gamma from 0 to 1"):
            ConeSepLoss(**{name: value})
    with pytest.raises(ValueError, match="partition must be"):
        ConeSepLoss(partition="half")


def test_a_wrong_shape_is_named():
    q, t, n = vectors()
    for wrong in [(q, t[:5], n), (q, t, n[:, :3]), (q, t[:, :3], n), (q[0], t, n[0]), (q, t[:, None, None], n)]:
        with pytest.raises(ValueError, match=r"must be \[B, D\].*not \[\[.*4\], \["):
            ConeSepLoss()(*wrong)
    with pytest.raises(ValueError, match="at least 2 triplets"):
        ConeSepLoss()(q[:1], t[:1], n[:1])
