"""The words of the main job's report. Each sentence is built from the run's numbers, so it is true at any settings.

Throughout, `runs` holds the method's run, and then those of any baselines.
"""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import DisplayHandle, display

from conesep_lib._support.progress import write_to_terminal
from conesep_lib.backbones import NO_BACKBONE
from conesep_lib.config import METHODS, OWN_DATA
from conesep_lib.datasets.base import PairProtocol
from conesep_lib.evaluation import Retrieval, Scores
from conesep_lib.experiment import Experiment
from conesep_lib.methods import method_class
from conesep_lib.runs import Run

NOTABLE_FALL = 1.0  # points between a run's best epoch and its last
MODELS = {
    "conesep": "is the paper's method, which is built to resist wrong examples",
    "conesep_plus": "is our extension of the paper's method",
    "infonce": "is the ordinary loss for retrieval, which trusts every example",
    "infonce_early": "stops that training before it learns the wrong examples by heart",
    "untrained": "is the model before its first step",
}


def place_for_result() -> DisplayHandle:
    """Keep a place above the settings and the progress bars, so that the result is on the first screen."""
    place = DisplayHandle()
    place.display({"text/plain": "The result will appear here once the models are trained."}, raw=True)
    return place


def show_result(place: DisplayHandle, experiment: Experiment, runs: Sequence[Run]) -> None:
    """Fill that place with the finding, the table of scores, and how to read the table."""
    table = scores_table(experiment, runs)
    finding = _paragraphs({"Result": f"{noise_added(experiment)} {result(experiment, runs)}"})
    key = _paragraphs({"The rows": models(runs), "The columns": how_it_is_scored(experiment)})
    tables = {"text/html": table.to_html(border=0), "text/plain": f"\n\n{table.to_string()}\n\n"}
    place.update({kind: finding[kind] + tables[kind] + key[kind] for kind in tables}, raw=True)


def noise_added(experiment: Experiment) -> str:
    """Count the rows that were really made wrong."""
    config = experiment.config
    wrong = ~experiment.record.is_clean
    rows = f"the {len(wrong):,} training {experiment.dataset.task}"
    if not wrong.any():
        return f"We added no noise to {rows}."
    return f"We made {int(wrong.sum()):,} of {rows} wrong on purpose ({config.noise} noise, σ = {config.sigma:g})."


def what_was_run(experiment: Experiment, runs: Sequence[Run]) -> str:
    """Name the method, the data and the baselines."""
    config = experiment.config
    task = experiment.dataset.task
    data = f"{config.dataset} ({Path(config.data_root).name})" if config.data_root else config.dataset
    backbone = "" if config.backbone == NO_BACKBONE else f", with the frozen backbone {config.backbone}"
    network = f" The network is yours, {config.composer}." if config.own("composer") else ""
    sentences = [
        f"We trained {config.method} for {_epochs(runs[0])} on {runs[0].metrics['device']}, in batches of "
        f"{config.batch_size}, on the dataset {data}{backbone}.{network}"
    ]
    if config.dataset in OWN_DATA and "method" in config.automatic:
        sentences.append(f"You named no method, so we chose {config.method} to suit your data and settings.")
    for kind, state in (("empty", "empty"), ("over_long", "so long that the backbone cuts it short")):
        if count := experiment.source.text_counts[kind]:
            sentences.append(f"In {count:,} of the {task}, the text is {state}.")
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
    if isinstance(experiment.dataset.protocol, PairProtocol):
        sentences.append(f"In these scores, {experiment.dataset.protocol.rule}.")
    sentences += [concern for run in runs for concern in run.metrics.get("concerns", [])]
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


def models(runs: Sequence[Run]) -> str:
    """Say what each row of the table is."""
    names = [*(run.config.method for run in runs), "untrained"]
    return " ".join(f"{name} {MODELS[name]}." for name in names if name in MODELS)


def how_it_is_scored(experiment: Experiment) -> str:
    """Explain the table's columns from the dataset's protocol."""
    counts = experiment.dataset.counts
    protocol = experiment.dataset.protocol
    unseen = f"We scored {counts['queries']:,} {experiment.dataset.task} that were not trained on"
    recall = "R@k is the percentage of searches with a right answer among the first k results."
    if protocol.of_pairs:
        sentences = [
            f"{unseen}. In i2t an image searches the texts, and in t2i a text searches {counts['gallery']:,} images.",
            recall,
            "The score is the mean of the six recalls, and rSum is their sum. Higher is better.",
        ]
    else:
        sentences = [
            f"{unseen}. Each searches {counts['gallery']:,} images with a reference image and a text that says what "
            f"to change, and {'cannot' if protocol.exclude_reference else 'can'} retrieve that reference.",
            recall,
            *(["Rsubset@k searches only a few look-alikes of the reference."] if protocol.subset_recall_at else []),
            f"The score is the mean of {_listed(protocol.score_of)}, and higher is better.",
        ]
    if protocol.note:
        sentences.append(f"About this evaluation: {protocol.note}.")
    return " ".join(sentences)


