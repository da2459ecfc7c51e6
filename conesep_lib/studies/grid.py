"""Run studies in parallel. A row is written as each run ends, so a stopped grid goes on where it was."""

import copy
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import cached_property
from multiprocessing import get_context, parent_process
from pathlib import Path
from threading import Thread
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.devices import explaining_memory
from conesep_lib._support.digests import digest
from conesep_lib._support.progress import progress_bar
from conesep_lib.composers import composer_class
from conesep_lib.composers.inference import inferring
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import detection
from conesep_lib.experiment import Experiment, prepare
from conesep_lib.methods import chosen_method
from conesep_lib.runs.identity import code_of
from conesep_lib.similarity import cosines, paired_cosines
from conesep_lib.studies.plans import Selection, Trial, all_studies, tuning_for, with_rate
from conesep_lib.studies.tables import FORMAT, add_rows, read_table
from conesep_lib.training import Trainer

Row = dict[str, Any]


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


class Grid:
    """The studies of one dataset and backbone, kept in `folder`."""

    def __init__(self, base: Config, folder: Path, workers: int = 1) -> None:
        if type(workers) is not int or workers < 1:
            raise ConeSepError(f"workers: {workers!r} is not valid; give a whole number of 1 or more.")
        self.base, self.folder, self.workers = base, folder, workers
        # In a label, these keep the runs of several networks apart in one table.
        changed = base.model_dump(include={"composer", "dropout", "weight_decay"}, exclude_defaults=True)
        self._suffix = "".join(f", {name} {value}" for name, value in changed.items())
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConeSepError(f"Could not make the folder {folder}: {error}. Choose another.") from None
        self._stored()  # a damaged table stops us before any work

    @cached_property
    def bench(self) -> Bench:
        """Making it fills the feature cache, before the workers need it."""
        return Bench(prepare(self.base))

    def run(self, selection: Selection) -> dict[str, pd.DataFrame]:
        """The selected rows of each study. Whatever is not stored yet is trained, tuning included."""
        experiment = self.bench.experiment
        chosen = selection.trials(self.base, experiment.composer_class.knows_alignment, experiment.dataset.task)
        with self._pool() as self._workers:
            return {study: self._complete(study, self._tuned(trials)) for study, trials in chosen.items()}

    def _tuned(self, trials: list[Trial]) -> list[Trial]:
        options = [tuning_for(trial, self.base) for trial in trials]
        needed = list(dict.fromkeys(option for some in options for option in some))
        scores = dict(zip(needed, self._complete("tuning", needed)["score"], strict=True))
        best = [max(some, key=scores.__getitem__) for some in options]
        return [with_rate(trial, choice.config.learning_rate) for trial, choice in zip(trials, best, strict=True)]

    def _complete(self, study: str, trials: list[Trial]) -> pd.DataFrame:
        runs = {trial: self.bench.identify(trial) for trial in trials}
        rows = self._stored()  # studies share runs, such as ConeSep at its defaults

        def labelled(some: set[str]) -> list[Row]:
            return [rows[run] | {"label": trial.label + self._suffix} for trial, run in runs.items() if run in some]

        if found := labelled(set(rows)):
            add_rows(self.folder, study, found)
        missing = {run: trial for trial, run in runs.items() if run not in rows}
        with progress_bar(len(missing), study, unit="run", show=bool(missing)) as bar:
            for trial, measured in self._measure(list(missing.values())):
                settings = {name: value for name, value in trial.config.identity.items() if name != "data_root"}
                row = {"format": FORMAT, "label": trial.label, "variant": trial.variant_name, **settings}
                rows[runs[trial]] = row | {"run": runs[trial]} | measured
                add_rows(self.folder, study, labelled({runs[trial]}))
                bar.update()
        return pd.DataFrame(labelled(set(rows)))

    def _stored(self) -> dict[str, Row]:
        tables = [read_table(self.folder, study) for study in ("tuning", *all_studies())]
        return {row["run"]: row for table in tables for row in table.to_dict("records")}

    def _measure(self, trials: list[Trial]) -> Iterator[tuple[Trial, Row]]:
        if self.workers == 1:
            yield from ((trial, self.bench.measure(trial)) for trial in trials)
            return
        started = {self._workers.submit(_measure_in_worker, trial): trial for trial in trials}
        yield from ((started[future], future.result()) for future in as_completed(started))

    @contextmanager
    def _pool(self) -> Iterator[ProcessPoolExecutor]:
        """No process starts until there is a run for it."""
        pool = ProcessPoolExecutor(self.workers, get_context("spawn"), _start_worker, (self.base,))
        try:
            yield pool
        except BrokenProcessPool:
            raise ConeSepError("A worker died, perhaps out of memory. Run again with fewer workers.") from None
        finally:
            pool.shutdown(cancel_futures=True)


_bench: Bench


def _start_worker(base: Config) -> None:
    global _bench
    Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    _bench = Bench(prepare(base))


def _end_with_parent() -> None:
    """A parent that is killed cannot tell its workers to stop."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _measure_in_worker(trial: Trial) -> Row:
    return _bench.measure(trial)
