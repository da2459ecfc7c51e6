"""Train and measure the runs of a study, in parallel. A row is written as each ends, so a stopped grid can go on."""

import copy
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import cache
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
from conesep_lib._support.storage import shipped
from conesep_lib.composers import composer_class, inferring
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import FOLDS, detection
from conesep_lib.experiment import Experiment, prepare
from conesep_lib.runs.identity import code_of
from conesep_lib.similarity import cosines, paired_cosines
from conesep_lib.studies.plans import Selection, Trial, all_studies, tuning_for
from conesep_lib.studies.tables import FORMAT, add_rows, read_table
from conesep_lib.training import Trainer

Row = dict[str, Any]

DECIDES_NOISE = ("sigma", "noise", "seed", "holdout")
IN_LABEL = ("composer", "dropout", "weight_decay")  # a row's label names these, so rows may differ in them and compare


class Bench:
    """Identifies and measures runs that share one dataset and backbone. docs/results.md explains each column."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.data = digest(experiment.source.dataset.fingerprint, experiment.source.cache.fingerprint)[:16]

    def identify(self, trial: Trial) -> str:
        """Return a digest of the run's settings, data, backbone and code."""
        code = code_of(trial.config, trial.variant)
        return digest(repr(sorted(_settings(trial).items())), trial.variant_name, self.data, code)[:16]

    def measure(self, trial: Trial) -> Row:
        """Train one run in memory, and return what is measured of it."""
        experiment = self._experiment_for(trial)
        with explaining_memory(trial.config.batch_size):
            trainer = experiment.trainer(variant=trial.variant)
            untrained = experiment.evaluate(trainer.composer).score
            started = time.perf_counter()
            trainer.fit()
            seconds = time.perf_counter() - started
            scores = experiment.evaluate(trainer.composer)
            verdict = trainer.judge()
            first, cosine = _in_training_batches(trainer)
        wrong = ~experiment.record.is_clean
        measured = {
            "score": scores.score,
            **scores.recall,
            **({"rsum": scores.rsum} if experiment.dataset.of_pairs else {}),
            **{f"{FOLDS} {name}": value for name, value in scores.by_category.get(FOLDS, {}).items()},
            **detection(verdict, experiment.record),
            "wrong_share": _mean(wrong),
            "called_noisy": None if verdict.clean is None else _mean(~verdict.clean),
            "memorised": _mean(first[wrong]) if wrong.any() else None,
            "anchor_cosine": _mean(cosine.abs()),
            "untrained": untrained,
            "epochs_trained": trainer.epoch,
            "seconds": seconds,
        }
        return {name: None if value is None else round(value, 4) for name, value in measured.items()}

    def _experiment_for(self, trial: Trial) -> Experiment:
        """The last run's noise is kept if it can be, since realistic noise searches all the images."""
        if any(getattr(trial.config, name) != getattr(self.experiment.config, name) for name in DECIDES_NOISE):
            self.experiment = Experiment(trial.config, self.experiment.source)
        experiment = copy.copy(self.experiment)
        experiment.config = trial.config.for_rows(len(experiment.source.dataset.train))
        experiment.composer_spec = experiment.composer_spec | trial.composer
        experiment.composer_class = composer_class(experiment.composer_spec)
        return experiment


