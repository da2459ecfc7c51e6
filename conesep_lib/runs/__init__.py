"""Train an experiment into a run folder: from the start, from its checkpoint, or not at all if it is done.

identity.py says when two runs are the same, folder.py keeps a run's files, run.py opens them, and search.py searches.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from conesep_lib._support.csv_files import write_csv
from conesep_lib._support.devices import device_name, explaining_memory
from conesep_lib._support.digests import derived_seed, seeded
from conesep_lib._support.progress import notice, progress_bar
from conesep_lib._support.storage import write_json
from conesep_lib.composers import Composer
from conesep_lib.datasets import noise_file
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import Retrieval, Scores, detection
from conesep_lib.experiment import Experiment, backbone_of
from conesep_lib.methods import checks
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.runs.folder import FORMAT, Progress, RunFolder, folder_name
from conesep_lib.runs.identity import fingerprint
from conesep_lib.runs.run import Run, load_run, rebuilt
from conesep_lib.training import Trainer

__all__ = ["Run", "claimed_folder", "load_run", "train", "train_baselines"]

OnEpoch = Callable[[dict[str, Any]], object]


def train(experiment: Experiment, on_epoch: OnEpoch | None = None) -> Run:
    """Return the run of `experiment.config.method`, trained as far as its folder still needs.

    `on_epoch` gets the record of each epoch that is trained now, as in `Run.history`, once that epoch is saved.
    """
    network = experiment.config.own("composer")
    if network:  # one that cannot be built or saved must not displace an earlier run
        _checked_probe(experiment, experiment.trainer(variant=Method))
    with claimed_folder(experiment) as folder:
        if folder.finished:
            notice(f"Loaded the finished run in {folder.path}; set retrain to train it again.")
        else:
            trainer, progress = resumed(folder, experiment)
            train_into(folder, experiment, trainer, progress, on_epoch)
    run = Run(folder.path, experiment.features.device, network)
    for concern in run.metrics.get("concerns", []):
        notice(concern)
    return run


def train_baselines(experiment: Experiment) -> list[Run]:
    """Train `compare_with` on the same noise, in a subfolder.

    InfoNCE memorises wrong rows as it goes on, so a lead over its last epoch flatters a method. Where training is
    cheap, it is therefore joined by InfoNCE with early stopping.
    """
    config = experiment.config
    baselines = {config.compare_with: config.own("compare_with") or config.compare_with}
    if config.compare_with == "infonce" and experiment.composer_class.is_small and experiment.can_stop_early:
        baselines["infonce_early"] = "infonce_early"
    folder = RunFolder.of(config).path
    return [
        train(experiment.replace(method=method, compare_with="none", run_dir=folder / folder_name(name)))
        for name, method in baselines.items()
        if name not in ("none", config.method)
    ]


@contextmanager
def claimed_folder(experiment: Experiment) -> Iterator[RunFolder]:
    """Lock the experiment's folder, and leave in it either this very run or a new run.json."""
    config = experiment.config
    model = {
        "backbone": asdict(backbone_of(config)) | {"weights": experiment.source.cache.weights_digest},
        "composer": experiment.spec_for(experiment.method_class),
        "task": experiment.dataset.task,
    }
    folder = RunFolder.of(config)
    folder.check_available(config)
    with folder.locked():
        folder.claim(config, fingerprint(experiment), model)
        yield folder


def resumed(folder: RunFolder, experiment: Experiment) -> tuple[Trainer, Progress]:
    """Return a trainer that goes on from the checkpoint, or a fresh one if there is none that restores it exactly."""
    trainer = experiment.trainer()
    checkpoint = folder.checkpoint()
    if checkpoint is None or not checkpoint[1].history:
        return trainer, Progress()
    state, progress = checkpoint
    try:
        trainer.restore(state)
        lost = checks.differing(progress.unsaved, _unsaved(experiment, trainer))
    except (RuntimeError, TypeError) as error:  # torch's message names the tensors
        lost = [" ".join(str(error).split())]
    if not lost:
        notice(f"Resuming {folder.path} after epoch {trainer.epoch}.")
        return trainer, progress
    notice(
        f"The checkpoint cannot restore everything ({', '.join(lost)}), so training starts again from its first "
        "epoch. A run resumes if all its state lies in parameters and buffers that __init__ makes."
    )
    return experiment.trainer(), Progress()


def train_into(
    folder: RunFolder, experiment: Experiment, trainer: Trainer, progress: Progress, on_epoch: OnEpoch | None = None
) -> None:
    """Train the epochs that remain, and write all the run's files. The caller has claimed the folder."""
    dataset = experiment.dataset
    new_texts = dict(list(enumerate(dataset.texts))[len(experiment.source.dataset.texts) :])
    noise_file.write(folder.path / "noise.csv", experiment.record, experiment.data.triplets, new_texts)
    if dataset.dropped:
        write_csv(folder.path / "dropped.csv", pd.DataFrame(dataset.dropped.items(), columns=["image", "fault"]))
    resumed_from = trainer.epoch
    try:
        with explaining_memory(experiment.config.batch_size):
            _train_epochs(folder, experiment, trainer, progress, on_epoch)
            _finish(folder, experiment, trainer, progress, resumed_from)
    except KeyboardInterrupt:
        notice(
            f"Interrupted. Run the same cell or command to resume; conesep_lib.load_run({str(folder.path)!r}) "
            "opens the model of the last whole epoch."
        )
        raise


