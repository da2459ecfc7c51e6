"""The words of the main job's report. Each sentence is built from the run's numbers, so it is true at any settings.

Throughout, `runs` holds the method's run, and then the baseline's if there is one.
"""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

import pandas as pd
from IPython.display import display

from conesep_lib._support.progress import write_to_terminal
from conesep_lib.backbones.families import NO_BACKBONE
from conesep_lib.experiment import Experiment
from conesep_lib.runs.opened import Run

DATASETS = {
    "wardrobe": "wardrobe, the built-in dataset of dyed clothes with generated texts",
    "wardrobe_pairs": "wardrobe_pairs, the built-in dataset of dyed clothes with generated captions",
    "karpathy": "the captioned images of {file}",
    "table": "the table {file}",
    "embeddings": "the embeddings in {file}",
}
BACKBONES = {
    "small": "the frozen backbone small (ResNet-18 for images, MiniLM for texts)",
    NO_BACKBONE: "those embeddings",
}
NOTABLE_FALL = 1.0  # points between a run's best epoch and its last


def what_was_run(experiment: Experiment, runs: Sequence[Run]) -> str:
    config, wrong = experiment.config, ~experiment.record.is_clean
    data = DATASETS.get(config.dataset, "the dataset {name}").format(
        name=config.dataset, file=Path(config.data_root).name
    )
    noise = (
        f"we made {int(wrong.sum()):,} wrong on purpose ({config.noise} noise, σ = {config.sigma:g})"
        if wrong.any()
        else f"we made none wrong (σ = {config.sigma:g})"
    )
    baseline = (
        f"The baseline, {runs[1].config.method}, got the same {experiment.dataset.task}, seed and epochs."
        if runs[1:]
        else "No baseline was trained."
    )
    network = f", {config.composer}," if config.own("composer") else ""
    return (
        f"We trained {config.method} for {config.epochs} epoch{'s' * (config.epochs > 1)} on {data}. "
        f"Of its {len(wrong):,} training {experiment.dataset.task}, {noise}. {baseline} "
        f"The trained network{network} is called the composer. It reads fixed features of the images and the texts. "
        f"The features came from {BACKBONES.get(config.backbone, f'the frozen backbone {config.backbone}')}."
    )


def how_it_is_scored(experiment: Experiment) -> str:
    dataset, protocol = experiment.dataset, experiment.dataset.protocol
    note = f"About this evaluation: {protocol.note}." * bool(protocol.note)
    if dataset.of_pairs:
        return (
            f"After the last epoch, we scored {dataset.counts['queries']:,} pairs, on {dataset.counts['gallery']:,} "
            "images that were not trained on. In i2t each image searches the texts, and in t2i each text searches the "
            "images. R@k is the percentage of searches with a right answer among the first k results. rSum is the sum "
            f"of the six recalls, and the score is their mean. Higher is better. {note}"
        ).strip()
    averaged = " and ".join(", ".join(protocol.score_of).rsplit(", ", 1))
    sentences = [
        f"After the last epoch, we ran {dataset.counts['queries']:,} queries that were not trained on, with "
        f"{dataset.counts['gallery']:,} images to search.",
        "R@k is the percentage of queries whose target is among the first k results.",
        "Rsubset@k is the same when only a few images that look like the reference are searched, which tests the text."
        * bool(protocol.subset_recall_at),
        f"The score is the mean of {averaged}, and higher is better.",
        f"A query {'cannot' if protocol.exclude_reference else 'can'} retrieve its own reference image.",
        note,
    ]
    return " ".join(filter(None, sentences))


