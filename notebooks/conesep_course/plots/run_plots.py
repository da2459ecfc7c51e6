"""The figures of a run's report. Their titles are computed, so they stay true at any settings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from conesep_course.plots.pictures import retrieval_figure, triplet_figure
from conesep_course.plots.style import GREY, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.backbones import NO_BACKBONE
from conesep_lib.datasets import Dataset
from conesep_lib.evaluation import Retrieval
from conesep_lib.experiment import Experiment
from conesep_lib.noise import ALL_KINDS, NoiseRecord
from conesep_lib.runs import Run

LABELS = KIND_LABELS | {"clean": "left as given"}  # a user's own rows may be wrong already


def _setting(run: Run) -> str:
    backbone = "" if run.config.backbone == NO_BACKBONE else f", backbone {Path(run.config.backbone).name}"
    return f"{run.config.dataset}{backbone}, σ = {run.config.sigma:g}"


def _kinds_in(record: NoiseRecord) -> list[str]:
    return [kind for kind in ALL_KINDS if record.of_kind(kind).any()]


def noise_figure(experiment: Experiment) -> Figure:
    """Draw two training triplets of each kind that occurs."""
    record = experiment.record
    rows = []
    labels = []
    colours = []
    for kind in _kinds_in(record):
        members = record.of_kind(kind).nonzero()[:, 0]
        for row in members[[len(members) // 3, 2 * len(members) // 3]].unique().tolist():
            rows.append(row)
            labels.append(f"{LABELS[kind]} (one of {len(members):,})")
            colours.append(KIND_COLOURS[kind])
    title = (
        f"We made {int((~record.is_clean).sum()):,} of {len(record.kind):,} training {experiment.dataset.task} wrong"
    )
    return triplet_figure(experiment.dataset, experiment.data.triplets[rows], title, labels, colours)


def loss_figure(run: Run) -> Figure:
    """Draw each term of the loss by epoch."""
    figure, (axes,) = panels(f"The training losses of {run.config.method} ({_setting(run)})", height=3.2)
    for term in dict.fromkeys(term for epoch in run.history for term in epoch["losses"]):
        points = [(epoch["epoch"], epoch["losses"][term]) for epoch in run.history if term in epoch["losses"]]
        axes.plot(*zip(*points, strict=True), marker=".", label=term)
    axes.set(xlabel="epoch", ylabel="loss term, with its weight")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def recall_figure(runs: Sequence[Run], untrained: float) -> Figure:
    """Draw each run's score by epoch. A large dot marks the score that is reported."""
    endings = ", ".join(f"{run.config.method} ends at {run.metrics['score']:.1f}" for run in runs)
    figure, (axes,) = panels(f"{endings}\n({_setting(runs[0])})")
    for run in runs:
        scores = [epoch["score"] for epoch in run.history]
        axes.plot(range(1, len(scores) + 1), scores, marker="o", markevery=[-1], label=run.config.method)
    axes.axhline(untrained, color=GREY, linestyle=":", label="untrained")
    axes.set(xlabel="epoch", ylabel="score (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    axes.legend()
    return figure


def fidelity_figure(run: Run) -> Figure:
    """Draw the final fidelity of each kind of training row."""
    kinds = _kinds_in(run.record)
    title = f"The fidelity of the training {run.task} after {run.config.method}\n({_setting(run)})"
    figure, axes = panels(title, columns=len(kinds), height=3.3)
    for kind, ax in zip(kinds, axes, strict=True):
        values = run.verdict.fidelity[run.record.of_kind(kind)].clamp(max=0.25)
        shares = torch.full_like(values, 100 / len(values))
        ax.hist(values, bins=20, range=(0, 0.25), weights=shares, color=KIND_COLOURS[kind])
        ax.set(title=f"{LABELS[kind]}\nmedian {values.median():.2f}", xlabel="fidelity")
        if ax is not axes[0]:
            ax.sharey(axes[0])
    axes[0].set_ylabel("share of that kind (%)")
    axes[0].autoscale()
    return figure


def rivals_figure(dataset: Dataset, retrievals: Mapping[str, Retrieval]) -> Figure:
    """Draw what two models retrieve, on the query where each most outdoes the other."""
    ranks = {name: retrieval.ranks() for name, retrieval in retrievals.items()}
    found = {name: retrieval.best_images(5) for name, retrieval in retrievals.items()}
    first, second = ranks
    ratio = (ranks[first] + 1) / (ranks[second] + 1)
    title = (
        f"{first} ranks the target higher than {second} on {int((ratio < 1).sum()):,} queries, "
        f"and lower on {int((ratio > 1).sum()):,}"
    )
    return retrieval_figure(dataset, found, [int(ratio.argmin()), int(ratio.argmax())], title, ranks)