def _train_epochs(
    folder: RunFolder, experiment: Experiment, trainer: Trainer, progress: Progress, on_epoch: OnEpoch | None
) -> None:
    config = trainer.config  # a method that stops early has fewer epochs than the experiment
    steps = trainer.steps_per_epoch
    if trainer.epoch == 0:
        _save(folder, experiment, trainer, progress)  # so that any interrupt leaves a model
    with progress_bar(config.epochs * steps, config.method, done=trainer.epoch * steps, unit="step") as bar:
        while trainer.epoch < config.epochs:
            started = time.perf_counter()
            losses = trainer.train_epoch(bar.update)
            trained = time.perf_counter()
            with seeded(derived_seed("evaluation", config.seed), experiment.features.device):
                scores = experiment.evaluate(trainer.composer, for_curve=True)
            progress.seconds["train"] += trained - started
            progress.seconds["evaluate"] += time.perf_counter() - trained
            progress.history.append({"epoch": trainer.epoch, "losses": losses, **asdict(scores)})
            _save(folder, experiment, trainer, progress)
            bar.set_postfix_str(f"epoch {trainer.epoch}, score {scores.score:.1f}", refresh=False)
            if on_epoch:
                on_epoch(deepcopy(progress.history[-1]))


def _save(folder: RunFolder, experiment: Experiment, trainer: Trainer, progress: Progress) -> None:
    progress.probe = _checked_probe(experiment, trainer)
    progress.unsaved = _unsaved(experiment, trainer)
    folder.save_checkpoint(trainer.state(), progress)


def _unsaved(experiment: Experiment, trainer: Trainer) -> dict[str, str]:
    """Describe what a checkpoint leaves out of a user's method and network. Built-in ones leave out nothing."""
    parts = [part for part in ("method", "composer") if experiment.config.own(part)]
    found = {part: checks.unsaved_state(getattr(trainer, part)) for part in parts}
    return {f"{part}.{name}": value for part in parts for name, value in found[part].items()}


def _checked_probe(experiment: Experiment, trainer: Trainer) -> list[list[float]]:
    """Refuse a user's network that its saved weights would not restore. Return the probe that opening it must give."""
    network = experiment.config.own("composer")
    if not network:
        return []
    spec = experiment.spec_for(type(trainer.method))
    scored = checks.probe(trainer.composer, spec)
    # Another seed than training's shows up any random tensor that is not saved.
    copy = rebuilt(spec, network, checks.saved_state(trainer.composer), derived_seed("copy"))
    on_cpu = checks.probe(copy, spec)
    if not checks.probes_agree(scored, checks.probe(copy.to(experiment.features.device), spec)):
        lost = checks.differing(checks.unsaved_state(trainer.composer), checks.unsaved_state(copy))
        raise ConeSepError(
            f"composer: {network.label} would open as another model than the one that is scored, because its saved "
            f"weights leave out {', '.join(lost) or 'something that it reads'}. Keep all that it computes with in "
            "parameters, or in buffers from register_buffer without persistent=False."
        )
    return on_cpu.tolist()


def _finish(folder: RunFolder, experiment: Experiment, trainer: Trainer, progress: Progress, resumed_from: int) -> None:
    dataset = experiment.dataset
    config = experiment.config
    folder.write_tensors("weights.safetensors", trainer.composer.state_dict(), probe=json.dumps(progress.probe))
    write_json(folder.path / "history.json", {"format": FORMAT, "epochs": progress.history})
    verdict = trainer.judge()
    _write_verdict(folder.path, verdict, trainer.method.why_not_clean)
    _write_submissions(folder.path, trainer.composer, experiment)
    last = Scores(**{name: progress.history[-1][name] for name in ("score", "recall", "by_category")})
    if dataset.validation:  # the curve was that split's
        last = experiment.evaluate(trainer.composer)
    untrained = experiment.untrained.score
    concerns = trainer.method.concerns(verdict)
    if last.score < untrained:
        concerns.append(
            f"Training made it worse: {config.method} ends at {last.score:.1f}, and the untrained model scores "
            f"{untrained:.1f}. Try a lower learning_rate, or more or cleaner {dataset.task}."
        )
    metrics = {
        "format": FORMAT,
        "config": config.model_dump(),
        "counts": dataset.counts,
        "texts": experiment.source.text_counts,
        "protocol": str(dataset.protocol),
        "comparable": not (dataset.dropped or config.holdout or dataset.protocol.merges_texts),
        **asdict(last),
        **({"rsum": last.rsum} if dataset.of_pairs else {}),
        "untrained_score": untrained,
        "concerns": concerns,
        "detection": detection(verdict, experiment.record),
        "resumed_from_epoch": resumed_from,
        "device": device_name(experiment.features.device),
        "seconds": {"features": experiment.source.seconds, **progress.seconds},
    }
    write_json(folder.path / "metrics.json", metrics)


def _write_verdict(folder: Path, verdict: Verdict, why_not_clean: str) -> None:
    columns = {name: values.tolist() for name, values in vars(verdict).items() if values is not None}
    if verdict.clean is not None:  # so that nobody takes the column clean for the truth
        columns["why_not_clean"] = ["" if clean else why_not_clean for clean in columns["clean"]]
    write_csv(folder / "fidelity.csv", pd.DataFrame({"triplet": range(len(verdict.trust)), **columns}))


def _write_submissions(folder: Path, composer: Composer, experiment: Experiment) -> None:
    """Write the two files that CIRR's test server scores. Indenting them would break its 5 MB limit."""
    dataset = experiment.dataset
    if dataset.test is None:
        return
    retrieval = Retrieval(composer, experiment.features, dataset.test, dataset.protocol)
    for metric, count in (("recall", 50), ("recall_subset", 3)):
        best = retrieval.best_images(count, in_subset=metric == "recall_subset").tolist()
        names = [[dataset.images.names[image] for image in row if image >= 0] for row in best]
        submission = {"version": "rc2", "metric": metric, **dict(zip(dataset.test.ids, names, strict=True))}
        write_json(folder / f"cirr_{metric}.json", submission, compact=True)
