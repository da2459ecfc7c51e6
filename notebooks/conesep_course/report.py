"""The words of the main job's report. Each sentence is built from the run's numbers, so it is true at any settings.

Throughout, `runs` holds the method's run, and then those of any baselines.
"""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import display

from conesep_lib._support.progress import write_to_terminal
from conesep_lib.backbones import NO_BACKBONE
from conesep_lib.config import METHODS, OWN_DATA
from conesep_lib.evaluation import Scores
from conesep_lib.experiment import Experiment
from conesep_lib.methods import method_class
from conesep_lib.runs import Run

NOTABLE_FALL = 1.0  # points between a run's best epoch and its last


def what_was_run(experiment: Experiment, runs: Sequence[Run]) -> str:
    """Name the method, the data, the noise that was really made, and the baselines."""
    config = experiment.config
    task = experiment.dataset.task
    wrong = ~experiment.record.is_clean
    data = f"{config.dataset} ({Path(config.data_root).name})" if config.data_root else config.dataset
    backbone = "" if config.backbone == NO_BACKBONE else f", with the frozen backbone {config.backbone}"
    network = f" The network is yours, {config.composer}." if config.own("composer") else ""
    sentences = [
        f"We trained {config.method} for {_epochs(runs[0])}, in batches of {config.batch_size}, on the "
        f"{len(wrong):,} training {task} of the dataset {data}{backbone}.{network}"
    ]
    if config.dataset in OWN_DATA and "method" in config.automatic:
        sentences.append(f"You named no method, so we chose {config.method} to suit your data and settings.")
    if wrong.any():
        sentences.append(f"We made {int(wrong.sum()):,} wrong on purpose ({config.noise} noise, σ = {config.sigma:g}).")
    else:
        sentences.append("We added no noise.")
    if runs[1:]:
        names = _listed([run.config.method for run in runs[1:]])
        sentences.append(f"For comparison, we trained {names} on the same {task}, with the same seed.")
    for run in runs:
        if run.config.method in METHODS and method_class(run.config.method).stops_early and experiment.can_stop_early:
            sentences.append(
                f"{run.config.method} stops early: a trial without a fifth of the training {task} retrieved that "
                f"fifth best after {_epochs(run)}, so it was trained on all of them for that long."
            )
    return " ".join(sentences)


def result(experiment: Experiment, runs: Sequence[Run]) -> str:
    """Compare the method with the best baseline first, so that the first gain that a reader sees is the least."""
    name = runs[0].config.method
    score = runs[0].metrics["score"]
    baselines = sorted(runs[1:], key=lambda run: run.metrics["score"], reverse=True)
    gaps = [_gap(score, run.metrics["score"], run.config.method) for run in baselines]
    gaps.append(_gap(score, experiment.untrained.score, "the untrained model"))
    sentences = [f"{name} scores {score:.1f}, which is {gaps[0]}{', the best baseline' if baselines[1:] else ''}."]
    if gaps[1:]:
        sentences.append(f"It is {_listed(gaps[1:])}.")
    if baselines and round(baselines[0].metrics["score"], 1) > round(score, 1):
        best = baselines[0]
        sentences.append(f"The baseline {best.config.method} wins, so prefer its model, which is in {best.path}.")
    sentences.append(f"This is one seed (seed {experiment.config.seed}), and another would give other numbers.")
    return " ".join(sentences)


def scores_table(experiment: Experiment, runs: Sequence[Run]) -> pd.DataFrame:
    """Return a row for each model, followed by a row for each of the dataset's categories, if it has several."""
    models = {
        run.config.method: Scores(run.metrics["score"], run.metrics["recall"], run.metrics["by_category"])
        for run in runs
    }
    rows = {}
    for name, scores in (models | {"untrained": experiment.untrained}).items():
        rows[name] = {"score": scores.score, **scores.recall}
        if experiment.dataset.of_pairs:
            rows[name]["rSum"] = scores.rsum
        rows |= {f"{name}, {category}": recall for category, recall in scores.by_category.items()}
    return pd.DataFrame(rows).T[list(rows["untrained"])].map("{:.1f}".format).replace("nan", "")


def how_it_is_scored(experiment: Experiment) -> str:
    """Explain the table's columns from the dataset's protocol."""
    counts = experiment.dataset.counts
    protocol = experiment.dataset.protocol
    sentences = [
        f"We scored {counts['queries']:,} {experiment.dataset.task} that were not trained on, with "
        f"{counts['gallery']:,} images to search. R@k is the percentage of searches with a right answer among the "
        "first k results."
    ]
    if protocol.of_pairs:
        sentences.append("In i2t each image searches the texts, and in t2i each text searches the images.")
        sentences.append("rSum is the sum of the six recalls, and the score is their mean.")
    else:
        sentences.append(f"The score is the mean of {_listed(protocol.score_of)}.")
        sentences.append(f"A query {'cannot' if protocol.exclude_reference else 'can'} retrieve its own reference.")
    if protocol.subset_recall_at:
        sentences.append("Rsubset@k searches only a few images that look like the reference, which tests the text.")
    if protocol.note:
        sentences.append(f"About this evaluation: {protocol.note}.")
    return " ".join(sentences)


