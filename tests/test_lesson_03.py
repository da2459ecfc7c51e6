"""Lesson 03's checks accept its folded solutions, and refuse plausible mistakes for the right reason."""

import pytest
import torch
from lesson_tools import hint, solutions

from conesep_course.exercises import sinkhorn as checks
from conesep_lib.sinkhorn import sinkhorn

SOLVED = solutions("03_sinkhorn")
EXERCISES = ["marginal_error", "weighted_plan", "relaxed_plan"]


def rows_only(plan):
    return (plan.sum(1) - 1 / len(plan)).abs().sum()


def signed_gaps(plan):
    return (plan.sum(1) - 1 / plan.shape[0]).sum() + (plan.sum(0) - 1 / plan.shape[1]).sum()


def squared_gaps(plan):
    return (plan.sum(1) - 1 / plan.shape[0]).square().sum() + (plan.sum(0) - 1 / plan.shape[1]).square().sum()


def gaps_from_the_mean(plan):
    return sum((sums - sums.mean()).abs().sum() for sums in (plan.sum(1), plan.sum(0)))


def cheapest_routes_only(cost, epsilon, rho):
    return (cost == cost.amin(1, keepdim=True)) / len(cost)


def on_the_kernel(cost, u, v, epsilon):
    kernel, b = torch.exp(-cost.double() / epsilon), torch.ones_like(v).double()
    for _ in range(500):
        a = u / (kernel @ b)
        b = v / (kernel.T @ a)
    return a[:, None] * kernel * b


def uniform_marginals(cost, u, v, epsilon):
    return SOLVED["weighted_plan"](cost, torch.ones_like(u) / len(u), torch.ones_like(v) / len(v), epsilon)


def wrong_temperature(cost, u, v, epsilon):
    return SOLVED["weighted_plan"](cost, u, v, 2 * epsilon)


@pytest.mark.parametrize("name", EXERCISES)
def test_the_solution_passes(name, capsys):
    getattr(checks, f"check_{name}")(SOLVED[name])
    assert capsys.readouterr().out == "Correct.\n"


@pytest.mark.parametrize("name", EXERCISES)
def test_a_stub_is_passed_over(name, capsys):
    def stub(*_):
        raise NotImplementedError

    getattr(checks, f"check_{name}")(stub)
    assert capsys.readouterr().out == "Not attempted yet.\n"


@pytest.mark.parametrize(
    ("name", "mistake", "words"),
    [
        ("marginal_error", rows_only, "count the columns"),
        ("marginal_error", signed_gaps, "must not cancel"),
        ("marginal_error", squared_gaps, "Add up the absolute gaps"),
        ("marginal_error", gaps_from_the_mean, "should sum to 1/N"),
        ("weighted_plan", lambda cost, u, v, epsilon: SOLVED["weighted_plan"](-cost, u, v, epsilon), "wrong sign"),
        ("relaxed_plan", cheapest_routes_only, "carries some mass"),
        ("weighted_plan", on_the_kernel, "log domain"),
        ("weighted_plan", uniform_marginals, "sum to u"),
        ("weighted_plan", wrong_temperature, "sums are right"),
        ("weighted_plan", lambda *_: None, "returned None"),
        ("relaxed_plan", lambda cost, epsilon, rho: sinkhorn(cost, epsilon).plan, "ρ = 0.0"),
        ("relaxed_plan", lambda cost, epsilon, rho: (-cost / epsilon).softmax(1) / len(cost), "ρ = 0.1"),
        ("relaxed_plan", lambda cost, epsilon, rho: SOLVED["relaxed_plan"](cost, epsilon, rho / epsilon), "ρ = 0.1"),
    ],
)
def test_a_wrong_answer_fails(name, mistake, words):
    assert words in hint(getattr(checks, f"check_{name}"), mistake)


def test_the_relaxed_plan_runs_from_the_softmax_to_sinkhorn():
    cost = torch.rand(4, 7, generator=torch.Generator().manual_seed(0))
    relaxed = SOLVED["relaxed_plan"]
    torch.testing.assert_close(relaxed(cost, 0.2, 0), (-cost / 0.2).softmax(1) / 4)
    torch.testing.assert_close(relaxed(cost, 0.2, 1e4), sinkhorn(cost, 0.2).plan, atol=1e-4, rtol=0)
