"""`make bench`: each job beside the thing that it should beat, on the CPU. Prints the tables of docs/speed.md."""

import os
import time
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize

from benchmarks import against_pot, busy_machine, counts, scaling
from benchmarks.timing import duration, print_header, print_row, processor, side_by_side
from conesep_lib import Config, prepare, train
from conesep_lib.backbones.base import IMAGE_BATCH, Backbone
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.datasets.files import inspect_files
from conesep_lib.evaluation import target_ranks
from conesep_lib.experiment import Experiment, backbone_of
from conesep_lib.training import Trainer

CPU = torch.device("cpu")


def faster(work: str, ours: float, beside: str, theirs: float) -> None:
    print_row(work, duration(ours), beside, duration(theirs), f"{theirs / ours:.3g} × as fast")


def no_slower(work: str, ours: float, beside: str, theirs: float) -> None:
    print_row(work, duration(ours), beside, duration(theirs), f"{ours / theirs:.2f} × the time")


def training_runs(experiment: Experiment) -> Trainer:
    """Time a whole run of each method, taking turns by the epoch, and return the trained ConeSep.

    Both train on one thread, so CPU time is a fair clock, and other programs disturb it little.
    """
    trainers = [experiment.replace(method=method).trainer() for method in ("conesep", "infonce")]
    jobs = [trainer.train_epoch for trainer in trainers]
    epochs = [side_by_side(jobs, 1, clock=time.process_time) for _ in range(experiment.config.epochs)]
    conesep, infonce = np.sum(epochs, axis=0)
    no_slower("a ConeSep run on wardrobe", conesep, "an InfoNCE run", infonce)
    return trainers[0]


def epoch_beside_release(experiment: Experiment) -> None:
    """The release's way is timed over a few steps and scaled to an epoch, with its pixels already in memory."""
    ours, theirs = (experiment.replace(warmup_epochs=0).trainer() for _ in range(2))
    encoder, size = backbone_of(experiment.config).load(CPU), experiment.config.batch_size
    pixels = torch.randn(2 * size, 64, 64, 3).permute(0, 3, 1, 2)
    theirs.model.train()

    def encoding_step() -> None:
        with torch.no_grad():
            for images in (*pixels.split(size), *torch.randn_like(pixels).split(size)):
                encoder.encode_pixels(images)
        theirs.step(theirs.data.batch(torch.arange(size)))

    epoch, step = side_by_side([ours.train_epoch, encoding_step], 7)
    faster("an epoch", epoch, "encoding four images a triplet at each step", step * ours.steps_per_epoch)


def ranking() -> None:
    torch.manual_seed(0)
    gallery, targets = normalize(torch.randn(20_000, 128)), torch.randint(20_000, (4000,))
    queries = normalize(gallery[targets] + 0.3 * torch.randn(4000, 128))

    def recalls_by_counting() -> list[int]:
        ranks = target_ranks(queries, gallery, targets)
        return [int((ranks < k).sum()) for k in (1, 10, 50)]

    def recalls_by_sorting() -> list[int]:
        hits = (queries @ gallery.T).argsort(1, descending=True)[:, :50] == targets[:, None]
        return [int(hits[:, :k].sum()) for k in (1, 10, 50)]

    assert recalls_by_counting() == recalls_by_sorting()
    ours, theirs = side_by_side([recalls_by_counting, recalls_by_sorting], 3)
    faster("ranking 4,000 queries over 20,000 images", ours, "the full matrix and argsort", theirs)