def scores_table(experiment: Experiment, runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each model, followed by a row for each of the dataset's categories, if it has several."""
    models = {run.config.method: run.metrics for run in runs} | {"untrained": vars(experiment.untrained)}
    rows = {}
    for name, scores in models.items():
        rows[name] = {"score": scores["score"], **scores["recall"]}
        rows[name] |= {"rSum": sum(scores["recall"].values())} if experiment.dataset.of_pairs else {}
        rows |= {f"{name}, {category}": recall for category, recall in scores["by_category"].items()}
    return pd.DataFrame(rows).T[list(rows["untrained"])].map("{:.1f}".format).replace("nan", "")


def result(experiment: Experiment, runs: Sequence[Run]) -> str:
    name, score = runs[0].config.method, runs[0].metrics["score"]
    rivals = {f"the baseline {run.config.method}": run.metrics["score"] for run in runs[1:]}
    rivals["the untrained model"] = experiment.untrained.score
    differences = " and ".join(f"{_distance(score, other)} {rival} ({other:.1f})" for rival, other in rivals.items())
    return (
        f"{name} scores {score:.1f}, which is {differences}. This is the result of one seed "
        f"(seed {experiment.config.seed}), so it has no error bar, and another seed would give other numbers."
    )


def _distance(score: float, other: float) -> str:
    points = round(score, 1) - round(other, 1)  # so that it is the difference of the numbers shown
    return f"{abs(points):.1f} points {'above' if points > 0 else 'below'}" if points else "level with"


def meaning(experiment: Experiment, runs: Sequence[Run]) -> str:
    top_ten, searches = ("t2i R@10", "searches by text") if experiment.dataset.of_pairs else ("R@10", "searches")
    hits = [f"{run.metrics['recall'][top_ten]:.0f} with {run.config.method}" for run in runs]
    hits.append(f"and {experiment.untrained.recall[top_ten]:.0f} with the untrained model")
    sentences = [f"Of 100 {searches}, this many have the target in their top ten: {', '.join(hits)}."]
    for run in runs:
        best, last = max(run.history, key=lambda epoch: epoch["score"]), run.history[-1]
        if best["score"] - last["score"] >= NOTABLE_FALL:
            sentences.append(
                f"{run.config.method} reached {best['score']:.1f} in epoch {best['epoch']}, "
                f"and further training took it down to {last['score']:.1f}."
            )
    if sentences[1:]:
        sentences.append("We report the last epoch, since picking the best would be choosing on the evaluation data.")
    if experiment.record.is_clean.all():
        sentences.append("With no noise added, this run does not test how well a method resists added noise.")
    sentences += [concern for run in runs for concern in run.metrics.get("concerns", [])]
    return " ".join([*sentences, "docs/results.md compares the built-in methods over several seeds, with error bars."])


def speed(runs: Sequence[Run]) -> str:
    sentences = []
    for run in runs:
        config, seconds = run.config, run.metrics["seconds"]["train"]
        rows = config.epochs * (len(run.record.is_clean) // config.batch_size) * config.batch_size
        device = run.metrics.get("device", "a device that its folder does not record")
        sentences.append(f"{config.method} was trained on {device}, at {rows / seconds:,.0f} {run.task} a second.")
    return " ".join([*sentences, "That leaves out encoding, scoring and saving."])


def files(runs: Sequence[Run]) -> str:
    places = ", and ".join(f"{run.config.method} is saved in {run.path}" for run in runs)
    return (
        f"{places}. A run's folder holds its scores (metrics.json), its model (weights.safetensors), the training rows "
        "that we made wrong (noise.csv), and how far the model trusts each row (fidelity.csv)."
    )


def noise_found(run: Run) -> str:
    name, found, is_clean, kept = run.config.method, run.metrics["detection"], run.record.is_clean, run.verdict.clean
    rows = run.task
    if found["auroc"] is None:
        sentences = [f"{'No' if is_clean.all() else 'All'} {rows} were made wrong, so there is no AUROC to measure."]
    else:
        sentences = [f"At telling truly clean {rows} from wrong ones, {name} has an AUROC of {found['auroc']:.3f}."]
    if found["hard_auroc"] is not None and rows == "triplets":
        sentences.append(f"Against wrong texts alone, the AUROC is {found['hard_auroc']:.3f}.")
    if kept is None:
        sentences.append(f"{name} makes no clean/noisy partition.")
    else:
        sentences.append(
            f"{name} calls {int((~kept).sum()):,} {rows} noisy, of which {int(is_clean[~kept].sum()):,} are truly "
            f"clean. Its clean set holds {int(kept.sum()):,}, of which {int((~is_clean[kept]).sum()):,} are wrong"
            + ("." if found["purity"] is None else f" (a purity of {found['purity']:.3f}).")
        )
    return " ".join(sentences)


def say(paragraphs: Mapping[str, str]) -> None:
    """Show each paragraph after its heading. It may hold a user's names and paths, so none of it is read as markup."""
    html = "".join(f"<p><b>{escape(heading)}.</b> {escape(text)}</p>" for heading, text in paragraphs.items())
    plain = "\n\n".join(f"{heading}. {text}" for heading, text in paragraphs.items())
    display({"text/html": f'<div class="mathjax_ignore tex2jax_ignore">{html}</div>', "text/plain": plain}, raw=True)


def tell_terminal(experiment: Experiment, runs: Sequence[Run]) -> None:
    """The scores and the paths, for the terminal that runs papermill, which shows no cell's output."""
    paths = [f"{run.config.method} is saved in {run.path.resolve()}" for run in runs]
    lines = [scores_table(experiment, runs).to_string(), "", result(experiment, runs), "", *paths]
    write_to_terminal("\n\n" + "\n".join(lines) + "\n")  # on a new line, since papermill's bar holds the present one
