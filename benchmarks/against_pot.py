"""Our masked Sinkhorn beside the fastest of POT's solvers that reaches the same plan."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import ot
import torch
from torch import Tensor

from benchmarks.timing import side_by_side
from conesep_lib import btu
from conesep_lib.composers import inferring
from conesep_lib.similarity import cosines
from conesep_lib.sinkhorn import sinkhorn
from conesep_lib.training import Trainer

EPSILON, TOLERANCE, MOST_ITERATIONS = 0.05, 1e-4, 256
Solver = Callable[[int], Any]  # iterations -> plan


class Race(NamedTuple):
    ours: float  # seconds
    theirs: float
    solver: str
    iterations: int  # ours
    floor: float  # the seconds of their matrix-vector products alone


def compare(trainer: Trainer, rows: int) -> Race:
    """On a real batch of a trained model."""
    batch = trainer.data.batch(torch.randperm(len(trainer.data), generator=torch.Generator().manual_seed(0))[:rows])
    with inferring(trainer.composer):
        query, negative = trainer.composer.query_and_negative(batch.reference, batch.text)
        joint = btu.joint_similarity(cosines(query, trainer.composer.target(batch.target)), cosines(query, negative))
    cost, forbidden = 1 - joint, btu.forbidden_routes(joint.diagonal() > joint.diagonal().median())
    exact = sinkhorn(cost.double(), EPSILON, forbidden, tolerance=1e-9).plan

    def ours(iterations: int) -> Tensor:
        return sinkhorn(cost, EPSILON, forbidden, iterations=iterations, stop_early=False, cost_range=2).plan

    def products(iterations: int) -> None:
        a, b, transposed = torch.ones(rows), torch.ones(2 * rows), cost.T
        for _ in range(iterations):
            cost.mv(b), transposed.mv(a)

    needed = _fewest_iterations(ours, exact)
    assert needed, "our solver did not reach the tolerance"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        solvers = _pot_solvers(cost, forbidden)
        # Searching for each one's iteration count is slow, so first set aside those that are far behind.
        rough = dict(zip(solvers, side_by_side([partial(s, 20) for s in solvers.values()], 3), strict=True))
        jobs = {
            name: partial(solvers[name], iterations)
            for name, seconds in rough.items()
            if seconds < 4 * min(rough.values()) and (iterations := _fewest_iterations(solvers[name], exact))
        }
        own_jobs: list[Callable[[], object]] = [partial(ours, needed), partial(products, needed)]
        own, floor, *theirs = side_by_side([*own_jobs, *jobs.values()], 11, repeats=max(1, 2560 // rows))
    fastest, name = min(zip(theirs, jobs, strict=True))
    return Race(own, fastest, name, needed, floor)


def _pot_solvers(cost: Tensor, forbidden: Tensor) -> dict[str, Solver]:
    """POT has no mask, so it is handed a prohibitive cost, built outside the timing."""
    solvers: dict[str, Solver] = {}
    methods = ("sinkhorn", "sinkhorn_stabilized", "sinkhorn_log")
    for method, backend, dtype in product(methods, ("numpy", "torch"), (torch.float32, torch.float64)):
        tensors = [torch.full((n,), 1 / n, dtype=dtype) for n in cost.shape] + [
            cost.to(dtype).masked_fill(forbidden, 1e3)
        ]
        inputs = [tensor.numpy() for tensor in tensors] if backend == "numpy" else tensors
        solve = partial(ot.sinkhorn, *inputs, EPSILON, method, stopThr=0, warn=False)
        solvers[f"`{method}`, {backend}, {str(dtype).removeprefix('torch.')}"] = solve
    return solvers


def _fewest_iterations(solve: Solver, exact: Tensor) -> int | None:
    def reaches(iterations: int) -> bool:
        plan = torch.as_tensor(solve(iterations)).double()
        error = sum((plan.sum(axis) - exact.sum(axis)).abs().sum() for axis in (0, 1))
        return bool(error <= TOLERANCE and (plan - exact).abs().sum() < 10 * TOLERANCE)

    if not reaches(MOST_ITERATIONS):
        return None
    too_few, enough = 0, MOST_ITERATIONS
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if reaches(middle) else (middle, enough)
    return enough
