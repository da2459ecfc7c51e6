"""One run in memory, and what is measured of it. docs/results.md explains each column."""

import copy
import time
from typing import Any

import torch
from torch import Tensor

from conesep_lib._support.devices import explaining_memory
from conesep_lib._support.digests import digest
from conesep_lib.composers import composer_class
from conesep_lib.composers.inference import inferring
from conesep_lib.evaluation import detection
from conesep_lib.experiment import Experiment
from conesep_lib.methods import chosen_method
from conesep_lib.runs.identity import code_of
from conesep_lib.similarity import cosines, paired_cosines
from conesep_lib.studies.plans import Trial
from conesep_lib.training import Trainer

DECIDES_NOISE = ("sigma", "noise", "seed", "holdout")


class Bench:
    """Measures trials that share one dataset and backbone."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.inputs = digest(experiment.source.dataset.fingerprint, experiment.source.cache.fingerprint)

    def identify(self, trial: Trial) -> str:
        """Equal for two trials if settings, data, backbone and the code that trains them all are."""
        settings = sorted((trial.config.identity | {"data_root": ""}).items())
        composer = composer_class(self.experiment.composer_spec | trial.composer)
        code = code_of(
            trial.config, composer, trial.variant or chosen_method(trial.config, self.experiment.dataset.task)
        )
        return digest(repr(settings), trial.variant_name, self.inputs, code)[:16]

    def measure(self, trial: Trial) -> dict[str, Any]:
        experiment = self._experiment_for(trial)
        with explaining_memory(trial.config.batch_size):
            trainer = experiment.trainer(variant=trial.variant)
            untrained = experiment.evaluate(trainer.composer).score
            started = time.perf_counter()
            trainer.fit()
            seconds = time.perf_counter() - started
            scores, verdict = experiment.evaluate(trainer.composer), trainer.judge()
            first, cosine = _in_training_batches(trainer)
            boundary = float(trainer.method.steady_boundary(trainer.composer))
        wrong = ~experiment.record.is_clean
        measured = {
            "score": scores.score,
            **scores.recall,
            **({"rsum": sum(scores.recall.values())} if experiment.dataset.of_pairs else {}),
            **detection(verdict, experiment.record),
            "wrong_share": _mean(wrong),
            "called_noisy": None if verdict.clean is None else _mean(~verdict.clean),
            "memorised": _mean(first[wrong]) if wrong.any() else None,
            "anchor_cosine": _mean(cosine.abs()),
            "untrained": untrained,
            "boundary": boundary,
            "clean_similarity": _mean(verdict.similarity[~wrong]) if not wrong.all() else None,
            "wrong_similarity": _mean(verdict.similarity[wrong]) if wrong.any() else None,
            "below_boundary": _mean(verdict.fidelity == 0),
            "epochs_trained": trainer.epoch,
            "seconds": seconds,
        }
        return {name: None if value is None else round(value, 4) for name, value in measured.items()}

    def _experiment_for(self, trial: Trial) -> Experiment:
        """Keeps the last one's noise if it can, since realistic noise searches all the images."""
        if any(getattr(trial.config, name) != getattr(self.experiment.config, name) for name in DECIDES_NOISE):
            self.experiment = Experiment(trial.config, self.experiment.source)
        experiment = copy.copy(self.experiment)
        experiment.config, experiment.composer_spec = trial.config, experiment.composer_spec | trial.composer
        experiment.composer_class = composer_class(experiment.composer_spec)
        return experiment


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _in_training_batches(trainer: Trainer) -> tuple[Tensor, Tensor]:
    """For each triplet, whether its given target comes first in a random batch, and s(Fc, Fneg): [N] each."""
    composer, data = trainer.composer, trainer.data
    first, cosine = torch.empty(len(data), dtype=torch.bool), torch.empty(len(data))
    with inferring(composer):
        for ids in (ids.cpu() for ids in trainer.method.random_batches()):
            batch = data.batch(ids)
            query, negative = composer.query_and_negative(batch.reference, batch.text)
            first[ids] = cosines(query, composer.target(batch.target)).argmax(1).cpu() == torch.arange(len(ids))
            cosine[ids] = paired_cosines(query, negative).cpu()
    return first, cosine