class Grid:
    """The studies of one dataset and backbone, kept in `folder`. No row is replaced, unless the grid is to publish."""

    def __init__(self, base: Config, folder: Path, workers: int = 1, publish: bool = False) -> None:
        if type(workers) is not int or workers < 1:
            raise ConeSepError(f"workers: {workers!r} is not valid; give a whole number of 1 or more.")
        if folder.resolve().is_relative_to(shipped("data/results").resolve()) and not publish:
            raise ConeSepError(f"{folder} holds the published tables. Choose another folder, or add --publish.")
        self.base = base.replace(method="infonce", noise="mixed", sigma=0, seed=0)  # each run names its own
        self.folder = folder
        self.workers = workers
        self.publish = publish
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConeSepError(f"Could not make the folder {folder}: {error}. Choose another.") from None
        self._stored()  # a damaged table stops us before any work

    def run(self, selection: Selection) -> dict[str, pd.DataFrame]:
        """Return the selected rows of each study. Whatever is not stored yet is trained, tuning included."""
        experiment = prepare(self.base)  # this fills the feature cache, before the workers need it
        self._bench = Bench(experiment)
        # These can follow the number of rows, and tuning, which has fewer rows, must use the same ones.
        self.base = self.base.replace(**experiment.config.model_dump(include={"epochs", "warmup_epochs", "batch_size"}))
        chosen = selection.trials(self.base, experiment.composer_class.knows_alignment, experiment.dataset.task)
        self._pool = ProcessPoolExecutor(self.workers, get_context("spawn"), _start_worker)  # none starts until needed
        try:
            return {study: self._complete(study, self._tuned(trials)) for study, trials in chosen.items()}
        except BrokenProcessPool:
            raise ConeSepError("A worker died, perhaps out of memory. Run again with fewer workers.") from None
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _tuned(self, trials: list[Trial]) -> list[Trial]:
        """Give each run the learning rate that scores best on held-out training rows."""
        tried = [tuning_for(trial, self.base) for trial in trials]
        needed = list(dict.fromkeys(each for some in tried for each in some))
        scores = dict(zip(needed, self._complete("tuning", needed)["score"], strict=True))
        best = [max(some, key=scores.__getitem__) for some in tried]
        return [trial.with_rate(choice.config.learning_rate) for trial, choice in zip(trials, best, strict=True)]

    def _complete(self, study: str, trials: list[Trial]) -> pd.DataFrame:
        """Return a row for each different trial, and store it in the study's table."""
        known = self._stored()  # studies share runs, such as ConeSep at its defaults
        planned = {trial: self._describe(trial) for trial in trials}
        missing = {row["run"]: trial for trial, row in planned.items() if row["run"] not in known}

        def store() -> list[Row]:
            # A run from another study takes this one's label and setup. The first `row` only orders the columns.
            done = [row | known[row["run"]] | row for row in planned.values() if row["run"] in known]
            if done:
                add_rows(self.folder, study, done, self.publish)
            return done

        with progress_bar(len(missing), study, unit="run", show=bool(missing)) as bar:
            for run, measured in self._measure(missing):
                known[run] = measured
                store()
                bar.update()
        return pd.DataFrame(store())

    def _describe(self, trial: Trial) -> Row:
        """Return the columns that are known before training."""
        changed = self.base.model_dump(include=set(IN_LABEL), exclude_defaults=True)
        label = trial.label + "".join(f", {name} {value}" for name, value in changed.items())
        usual = {name: Config.model_fields[name].default for name in IN_LABEL}
        plain = self.base.replace(**usual, noise=trial.config.own("noise") or "mixed")
        return {
            "format": FORMAT,
            "label": label,
            "variant": trial.variant_name,
            **_settings(trial),
            "is_told_the_truth": trial.method_class.is_told_the_truth,
            "data": self._bench.data,
            # Rows compare if plain InfoNCE would have been the same run under each of their commands.
            "setup": self._bench.identify(Trial("", plain)),
            "method_code": code_of(trial.config.replace(composer="auto", noise="mixed"), trial.variant)[:16],
            "composer_code": code_of(self.base)[:16],
            "run": self._bench.identify(trial),
        }

    def _stored(self) -> dict[str, Row]:
        tables = [read_table(self.folder, study) for study in ("tuning", *all_studies())]
        return {row["run"]: row for table in tables for row in table.to_dict("records")}

    def _measure(self, trials: dict[str, Trial]) -> Iterator[tuple[str, Row]]:
        if self.workers == 1:
            yield from ((run, self._bench.measure(trial)) for run, trial in trials.items())
            return
        started = {self._pool.submit(_measure_in_worker, self.base, trial, run): run for run, trial in trials.items()}
        yield from ((started[future], future.result()) for future in as_completed(started))


def _settings(trial: Trial) -> Row:
    """The data counts by its content, so a table holds no path and survives a move of the files."""
    return {name: value for name, value in trial.config.identity.items() if name not in ("data_root", "image_folder")}


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _in_training_batches(trainer: Trainer) -> tuple[Tensor, Tensor]:
    """For each triplet, return whether its given target comes first in a random batch, and s(Fc, Fneg): [N] each."""
    composer = trainer.composer
    first = torch.empty(len(trainer.data), dtype=torch.bool)
    cosine = torch.empty(len(trainer.data))
    with inferring(composer):
        for ids in (ids.cpu() for ids in trainer.method.random_batches()):
            batch = trainer.data.batch(ids)
            query, negative = composer.query_and_negative(batch.reference, batch.text)
            first[ids] = cosines(query, composer.target(batch.target)).argmax(1).cpu() == torch.arange(len(ids))
            cosine[ids] = paired_cosines(query, negative).cpu()
    return first, cosine


def _start_worker() -> None:
    torch.set_num_threads(1)
    Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A parent that is killed cannot tell its workers to stop."""
    if parent := parent_process():
        parent.join()
        os._exit(1)


@cache
def _bench_of_worker(base: Config) -> Bench:
    return Bench(prepare(base))


def _measure_in_worker(base: Config, trial: Trial, run: str) -> Row:
    """A worker reads the code and the data for itself, later than its parent did."""
    bench = _bench_of_worker(base)
    if bench.identify(trial) != run:
        raise ConeSepError("The code or the data changed while the grid ran. Run the same command again.")
    return bench.measure(trial)
