"""The figures of a run's report. Their titles are computed, so they stay true at any settings."""

from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.pictures import Ranking, ranking_figure, triplet_figure
from conesep_course.plots.style import GREY, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.backbones.families import NO_BACKBONE
from conesep_lib.experiment import Experiment
from conesep_lib.noise import ALL_KINDS
from conesep_lib.runs.opened import Run


def _setting(run: Run) -> str:
    backbone = "" if run.config.backbone == NO_BACKBONE else f", backbone {Path(run.config.backbone).name}"
    return f"{run.config.dataset}{backbone}, σ = {run.config.sigma:g}"


def noise_figure(experiment: Experiment) -> Figure:
    """Two training triplets of each kind that occurs."""
    record = experiment.record
    rows, labels, colours = [], [], []
    for kind in ALL_KINDS:
        members = record.of_kind(kind).nonzero()[:, 0]
        for row in members[[len(members) // 3, 2 * len(members) // 3]].unique() if len(members) else []:
            rows.append(int(row))
            labels.append(f"{KIND_LABELS[kind]} (one of {len(members):,})")
            colours.append(KIND_COLOURS[kind])
    wrong, task = int((~record.is_clean).sum()), experiment.dataset.task
    title = f"{wrong:,} of {len(record.kind):,} training {task} have been made wrong"
    return triplet_figure(experiment.dataset, experiment.data.triplets[rows], title, labels, colours)


def loss_figure(runs: Sequence[Run]) -> Figure:
    figure, axes = panels(f"The training losses in each epoch ({_setting(runs[0])})", columns=len(runs), height=3.2)
    for run, ax in zip(runs, axes, strict=True):
        for term in dict.fromkeys(term for epoch in run.history for term in epoch["losses"]):
            points = [(epoch["epoch"], epoch["losses"][term]) for epoch in run.history if term in epoch["losses"]]
            ax.plot(*zip(*points, strict=True), marker=".", label=term)
        ax.set(title=run.config.method, xlabel="epoch", ylabel="loss term, with its weight")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend()
    return figure


def recall_figure(runs: Sequence[Run], untrained: float | None = None) -> Figure:
    title = " and ".join(f"{run.config.method} ends at {run.metrics['score']:.1f}" for run in runs)
    figure, (curves, bars) = panels(f"{title} ({_setting(runs[0])})", columns=2)
    names, width = list(runs[0].metrics["recall"]), 0.8 / len(runs)
    for index, run in enumerate(runs):
        scores = [epoch["score"] for epoch in run.history]
        curves.plot(range(1, len(scores) + 1), scores, marker=".", label=run.config.method)
        places = torch.arange(len(names)) + (index - (len(runs) - 1) / 2) * width
        bars.bar_label(bars.bar(places, list(run.metrics["recall"].values()), width), fmt="%.0f", fontsize=8)
    if untrained is not None:
        curves.axhline(untrained, color=GREY, linestyle=":", label="untrained")
    curves.set(title="the score after each epoch", xlabel="epoch", ylabel="score (%)")
    curves.xaxis.set_major_locator(MaxNLocator(integer=True))
    curves.legend()
    bars.set(title="the recalls after the last epoch", ylabel="recall (%)")
    bars.set_xticks(
        range(len(names)), [name.replace("subset", "subset ").replace(" ", "\n") for name in names], fontsize=8
    )
    return figure


def fidelity_figure(run: Run) -> Figure:
    fidelity, record = run.verdict.fidelity, run.record
    kinds = [kind for kind in ALL_KINDS if record.of_kind(kind).any()]
    medians = [
        f"{fidelity[rows].median():.2f} for {name} {run.task}"
        for name, rows in (("clean", record.is_clean), ("wrong", ~record.is_clean))
        if rows.any()
    ]
    model = f"{run.config.method} after epoch {len(run.history)}; {_setting(run)}"
    title = f"The median fidelity is {' and '.join(medians)}\n({model})"
    figure, axes = panels(title, columns=len(kinds), height=3.1)
    for kind, ax in zip(kinds, axes, strict=True):
        values = fidelity[record.of_kind(kind)].clamp(max=0.25)
        shares = torch.full_like(values, 100 / len(values))
        ax.hist(values, bins=20, range=(0, 0.25), weights=shares, color=KIND_COLOURS[kind])
        ax.set(title=KIND_LABELS[kind], xlabel="fidelity")
        if ax is not axes[0]:
            ax.sharey(axes[0])
    axes[0].set_ylabel("share of that kind (%)")
    axes[0].autoscale()
    return figure


def cases_figure(
    experiment: Experiment, best: Tensor, labels: dict[int, str], title: str, fits: Tensor | None = None
) -> Figure:
    """The queries that `labels` names. `best` [Q, k] is what was retrieved; `fits` [Q, k] marks other right answers."""
    dataset, rankings = experiment.dataset, []
    for query, label in labels.items():
        reference, text, target = dataset.evaluation[0].triplets[query].tolist()
        also_fit = [] if fits is None else best[query][fits[query]].tolist()
        rankings.append(Ranking(label, reference, dataset.texts[text], best[query].tolist(), target, also_fit))
    return ranking_figure(dataset, rankings, title)
