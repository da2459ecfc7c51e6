"""Checks for lesson 04."""

import torch

from conesep_course.exercises.checking import Attempt, WrongAnswer, as_numbers, check, expect_close
from conesep_lib import btu

TAU = 0.07


def _batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a random Z [B, 2B], and which rows are clean [B]."""
    return 0.2 * torch.randn(size, 2 * size), torch.arange(size) % 3 > 0


@check
def check_purity(attempt: Attempt) -> None:
    called = torch.tensor([1, 1, 1, 1, 0, 0, 0]).bool()
    truly = torch.tensor([1, 1, 1, 0, 1, 1, 0]).bool()
    for kept, expected, recall in ((called, 3 / 4, 3 / 5), (~called, 2 / 3, 2 / 5)):
        slips = {"Count among the examples that were called clean, not among those that truly are.": recall}
        slips |= {"Give a share, not a percentage.": 100 * expected}
        expect_close(attempt(kept, truly), expected, "What share of the clean set is truly clean?", slips=slips)


@check
def check_unlearning_gradient(attempt: Attempt) -> None:
    joint, clean = _batch(6)
    labels = btu.soft_labels(btu.transport(joint, btu.forbidden_routes(clean), 0.05).plan, clean, 0.7)
    expected = torch.func.grad(btu.unlearning_loss)(joint, labels, TAU)
    slips = {"The chain rule leaves a factor of 1/τ.": TAU * expected, "The loss is a mean over B rows.": 6 * expected}
    slips |= {"Both the 1/τ and the mean over B rows are missing.": 6 * TAU * expected}
    hint = "Differentiate one row's cross-entropy by one logit."
    expect_close(attempt(joint, labels, TAU), expected, hint, slips=slips)


@check
def check_label_marginal_plan(attempt: Attempt) -> None:
    joint, clean = _batch(6)
    cost = 1 - joint
    forbidden = btu.forbidden_routes(clean)
    plan = as_numbers(attempt(cost, forbidden, clean, 0.5))
    expect_close(plan, plan.new_zeros(6, 12), "Each row must sum to 1/B.", tolerance=2)  # checks the shape first
    expect_close(plan[forbidden], torch.zeros(6), "A closed route must carry nothing.")
    expect_close(plan.sum(1), torch.full((6,), 1 / 6), "Each row must sum to 1/B.")
    room = btu.hard_labels(clean).sum(0) / 6
    expect_close(plan.sum(0), room, "The columns that hold a hard label must sum to 1/B, and the others to 0.")
    if (plan[:, room > 0] <= 0).any():
        raise WrongAnswer(
            "The sums are right, but some open routes carry nothing, as in the hard labels divided by B. "
            "Scaling exp(−C/ε) leaves some mass on every open route to a destination that has room."
        )
    tolls = (cost + 0.5 * plan.log())[:, room > 0]  # a row's number plus a column's, if the plan is a scaled kernel
    leftover = tolls - tolls[:, :1] - tolls[:1] + tolls[0, 0]
    hint = "The sums are right, but the plan is not exp(−C/ε) with its rows and columns scaled."
    expect_close(leftover, torch.zeros_like(leftover), hint, 1e-3)
