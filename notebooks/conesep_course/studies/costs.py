"""What a method costs in parameters, arithmetic and time. The frozen backbone, the same for all, is left out."""

import time
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from conesep_lib.composers.inference import inferring
from conesep_lib.experiment import Experiment

REPEATS = 9


def costs(experiment: Experiment) -> dict[str, float]:
    """FLOPs count matrix products. A query is timed in a batch, from cached features to Fc."""
    trainer = experiment.trainer()
    trainer.method.epoch = experiment.config.warmup_epochs
    composer, batch = trainer.composer, experiment.data.batch(torch.arange(experiment.config.batch_size))
    with FlopCounterMode(display=False) as step:
        trainer.step(batch)
    seconds = []
    with inferring(composer):
        with FlopCounterMode(display=False) as query:
            composer.query(batch.reference, batch.text)
        for _ in range(REPEATS):
            started = time.perf_counter()
            composer.query(batch.reference, batch.text).cpu()
            seconds.append(time.perf_counter() - started)
    return {
        "parameters trained": sum(weights.numel() for weights in trainer.model.parameters()),
        "MFLOPs a triplet trained": step.get_total_flops() / len(batch) / 1e6,
        "MFLOPs a query": query.get_total_flops() / len(batch) / 1e6,
        "µs a query": 1e6 * median(seconds) / len(batch),
    }