def meaning(runs: Sequence[Run]) -> str:
    """Point out each run that got worse as it went on, and pass on the runs' concerns."""
    sentences = []
    for run in runs:
        best = max(run.history, key=lambda epoch: epoch["score"])
        if best["score"] - run.metrics["score"] >= NOTABLE_FALL:
            sentences.append(
                f"{run.config.method} reached {best['score']:.1f} in epoch {best['epoch']}, "
                f"and further training took it down to {run.metrics['score']:.1f}."
            )
    sentences.append("We report the last epoch, since picking the best would be choosing on the evaluation data.")
    sentences += [concern for run in runs for concern in run.metrics.get("concerns", [])]
    return " ".join([*sentences, "docs/results.md compares the built-in methods over several seeds."])


def speed(runs: Sequence[Run]) -> str:
    """Say where each run was trained, and how fast."""
    sentences = []
    for run in runs:
        rows = len(run.history) * (len(run.record.is_clean) // run.config.batch_size) * run.config.batch_size
        rate = f"{rows / run.metrics['seconds']['train']:,.0f} {run.task} a second"
        sentences.append(f"{run.config.method} was trained on {run.metrics['device']}, at {rate}.")
    return " ".join([*sentences, "That leaves out encoding, scoring and saving."])


def files(runs: Sequence[Run]) -> str:
    """Say where the runs are, and what their folders hold."""
    return " ".join(f"{run.config.method} is saved in {run.path}." for run in runs) + (
        " A run's folder holds its scores (metrics.json), its model (weights.safetensors), any rows that we made "
        "wrong (noise.csv), and how far the model trusts each row (fidelity.csv)."
    )


def noise_found(run: Run) -> str:
    """Compare the model's opinion with the noise that we added. Of faults that the data came with, we know nothing."""
    name = run.config.method
    found = run.metrics["detection"]
    wrong = ~run.record.is_clean
    kept = run.verdict.clean
    if found["auroc"] is None:
        sentences = [f"We made {'all' if wrong.any() else 'none'} of the {run.task} wrong, so there is no AUROC."]
    else:
        sentences = [f"At finding the {run.task} that we made wrong, {name} has an AUROC of {found['auroc']:.3f}."]
    if kept is None:
        sentences.append(f"{name} makes no clean/noisy partition.")
    else:
        sentences.append(f"{name} calls {int((~kept).sum()):,} {run.task} noisy, and {int(kept.sum()):,} clean.")
    if kept is not None and found["purity"] is not None:
        sentences.append(
            f"We had made {int(wrong[~kept].sum()):,} of the noisy ones wrong, and {int(wrong[kept].sum()):,} of the "
            f"clean ones, so the purity is {found['purity']:.3f}."
        )
    return " ".join(sentences)


def say(paragraphs: Mapping[str, str]) -> None:
    """Show each paragraph after its heading. It may hold a user's names and paths, so none of it is read as markup."""
    html = "".join(f"<p><b>{escape(heading)}.</b> {escape(text)}</p>" for heading, text in paragraphs.items())
    plain = "\n\n".join(f"{heading}. {text}" for heading, text in paragraphs.items())
    display({"text/html": f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>', "text/plain": plain}, raw=True)


def tell_terminal(experiment: Experiment, runs: Sequence[Run]) -> None:
    """Write the scores and the paths to the terminal that runs papermill, which shows no cell's output."""
    paths = "\n".join(f"{run.config.method} is saved in {run.path.resolve()}" for run in runs)
    parts = [
        what_was_run(experiment, runs),
        scores_table(experiment, runs).to_string(),
        result(experiment, runs),
        paths,
    ]
    write_to_terminal("\n\n" + "\n\n".join(parts) + "\n")  # on a new line, since papermill's bar holds the present one


def _gap(score: float, other: float, rival: str) -> str:
    points = round(score, 1) - round(other, 1)  # so that it is the difference of the numbers shown
    distance = f"{abs(points):.1f} points {'above' if points > 0 else 'below'}" if points else "level with"
    return f"{distance} {rival} ({other:.1f})"


def _epochs(run: Run) -> str:
    return "1 epoch" if len(run.history) == 1 else f"{len(run.history)} epochs"


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]
