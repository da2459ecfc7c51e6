"""Checks for lesson 07. Each works its answer out with plain loops."""

import math
from statistics import fmean

import torch

from conesep_course.exercises.checking import Attempt, check, expect_close


@check
def check_keep_rate(attempt: Attempt) -> None:
    for epoch, sigma, ramp, expected in ((2, 0.5, 10, 0.9), (0, 0.4, 5, 1), (5, 0.4, 5, 0.6), (30, 0.2, 10, 0.8)):
        slips = {"Return the share kept, and not the share dropped.": 1 - expected}
        slips |= {"The share must stop falling once the ramp is over.": 1 - sigma * epoch / ramp}
        expect_close(attempt(epoch, sigma, ramp), expected, "Draw a line from (0, 1) to (ramp, 1 − σ).", slips=slips)


@check
def check_crossing(attempt: Attempt) -> None:
    for low, high, deviation, share in ((1.0, 4.0, 0.8, 0.7), (0.2, 0.7, 0.1, 0.2)):
        losses = torch.linspace(low, high, 20_001, dtype=torch.float64)
        odds = math.log(share / (1 - share)) + ((losses - high).square() - (losses - low).square()) / (2 * deviation**2)
        found = float(losses[odds.abs().argmin()])
        slips = {
            "That ignores the shares.": (low + high) / 2,
            "The larger share should get more room.": low + high - found,
        }
        hint = "At your loss, the two weighted densities differ. Equate their logarithms."
        expect_close(attempt(low, high, deviation, share), found, hint, 1e-3, slips)


@check
def check_hardest_negative_loss(attempt: Attempt) -> None:
    similarity, margins = torch.rand(6, 6), 0.3 * torch.rand(6)

    def worst(matrix: torch.Tensor, others_only: bool = True) -> float:
        rivals = [[float(matrix[i, j]) for j in range(6) if j != i or not others_only] for i in range(6)]
        return fmean(max(0, float(margins[i] - matrix[i, i]) + max(rivals[i])) for i in range(6))

    expected = worst(similarity) + worst(similarity.T)
    slips = {"That is one direction only.": worst(similarity), "Add the two directions, without halving.": expected / 2}
    slips |= {"A pair must not be its own hardest negative.": worst(similarity, False) + worst(similarity.T, False)}
    slips |= {"Return the mean over the pairs, and not their sum.": 6 * expected}
    expect_close(
        attempt(similarity, margins),
        expected,
        "Pair i has one hinge in row i and one in column i, both with margin i.",
        slips=slips,
    )
