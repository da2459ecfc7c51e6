"""Checks for the exercises of lesson 01. Each finds its answer the slow way, so none gives the solution away."""

from typing import Any

import torch
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode

from conesep_course.exercises.checking import Attempt, WrongAnswer, check, expect_close
from conesep_lib import gfq


@check
def check_best_purity(best_purity: Attempt) -> None:
    for sigma, omega in ((0.8, 0.5), (0.6, 0.25), (0.5, 0.5), (0.2, 0.5), (0.3, 0.0)):
        clean = torch.arange(100) >= round(100 * sigma)
        kept = gfq.partition(clean.float(), omega, "share")  # a perfect score ranks every clean triplet first
        hint = f"With σ = {sigma} and ω = {omega}, how many of 100 triplets are kept, and how many can be clean?"
        slips = {
            "A purity cannot be greater than 1.": (1 - sigma) / (1 - omega),
            "ω is the share called noisy, and not the share kept.": min(1, (1 - sigma) / max(omega, 1e-9)),
        }
        expect_close(best_purity(sigma, omega), clean[kept].double().mean(), hint, slips=slips)


class _LargestTensor(TorchFunctionMode):
    """Records the size of the largest tensor that is made inside its `with` block."""

    size = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@check
def check_exact_boundary(exact_boundary: Attempt) -> None:
    for count, width in ((7, 4), (2, 3), (20, 16)):
        queries = normalize(torch.randn(count, width) + 1, dim=1)
        targets = normalize(queries + 0.3 * torch.randn(count, width), dim=1)
        rows, columns = (~torch.eye(count, dtype=torch.bool)).nonzero().T
        expected = gfq.boundary(queries[rows], targets[columns])
        slips = {
            "The N matching pairs are still in your sum.": (queries @ targets.T).mean(),
            "You left out the matching pairs, so divide by N(N − 1).": expected * (count - 1) / count,
        }
        hint = "Compare yours with a double loop over i ≠ j."
        expect_close(exact_boundary(queries, targets), expected, hint, slips=slips)
    vectors = normalize(torch.randn(40, 3), dim=1)
    largest = _LargestTensor()
    with largest:
        exact_boundary(vectors, vectors)
    if largest.size >= len(vectors) ** 2:
        raise WrongAnswer("The value is right, but you built the N × N matrix. Try summing the vectors first.")


@check
def check_threshold_cut(threshold_cut: Attempt) -> None:
    every_cosine = torch.linspace(-1, 1, 20_001)
    for boundary, best, omega in ((0.1, 0.6, 0.5), (-0.2, 0.3, 0.8), (-0.3, 0.9, 0.3)):
        similarity = torch.linspace(-0.5, best, 30)
        needed = omega * gfq.fidelity(similarity, boundary).mean()
        cut = every_cosine[gfq.fidelity(every_cosine, boundary) >= needed].min()
        height = cut - boundary
        slips = {
            "Fidelity is a quadratic in x², and you took the root on its falling side.": boundary
            + (1 - height**2) ** 0.5,
            "The answer is a similarity, not a height above the boundary.": height,
        }
        hint = "The fidelity at your cut is not ω times the batch's mean. Remember that x is clamped at both ends."
        expect_close(threshold_cut(similarity, boundary, omega), cut, hint, 1e-3, slips)
