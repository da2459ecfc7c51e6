"""Kill real training processes at random moments, and check that each run ends as an unbroken one does.

python -m benchmarks.kills [KILLS]
"""

import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from safetensors.torch import load_file

from conesep_lib import Config, prepare, train

SHORT_RUN = {"sigma": 0.5, "epochs": 3, "warmup_epochs": 1, "holdout": 0.5, "device": "cpu"}
METHODS = ("conesep", "small_loss")  # one draws random numbers in a step, the other keeps state between epochs

torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports much of torch, which each child then inherits


def start(job: Callable[..., object], *arguments: Any) -> BaseProcess:
    """Start a real process, forked from a server that has done the slow imports."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.kills", "sklearn.metrics", "sklearn.mixture"])
    process = context.Process(target=_in_child, args=(dict(os.environ), job, arguments))
    process.start()
    return process


def _in_child(environment: dict[str, str], job: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit "ignore"
    torch.set_num_threads(1)
    job(*arguments)


def train_short(folder: Path, method: str = "conesep") -> None:
    train(prepare(Config(**SHORT_RUN, method=method, run_dir=folder)))


def wait_until(condition: Callable[[], bool], process: BaseProcess) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.001)


def same_results(first: Path, second: Path) -> bool:
    weights, other = (load_file(folder / "weights.safetensors") for folder in (first, second))
    tables = ("history.json", "noise.csv", "fidelity.csv")
    return all(weights[name].equal(other[name]) for name in weights) and all(
        (first / name).read_bytes() == (second / name).read_bytes() for name in tables
    )


def survived_kills(wanted: int, root: Path, method: str) -> tuple[int, int]:
    """Return how many kills were survived, of how many dealt. Every other one is aimed at a file being written."""
    random = Random(0)
    unbroken = root / f"{method}-unbroken"
    process = start(train_short, unbroken, method)
    wait_until((unbroken / "run.json").exists, process)
    started = time.perf_counter()
    process.join()
    length = time.perf_counter() - started

    survived = dealt = 0
    while dealt < wanted:
        folder = Path(mkdtemp(dir=root))
        kills = 0
        while True:
            launched = time.time_ns()
            process = start(train_short, folder, method)
            if dealt + kills < wanted:
                wait_until(partial(_touched, folder / "noise.csv", launched), process)
                process.join(random.uniform(0, length / 2))
                if (dealt + kills) % 2:
                    wait_until(partial(_is_writing, folder), process)
                process.kill()
            process.join()
            if process.exitcode is None or process.exitcode >= 0:
                break
            kills += 1
        if process.exitcode:
            return survived, dealt + kills
        dealt += kills
        survived += kills * same_results(unbroken, folder)
    return survived, dealt


def _is_writing(folder: Path) -> bool:
    return any(folder.glob(".*.part")) or any(folder.glob(".tmp*"))


def _touched(path: Path, since: int) -> bool:
    return path.exists() and path.stat().st_mtime_ns >= since


if __name__ == "__main__":
    prepare(Config(**SHORT_RUN))  # fills the cache
    with TemporaryDirectory() as scratch:
        for name in METHODS:
            count = int(sys.argv[1]) // len(METHODS) if len(sys.argv) > 1 else 20
            print("{}: {} of {} kills survived".format(name, *survived_kills(count, Path(scratch), name)))
