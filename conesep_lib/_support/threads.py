"""How many of torch's threads to use on a CPU.

They spin while they wait for each other, so when another program holds a core, a step of many small operations takes
tens of times as long. A small model gains little from them anyway, and separate batches can run on plain threads.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

AT_IMPORT = torch.get_num_threads()
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Both of torch's pools start with a thread for each core, but on a Mac one leaves out the slow cores.
LOWERED_BEFORE = sys.platform != "darwin" and min(torch.get_num_interop_threads(), _CORES) > AT_IMPORT


def _set_by_user() -> bool:
    named = any(name in os.environ for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    return named or LOWERED_BEFORE or torch.get_num_threads() != AT_IMPORT


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[int]:
    """Run torch on one thread, unless the user has chosen a number. Yield how many such threads there is room for."""
    if not wanted or _set_by_user():
        yield 1
        return
    torch.set_num_threads(1)
    try:
        yield AT_IMPORT
    finally:
        torch.set_num_threads(AT_IMPORT)


def side_by_side(work: Callable[[Any], Result], items: Iterable[Any], workers: int) -> Iterator[Result]:
    """Do what `map` does, but on plain threads, and only a little ahead of the reader."""
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
