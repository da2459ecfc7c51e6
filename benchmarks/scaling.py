"""Time and memory at one size and at a larger one, each measured in a process of its own.

python -m benchmarks.scaling
"""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.random_models import combiner_trainer
from benchmarks.timing import duration, print_header, print_row, side_by_side
from conesep_lib import Config, prepare, train
from conesep_lib.datasets.base import Queries
from conesep_lib.evaluation import pair_scores, target_ranks

QUERIES, SCORED_PAIRS, CAPTIONS, WIDTH = 4000, 1000, 5, 512


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _vectors(count: int) -> tuple[Tensor, Tensor]:
    """Images and texts, [N, WIDTH] each, that have something in common."""
    images = torch.randn(count, WIDTH)
    return images, torch.randn(count, WIDTH).add_(images)


def _epoch(triplets: int) -> float:
    return side_by_side([combiner_trainer(torch.device("cpu"), triplets).train_epoch], 3)[0]


def _ranking(images: int) -> float:
    queries, gallery = normalize(torch.randn(QUERIES, 128)), normalize(torch.randn(images, 128))
    return side_by_side([lambda: target_ranks(queries, gallery, torch.arange(QUERIES))], 3)[0]


def _run_on_pairs(pairs: int) -> float:
    """From the file to the finished folder: noise, the linear judge, one epoch, scores and the verdict."""
    images, texts = _vectors(pairs + SCORED_PAIRS)
    trained, scored = torch.arange(len(images))[:, None].repeat(1, 2).split([pairs, SCORED_PAIRS])
    with TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "pairs.npz"), images=images, texts=texts, train=trained, evaluation=scored)
        del images, texts
        settings = {"method": "conesep_plus", "sigma": 0.5, "epochs": 1, "device": "cpu"}
        config = Config(dataset="embeddings", data_root=file, run_dir=Path(folder, "run"), **settings)
        return side_by_side([lambda: train(prepare(config))], 1)[0]


def _scoring_pairs(images: int) -> float:
    """Five captions for each image, as in COCO."""
    trainer = combiner_trainer(torch.device("cpu"), CAPTIONS * images, of_pairs=True)
    image_of = torch.arange(CAPTIONS * images) // CAPTIONS
    pairs = Queries(torch.stack([image_of, torch.arange(len(image_of)), image_of], dim=1), torch.arange(images))
    return side_by_side([lambda: pair_scores(trainer.composer, trainer.data.features, pairs)], 1)[0]


def _measured(job: Callable[[int], float], size: int) -> tuple[float, float]:
    torch.set_num_threads(1)
    job(QUERIES if job is _ranking else 256)  # so that imports are not counted
    before = _peak_megabytes()
    return job(size), _peak_megabytes() - before


def report() -> None:
    print_header("work", "size", "time", "added memory", "larger size", "time", "added memory")
    for work, job, sizes, unit in (
        ("a ConeSep epoch", _epoch, (6000, 60_000), "triplets"),
        ("ranking 4,000 queries", _ranking, (20_000, 200_000), "images"),
        ("a run of one epoch on pairs", _run_on_pairs, (10_000, 100_000), "pairs"),
        ("scoring pairs, with five captions an image", _scoring_pairs, (1000, 5000), "images"),
    ):
        with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool:
            (small, small_memory), (large, large_memory) = pool.map(_measured, [job, job], sizes)
        print_row(
            *(work, f"{sizes[0]:,} {unit}", duration(small), f"{small_memory:.0f} MB"),
            *(f"{sizes[1]:,}", f"{duration(large)} ({large / small:.1f} ×)", f"{large_memory:.0f} MB"),
        )


if __name__ == "__main__":
    report()
