"""Training and encoding, by default and on fixed numbers of threads, on an idle machine and on a busy one."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks.timing import duration, print_header, print_row, side_by_side
from conesep_lib import Config, prepare
from conesep_lib.backbones.base import encode_images
from conesep_lib.experiment import backbone_of

CORES = torch.get_num_threads()


def measure() -> None:
    """In a process of its own, since the number of threads is read at its start."""
    experiment = prepare(Config(warmup_epochs=0, device="cpu"))
    trainer, encoder = experiment.trainer(), backbone_of(experiment.config).load(torch.device("cpu"))
    jobs: list[Any] = [
        trainer.train_epoch,
        lambda: list(encode_images(encoder, experiment.dataset.images.open, range(256))),
    ]
    times = {"idle": side_by_side(jobs, 5)}
    if os.environ.get("OMP_NUM_THREADS", "1") == "1":  # with more, a busy epoch takes most of a minute
        with ExitStack() as others:
            for _ in range(int(sys.argv[1])):
                others.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            times["busy"] = side_by_side(jobs, 5)
    print(json.dumps(times))


def report() -> None:
    def times(**threads: str) -> dict[str, list[float]]:
        command = [sys.executable, "-m", "benchmarks.busy_machine", str(CORES)]
        return json.loads(subprocess.run(command, env=os.environ | threads, capture_output=True, check=True).stdout)

    ours, one, every = times(), times(OMP_NUM_THREADS="1"), times(OMP_NUM_THREADS=str(CORES))
    print_header("work", "the machine", "by default", "beside", "theirs", "ratio")
    for at, work in enumerate(("an epoch on wardrobe", "encoding 256 images")):
        for state, beside, other in (("busy", "one thread", one), ("idle", f"{CORES} threads", every)):
            first, second = ours[state][at], other[state][at]
            print_row(work, state, duration(first), beside, duration(second), f"{first / second:.2f} × the time")


if __name__ == "__main__":
    measure() if sys.argv[1:] else report()