def first_encoding(folder: Path, name: str, photographs: int) -> None:
    """Hashing, checking, decoding, resizing, encoding and storing, with the backbone already loaded."""
    random, paths = np.random.default_rng(0), {}
    for index in range(photographs):  # texture at a photograph's scale, and so a photograph's file size
        texture = Image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8))
        paths[str(index)] = folder / f"{index}.jpg"
        texture.resize((640, 480), Image.Resampling.BICUBIC).save(paths[str(index)])
    backbone, attempts = Backbone(name, 128), count()
    encoder = backbone.load(CPU)
    pixels = torch.randn(IMAGE_BATCH, encoder.size, encoder.size, 3).permute(0, 3, 1, 2)

    caches = []
    for attempt in range(3):  # empty, but with the backbone loaded and its weights checked
        with (
            patch.dict(os.environ, {"CONESEP_CACHE": str(folder / f"{name}{attempt}")}),
            patch.object(Backbone, "load", return_value=encoder),
        ):
            caches.append(FeatureCache(backbone, CPU))

    def ours() -> None:
        with patch.dict(os.environ, {"CONESEP_CACHE": str(folder / f"{name}{next(attempts)}")}):
            caches.pop(0).images(inspect_files(paths, "error")[0])

    @torch.no_grad()
    def bare() -> None:
        for _ in range(photographs // IMAGE_BATCH):
            encoder.encode_pixels(pixels)

    whole, forward = side_by_side([ours, bare], 3)
    kilobytes = median(path.stat().st_size for path in paths.values()) / 1000
    work = f"`{name}`'s first encoding of {photographs:,} JPEGs (640 × 480, {kilobytes:.0f} kB)"
    no_slower(work, whole, "the bare forward pass", forward)


def searching(experiment: Experiment, folder: Path) -> str:
    """A thousand different texts over 100,000 vectors, each timed beside its own encoding."""
    run = train(experiment.replace(epochs=1, run_dir=folder / "run"))
    picture = experiment.dataset.images.open(0)
    index = run.index([picture])
    index.vectors = normalize(torch.randn(100_000, index.vectors.shape[1])).numpy()
    index.paths = [folder / f"{number}.jpg" for number in range(100_000)]
    texts = [f"is red, size {number}" for number in range(1000)]
    jobs: Any = ([partial(index.search, picture, text), partial(run.embed_queries, picture, text)] for text in texts)
    whole, encoding = np.array([side_by_side(pair, 1) for pair in jobs]).T
    no_slower("a search over 100,000 images", np.median(whole), "encoding its query", np.median(encoding))
    first, last = (duration(np.median(some)) for some in (whole[:100], whole[-100:]))
    added = duration(np.median(whole - encoding))
    return f"A search adds {added} to its encoding. The first hundred of 1,000 take {first} each, and the last {last}."


def matrix_product_share(trainer: Trainer) -> float:
    (seconds,) = side_by_side([trainer.train_epoch], 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.train_epoch()
    products = {"aten::mm", "aten::addmm", "aten::bmm", "aten::addmv_"}
    return sum(event.self_cpu_time_total for event in profile.key_averages() if event.key in products) / 1e6 / seconds


def main() -> None:
    experiment = prepare(Config(sigma=0.5, device="cpu"))
    print(processor())
    print_header("work", "ours", "beside", "theirs", "ratio")
    trained = training_runs(experiment)
    notes = []
    for rows in (128, 1024):
        race, size = against_pot.compare(trained, rows), f"{rows:,} × {2 * rows:,}"
        faster(f"masked Sinkhorn, {size}", race.ours, f"POT's {race.solver}", race.theirs)
        notes.append(f"At {size}, Sinkhorn's {race.iterations} iterations spend {duration(race.floor)} in products.")
    epoch_beside_release(experiment)
    ranking()
    with TemporaryDirectory() as folder:
        first_encoding(Path(folder), "small", 1024)
        first_encoding(Path(folder), "siglip", 64)
        notes.append(searching(experiment, Path(folder)))
    busy_machine.report()
    scaling.report()
    counts.report()
    for method in ("conesep", "infonce"):
        share = matrix_product_share(experiment.replace(method=method, warmup_epochs=0).trainer())
        notes.append(f"Matrix products are {share:.0%} of a step of `{method}`.")
    print("", *notes, sep="\n- ")


if __name__ == "__main__":
    main()
