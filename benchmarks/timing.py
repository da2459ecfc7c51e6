"""Timing that the benchmarks share."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch


def side_by_side(
    jobs: Sequence[Callable[[], object]], rounds: int, repeats: int = 1, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Return the median seconds for each job. They take turns, so that a busy moment falls on all alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds):
        for job, taken in zip(jobs, times, strict=True):
            _wait_for_device()
            started = clock()
            for _ in range(repeats):
                job()
            _wait_for_device()
            taken.append((clock() - started) / repeats)
    return [median(taken) for taken in times]


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{named[1] if named else platform.processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
