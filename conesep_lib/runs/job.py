"""Train an experiment into a run folder: from the start, from its checkpoint, or not at all if it is done."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from conesep_lib._support.devices import device_name, explaining_memory
from conesep_lib._support.progress import notice, progress_bar
from conesep_lib._support.storage import write_json
from conesep_lib.datasets import noise_file
from conesep_lib.evaluation import detection
from conesep_lib.experiment import Experiment, backbone_of
from conesep_lib.runs import reports
from conesep_lib.runs.folder import FORMAT, Progress, RunFolder, folder_name
from conesep_lib.runs.identity import fingerprint, network_hash
from conesep_lib.runs.opened import Run
from conesep_lib.training import Trainer

OnEpoch = Callable[[dict[str, Any]], object]


def train(experiment: Experiment, on_epoch: OnEpoch | None = None) -> Run:
    """The run of `experiment.config.method`, trained as far as its folder still needs.

    `on_epoch` gets the record of each epoch that is trained now, as in `Run.history`, once that epoch is saved.
    """
    if experiment.config.own("composer"):
        experiment.untrained  # noqa: B018 (a network that cannot be built must not displace an earlier run)
    with claimed_folder(experiment) as folder:
        if folder.finished:
            notice(f"Loaded the finished run in {folder.path}; set retrain to train it again.")
        else:
            train_into(folder, experiment, experiment.trainer(), on_epoch)
    run = Run(folder.path, experiment.features.device, experiment.config.own("composer"))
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
    config = experiment.config
    backbone = asdict(backbone_of(config)) | {"weights": experiment.source.cache.weights_digest}
    folder = RunFolder.of(config)
    folder.check_available(config)
    with folder.locked():
        model: dict[str, Any] = {"backbone": backbone, "composer": experiment.spec_for(experiment.method_class)}
        model |= {"composer_code": network_hash(own)} if (own := config.own("composer")) else {}
        folder.claim(config, fingerprint(experiment), model | {"task": experiment.dataset.task})
        yield folder


def resume(folder: RunFolder, trainer: Trainer) -> Progress:
    if (checkpoint := folder.checkpoint()) is None:
        return Progress()
    state, progress = checkpoint
    trainer.restore(state)
    return progress


def train_into(folder: RunFolder, experiment: Experiment, trainer: Trainer, on_epoch: OnEpoch | None = None) -> None:
    new_texts = dict(list(enumerate(experiment.dataset.texts))[len(experiment.source.dataset.texts) :])
    noise_file.write(folder.path / "noise.csv", experiment.record, experiment.data.triplets, new_texts)
    reports.write_dropped(folder.path, experiment.dataset.dropped)
    progress = resume(folder, trainer)
    resumed_from = trainer.epoch
    if resumed_from:
        notice(f"Resuming {folder.path} after epoch {resumed_from}.")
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
        folder.save_checkpoint(trainer.state(), progress)  # so that any interrupt leaves a model
    with progress_bar(config.epochs * steps, config.method, done=trainer.epoch * steps, unit="step") as bar:
        while trainer.epoch < config.epochs:
            started = time.perf_counter()
            losses = trainer.train_epoch(bar.update)
            trained = time.perf_counter()
            scores = experiment.evaluate(trainer.composer)
            progress.seconds["train"] += trained - started
            progress.seconds["evaluate"] += time.perf_counter() - trained
            progress.history.append({"epoch": trainer.epoch, "losses": losses, **asdict(scores)})
            folder.save_checkpoint(trainer.state(), progress)
            bar.set_postfix_str(f"epoch {trainer.epoch}, score {scores.score:.1f}", refresh=False)
            if on_epoch:
                on_epoch(deepcopy(progress.history[-1]))


def _finish(folder: RunFolder, experiment: Experiment, trainer: Trainer, progress: Progress, resumed_from: int) -> None:
    dataset, last = experiment.dataset, progress.history[-1]
    verdict, untrained = trainer.judge(), experiment.untrained.score
    concerns = trainer.method.concerns(verdict)
    if last["score"] < untrained:
        other = "robust" if experiment.config.method == "conesep_plus" else "conesep_plus"
        concerns.append(
            f"Training made it worse: {experiment.config.method} ends at {last['score']:.1f}, and the untrained model "
            f"scores {untrained:.1f}. Try a lower learning_rate, more or cleaner {dataset.task}, or -p method {other}."
        )
    folder.write_tensors("weights.safetensors", trainer.composer.state_dict())
    write_json(folder.path / "history.json", {"format": FORMAT, "epochs": progress.history})
    reports.write_verdict(folder.path, verdict, trainer.method.why_not_clean)
    reports.write_submissions(folder.path, trainer.composer, experiment.features, dataset)
    metrics = {
        "format": FORMAT,
        "config": experiment.config.model_dump(),
        "counts": dataset.counts,
        "texts": experiment.source.text_counts,
        "protocol": str(dataset.protocol),
        "comparable": not (dataset.dropped or experiment.config.holdout),
        **{name: last[name] for name in ("score", "recall", "by_category")},
        **({"rsum": sum(last["recall"].values())} if dataset.of_pairs else {}),
        "untrained_score": untrained,
        "concerns": concerns,
        "detection": detection(verdict, experiment.record),
        "resumed_from_epoch": resumed_from,
        "device": device_name(experiment.features.device),
        "seconds": {"features": experiment.source.seconds, **progress.seconds},
    }
    write_json(folder.path / "metrics.json", metrics)
