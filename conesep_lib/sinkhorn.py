"""Entropic optimal transport with forbidden routes, by the Sinkhorn-Knopp algorithm.

    P = argmin ⟨P, C⟩ − ε H(P),  each of N rows summing to 1/N and each of M columns to 1/M.

The answer is diag(a) G diag(b) with G = exp(−C/ε), zero where forbidden. From b = 1, one
iteration sets a ← u ⊘ Gb and then b ← v ⊘ Gᵀa.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conesep_lib.similarity import widened

SAFE_EXPONENT = 50  # while costs span at most this many ε, G, a and b all fit in float32
CHECK_EVERY = 5  # iterations between looks at the error, each of which waits for the device
NO_ERRORS = torch.empty(0)


@dataclass(frozen=True)
class Transport:
    """A plan and the record of how it was reached."""

    plan: Tensor  # [N, M]
    errors: Tensor  # [iterations] Σ_i |row sum − 1/N| after each; the columns are then exact
    tolerance: float

    @property
    def converged(self) -> bool:
        return bool(self.errors[-1] <= self.tolerance)


@torch.no_grad()
def sinkhorn(
    cost: Tensor,
    epsilon: float,
    forbidden: Tensor | None = None,
    *,
    iterations: int = 1000,
    tolerance: float = 1e-5,
    stop_early: bool = True,
    cost_range: float | None = None,
    with_errors: bool = True,
) -> Transport:
    """Solve for `cost` [N, M], sending nothing where `forbidden` [N, M] is true.

    With `stop_early=False` and a `cost_range` (a bound on the largest cost less the least), it runs
    exactly `iterations` times and never reads a value back from the device. It can then also leave
    `errors` empty, with `with_errors=False`.
    """
    if not (epsilon > 0 and iterations > 0):
        raise ValueError(f"epsilon and iterations must be positive, not {epsilon} and {iterations}")
    if cost_range is None:
        least, largest = cost.aminmax()
        cost_range = float(largest - least)
    log_kernel = widened(cost) * (-1 / epsilon)
    if forbidden is not None:
        log_kernel.masked_fill_(forbidden, -math.inf)

    # A CPU's time goes on arithmetic, and a GPU's on launching operations. The log domain needs half as many.
    on_kernel = cost.is_cpu and cost_range / epsilon <= SAFE_EXPONENT
    solver = _OnKernel(log_kernel) if on_kernel else _InLogDomain(log_kernel)
    if not (with_errors or stop_early):
        solver.iterate(iterations)
        return Transport(solver.plan(), NO_ERRORS, tolerance)

    stride = CHECK_EVERY if stop_early else iterations
    errors = []
    for done in range(0, iterations, stride):
        errors.append(solver.iterate_and_measure(min(stride, iterations - done)))
        if stop_early:
            error = float(errors[-1][-1])
            if not math.isfinite(error):
                raise ValueError("no plan exists: a cost is not finite, or too many routes are forbidden")
            if error <= tolerance:
                break
    return Transport(solver.plan(), torch.cat(errors), tolerance)


class _OnKernel:
    """Two matrix-vector products an iteration."""

    def __init__(self, log_kernel: Tensor) -> None:
        rows, columns = log_kernel.shape
        self.kernel = torch.softmax(log_kernel, 1, out=log_kernel)  # G with its rows scaled: the first a is u
        self.u = log_kernel.new_full((rows,), 1 / rows)
        self.v = log_kernel.new_full((columns,), 1 / columns)
        self.a = self.next_a = self.u
        self.b = self.v

    def iterate(self, count: int) -> list[Tensor]:
        transposed = self.kernel.T
        scalings = [self.next_a]
        for _ in range(count):
            self.b = self.v.div(transposed.mv(scalings[-1]))
            scalings.append(self.u.div(self.kernel.mv(self.b)))
        self.a, self.next_a = scalings[-2:]
        return scalings

    def iterate_and_measure(self, count: int) -> Tensor:
        a = torch.stack(self.iterate(count))  # [count + 1, N]
        return (a[:-1] / a[1:]).sub_(1).abs_().mean(1)  # a row sums to u · a / next a

    def plan(self) -> Tensor:
        return self.kernel.mul_(self.a[:, None]).mul_(self.b)


class _InLogDomain:
    """The same iterations on log P, where nothing underflows. Scaling a line to sum to 1 is a log-softmax."""

    def __init__(self, log_kernel: Tensor) -> None:
        self.log_plan = log_kernel  # log(M · P) after each iteration

    def iterate(self, count: int) -> None:
        for _ in range(count):
            self.log_plan = self.log_plan.log_softmax(1).log_softmax(0)

    def iterate_and_measure(self, count: int) -> Tensor:
        errors = []
        for _ in range(count):
            self.iterate(1)
            errors.append((self.plan().sum(1) - 1 / len(self.log_plan)).abs().sum())
        return torch.stack(errors)

    def plan(self) -> Tensor:
        return self.log_plan.exp() / self.log_plan.shape[1]