def course_of_training(runs: Sequence[Run]) -> str:
    """Point out each run that got worse as it went on."""
    sentences = ["We report each run's last epoch, since picking the best would be choosing on the evaluation data."]
    for run in runs:
        best = max(run.history, key=lambda epoch: epoch["score"])
        last = run.history[-1]["score"]
        if best["score"] - last >= NOTABLE_FALL:
            sentences.append(
                f"{run.config.method} reached {best['score']:.1f} in epoch {best['epoch']}, "
                f"and further training took it down to {last:.1f}."
            )
    return " ".join(sentences)


def examples(experiment: Experiment, retrieval: Retrieval) -> str:
    """Explain the figure of searches, and count the misses whose first image is known to fit all the same."""
    subjects = experiment.dataset.images.subjects()  # equal for images that are known to show the same
    missed = retrieval.ranks() > 0
    fits = subjects[retrieval.best_images(1)[:, 0]] == subjects[retrieval.queries.triplets[:, 2]]
    text = "The rank is the place of the first right answer, which has a blue frame. Rank 1 is best."
    if (missed & fits).any():
        text += (
            " Any image with an amber frame fits just as well, but is not labelled as right. In "
            f"{int((missed & fits).sum()):,} of the method's {int(missed.sum()):,} misses at rank 1, the first image "
            "is of that kind, so R@1 understates the model."
        )
    return text


def files(runs: Sequence[Run]) -> str:
    """Say where the runs are, and what their folders hold."""
    return " ".join(f"{run.config.method} is saved in {run.path}." for run in runs) + (
        " A run's folder holds its scores (metrics.json), its model (weights.safetensors), any rows that we made "
        "wrong (noise.csv), and how far the model trusts each row (fidelity.csv)."
    )


def noise_found(run: Run) -> str:
    """Compare the model's opinion with the noise that we added. Lesson 06 finds the faults that data came with."""
    name = run.config.method
    auroc = run.metrics["detection"]["auroc"]
    wrong = ~run.record.is_clean
    kept = run.verdict.clean
    if auroc is None:
        return f"We made {'all' if wrong.any() else 'none'} of the {run.task} wrong, so there is nothing to tell apart."
    text = (
        f"Of two {run.task}, one that we left alone and one that we made wrong, {name} trusts the first more with a "
        f"probability of {auroc:.3f}. This is the AUROC, and guessing gives 0.5."
    )
    if kept is not None:
        text += (
            f" {name} calls {int((~kept).sum()):,} {run.task} noisy, of which we had made {int(wrong[~kept].sum()):,} "
            f"wrong. It calls {int(kept.sum()):,} clean, of which we had made {int(wrong[kept].sum()):,} wrong."
        )
    return text


def say(paragraphs: Mapping[str, str]) -> None:
    """Show each paragraph after its heading."""
    display(_paragraphs(paragraphs), raw=True)


def tell_terminal(experiment: Experiment, runs: Sequence[Run]) -> None:
    """Write the scores and the paths to the terminal that runs papermill, which shows no cell's output."""
    paths = "\n".join(f"{run.config.method} is saved in {run.path.resolve()}" for run in runs)
    parts = [
        f"{what_was_run(experiment, runs)} {noise_added(experiment)}",
        scores_table(experiment, runs).to_string(),
        result(experiment, runs),
        paths,
    ]
    write_to_terminal("\n\n" + "\n\n".join(parts) + "\n")  # on a new line, since papermill's bar holds the present one


def _paragraphs(paragraphs: Mapping[str, str]) -> dict[str, str]:
    """Return them by MIME type. They may hold a user's names and paths, so none of them is read as markup."""
    html = "".join(f"<p><b>{escape(heading)}.</b> {escape(text)}</p>" for heading, text in paragraphs.items())
    plain = "\n\n".join(f"{heading}. {text}" for heading, text in paragraphs.items())
    return {"text/html": f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>', "text/plain": plain}


def _gap(score: float, other: float, rival: str) -> str:
    points = round(score, 1) - round(other, 1)  # so that it is the difference of the numbers shown
    distance = f"{abs(points):.1f} points {'above' if points > 0 else 'below'}" if points else "level with"
    return f"{distance} {rival} ({other:.1f})"


def _epochs(run: Run) -> str:
    return "1 epoch" if len(run.history) == 1 else f"{len(run.history)} epochs"


def _listed(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if items[1:] else items[0]
