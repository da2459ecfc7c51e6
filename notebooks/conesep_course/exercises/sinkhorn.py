"""Checks for lesson 03. A plan is judged by the conditions that make it optimal, so any correct solver passes."""

import torch
from torch import Tensor

from conesep_course.exercises.checking import Attempt, WrongAnswer, as_numbers, check, expect_close


@check
def check_marginal_error(attempt: Attempt) -> None:
    for shape in ((3, 5), (4, 2)):
        plan = torch.rand(shape) ** 3
        plan *= 1.05 / plan.sum()  # not quite 1, with some sums too large and some too small
        row_gaps = plan.sum(1) - 1 / shape[0]
        column_gaps = plan.sum(0) - 1 / shape[1]
        slips = {
            "That is the error of the rows. Did you count the columns?": row_gaps.norm(1),
            "That is the error of the columns. Did you count the rows?": column_gaps.norm(1),
            "A surplus in one row must not cancel a shortfall in another.": row_gaps.sum() + column_gaps.sum(),
        }
        hint = "Each of the N rows should sum to 1/N, and each of the M columns to 1/M. Add up the absolute gaps."
        expect_close(attempt(plan), row_gaps.norm(1) + column_gaps.norm(1), hint, slips=slips)


@check
def check_weighted_plan(attempt: Attempt) -> None:
    u = torch.randn(4).softmax(0)
    v = torch.randn(7).softmax(0)
    epsilon = 0.1
    if_not_finite = {  # adding a constant changes no plan, but 100 makes the kernel underflow even in float64
        0: "One cost is infinite: look for inf − inf, 0 · inf or a wrong sign.",
        100: "These costs make the kernel underflow. Work in the log domain.",
    }
    for offset, advice in if_not_finite.items():
        cost = torch.rand(4, 7) + offset
        cost[1, 2] = torch.inf
        plan = _as_plan(attempt(cost, u, v, epsilon), cost, advice)
        expect_close(plan.sum(1), u, "The rows must sum to u.", 1e-3)
        expect_close(plan.sum(0), v, "The columns must sum to v.", 1e-3)
        expect_close(plan[1, 2], 0, "A route of infinite cost must carry nothing.")
        prices = cost + epsilon * plan.log()  # −α_i − β_j, but for a constant
        leftover = (prices - prices[:, :1] - prices[:1] + prices[0, 0])[cost.isfinite()]
        hint = "The sums are right, but the plan is not exp(−C/ε) with its rows and columns scaled."
        expect_close(leftover, torch.zeros_like(leftover), hint, 1e-3)


@check
def check_relaxed_plan(attempt: Attempt) -> None:
    cost = torch.rand(4, 7)
    rows, columns = cost.shape
    epsilon = 0.2
    for rho in (0.0, 0.1, 1.0):
        plan = _as_plan(attempt(cost, epsilon, rho), cost, f"This happened at ρ = {rho}.")
        expect_close(plan.sum(1), torch.full((rows,), 1 / rows), "Each row must still sum to 1/N.", 1e-3)
        slope = cost + epsilon * plan.log() + rho * (plan.sum(0) * columns).log()
        hint = f"At ρ = {rho}, moving mass along a row would lower the objective. Check the kernel and the update of b."
        expect_close(slope - slope[:, :1], torch.zeros_like(slope), hint, 1e-3)


def _as_plan(answer: object, cost: Tensor, hint: str) -> Tensor:
    if isinstance(answer, tuple) or as_numbers(answer).shape != cost.shape:
        raise WrongAnswer(f"Return the plan alone, with the shape {list(cost.shape)}.")
    plan = as_numbers(answer)
    if not plan.isfinite().all():
        raise WrongAnswer(f"Your plan holds a NaN or an infinity. {hint}")
    if (plan[cost.isfinite()] <= 0).any():
        raise WrongAnswer("With the entropy term, every route of finite cost carries some mass. One of yours does not.")
    return plan
