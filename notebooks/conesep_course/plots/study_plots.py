"""The figures of lessons 05 and 08 and of the README. Each shows every seed, or their range."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots import pictures
from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_course.studies.claims import PEAKS, by_setting
from conesep_course.studies.plans import SWEPT
from conesep_lib.datasets import Dataset
from conesep_lib.evaluation import Retrieval
from conesep_lib.noise import KINDS
from conesep_lib.studies.plans import NOISES
from conesep_lib.studies.tables import noise_name, rows

BASELINES = ["infonce", "sprc", "robust", "small_loss", "tme", "habit", "intent", "conesep_release"]
METHODS = [*BASELINES, "conesep", "conesep_plus", "conesep_random", "oracle"]
RIVALS_OF_PLUS = [label for label in METHODS if label not in ("conesep_plus", "oracle")]
ONE_COLUMN = ["conesep_one_column", "conesep_one_column_random"]
ORDER = [*METHODS, *ONE_COLUMN, "image_only", "text_only"]
HEADLINE = {"infonce": (INK, ":"), "tme": (INK, "-"), "conesep": (BLUE, "-"), "conesep_plus": (AMBER, "-")}
HEADLINE |= {"oracle": (GREY, "--")}
COLOURS = {"conesep": BLUE, "BTU": BLUE, "conesep_plus": AMBER, "conesep_random": GREY, "oracle": GREY}
NOTES = {"conesep_plus": " (our extension)", "conesep_random": " (control)", "oracle": " (control)"}
NOTES |= {"conesep_one_column_random": " (control)"}
MEASURES = {
    "score": "score (%)",
    "auroc": "AUROC",
    "hard_auroc": "AUROC on wrong texts",
    "purity": "purity of the clean set",
    "called_noisy": "share called noisy",
    "memorised": "share of wrong triplets memorised",
    "seconds": "seconds to train",
}


def named(label: str) -> str:
    return label.replace("the links", "the Gaussian judge").replace("the pardon", "the second opinion") + NOTES.get(
        label, ""
    )


def _dots(ax: Axes, table: pd.DataFrame, labels: Sequence[str], measure: str = "score", names: bool = True) -> None:
    """A line for each label, with a tick for each seed and a dot at their mean."""
    shown = rows(table, label=tuple(labels)).dropna(subset=measure)
    for values in (shown, shown.groupby("label", as_index=False)[measure].mean()):
        places, colours = values["label"].map(list(labels).index), [COLOURS.get(x, INK) for x in values["label"]]
        ax.scatter(values[measure], places, c=colours, marker="|" if values is shown else "o", s=22, linewidths=1)
    ax.set_yticks(range(len(labels)), [named(label) if names else "" for label in labels], fontsize=9)
    ax.set(ylim=(len(labels) - 0.5, -0.5), xlabel=MEASURES[measure], axisbelow=True)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color="#EEEEEE")


def _curve(ax: Axes, table: pd.DataFrame, x: str, label: str, colour: str, style: str = "-") -> None:
    scores = table.groupby(x)["score"]
    ax.plot(scores.mean(), color=colour, linestyle=style, marker=".", label=label)
    ax.fill_between(scores.min().index, scores.min(), scores.max(), color=colour, alpha=0.2, linewidth=0)


def headline_figure(main: pd.DataFrame) -> Figure:
    """Each band runs from the worst seed to the best."""
    parts = by_setting(rows(main, noise="mixed"))
    heavy = rows(next(iter(parts.values())), sigma=0.8).groupby("label")["score"].mean()
    title = "With SigLIP and 80% of Shoes wrong, InfoNCE scores {infonce:.0f}, ConeSep {conesep:.0f} and our extension "
    figure, axes = panels((title + "{conesep_plus:.0f}").format(**heavy), columns=len(parts))
    for ax, (name, runs) in zip(axes, parts.items(), strict=True):
        for label, look in HEADLINE.items():
            _curve(ax, rows(runs, label=label), "sigma", named(label), *look)
        ax.set(title=name, xlabel="σ, the share of wrong triplets", xticks=[0, 0.2, 0.5, 0.8])
    axes[0].set_ylabel("score (%)")
    axes[0].legend(fontsize=8)
    return figure


def main_figure(main: pd.DataFrame, title: str) -> Figure:
    parts = by_setting(main)
    figure, axes = panels(title, columns=len(NOISES), rows=len(parts), height=0.4 + 3.2 * len(parts))
    cells = [(name, runs, *noise) for name, runs in parts.items() for noise in NOISES]
    for index, (ax, (name, runs, noise, sigma)) in enumerate(zip(axes, cells, strict=True)):
        _dots(ax, rows(runs, noise=noise, sigma=sigma), METHODS, names=index % len(NOISES) == 0)
        ax.set_title(f"{name}\n{noise_name(noise, sigma)}", fontsize=9)
        ax.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    return figure


def measures_figure(table: pd.DataFrame, labels: Sequence[str], measures: Sequence[str], title: str) -> Figure:
    figure, axes = panels(title, columns=len(measures), height=1.5 + 0.25 * len(labels))
    for ax, measure in zip(axes, measures, strict=True):
        _dots(ax, table, labels, measure, names=ax is axes[0])
    return figure


def datasets_figure(table: pd.DataFrame, labels: Sequence[str], title: str) -> Figure:
    parts = by_setting(table)
    figure, axes = panels(title, columns=len(parts), height=1.7 + 0.25 * len(labels))
    for ax, (name, runs) in zip(axes, parts.items(), strict=True):
        _dots(ax, runs, labels, names=ax is axes[0])
        ax.set_title(name)
    return figure


def ranking_figure(main: pd.DataFrame, dataset: str, noise: tuple[str, float], measure: str) -> Figure:
    """The widget's view of one column of the main table."""
    chosen = rows(main, dataset=dataset, noise=noise[0], sigma=noise[1], label=tuple(METHODS))
    measured = MEASURES[measure] if chosen[measure].count() else "nothing to measure"
    title = f"{'; '.join(by_setting(chosen))}, {noise_name(*noise)}: {measured} after the last epoch"
    return measures_figure(chosen, METHODS, [measure], title)


def ablation_figure(table: pd.DataFrame, labels: Sequence[str], title: str) -> Figure:
    """Each run less the same seed's run of the first label, in a panel for each setting and noise."""
    groups = [
        (name, cell, some)
        for name, runs in by_setting(table).items()
        for cell, some in runs.groupby(["noise", "sigma"])
    ]
    figure, axes = panels(title, columns=len(groups), height=1.9 + 0.25 * len(labels))
    for ax, (name, (noise, sigma), runs) in zip(axes, groups, strict=True):
        whole = rows(runs, label=labels[0]).set_index("seed")["score"]
        changes = runs.assign(score=runs["score"] - runs["seed"].map(whole), label="without " + runs["label"])
        _dots(ax, changes, [f"without {label}" for label in labels[1:]], names=ax is axes[0])
        ax.axvline(0, color=COLOURS[labels[0]], linewidth=1)
        ax.set(title=f"{name}\n{noise_name(noise, sigma)}", xlabel="change in score")
    return figure


def sweep_figure(sweeps: pd.DataFrame, title: str) -> Figure:
    figure, axes = panels(title, columns=4, rows=2, height=5.2)
    symbols = {name: symbol for name, (symbol, _) in PEAKS.items()} | {"boundary_samples": "K", "sampler": "sampler"}
    for ax, (name, values) in zip(axes, SWEPT.items(), strict=False):
        runs = sweeps[sweeps["label"].str.startswith(f"{name} ")]
        for (rule, some), colour in zip(runs.groupby("partition"), (BLUE, INK), strict=False):
            _curve(ax, some.assign(place=some[name].map(values.index)), "place", f"{rule} rule", colour)
        ax.set_xticks(range(len(values)), map(str, values), rotation=30 if name == "sampler" else 0, fontsize=9)
        ax.set(xlabel=symbols[name], ylabel="score (%)")
        if name in PEAKS and ax is not axes[0]:
            ax.sharey(axes[0])
    axes[0].autoscale()
    axes[-1].legend(*axes[-2].get_legend_handles_labels(), loc="center", title="band: worst to best seed")
    axes[-1].set_axis_off()
    return figure


def belief_figure(belief: Tensor, kind: Tensor, title: str) -> Figure:
    """The mean of `belief` [N, 4] over the rows of each true `kind` [N]."""
    figure, axes = panels(title, columns=len(KINDS), height=3)
    for index, (ax, name) in enumerate(zip(axes, KINDS, strict=True)):
        ax.bar(KINDS, belief[kind == index].mean(0), color=list(KIND_COLOURS.values()))
        ax.set(title=f"truly {KIND_LABELS[name]}", xlabel="judged", ylim=(0, 1))
        ax.tick_params(axis="x", labelsize=8, rotation=30)
    axes[0].set_ylabel("mean posterior")
    return figure


def rivals_figure(dataset: Dataset, retrievals: dict[str, Retrieval]) -> Figure:
    """What two methods retrieve, on the query where each most outdoes the other."""
    (first, ours), (second, theirs) = ((name, each.ranks() + 1) for name, each in retrievals.items())
    rankings, ratio = [], ours / theirs
    for query in (int(ratio.argmin()), int(ratio.argmax())):
        reference, text, target = dataset.evaluation[0].triplets[query].tolist()
        for (name, retrieval), ranks in zip(retrievals.items(), (ours, theirs), strict=True):
            label, best = f"{name}: rank {ranks[query]}", retrieval.best_images(5)[query].tolist()
            rankings.append(pictures.Ranking(label, reference, dataset.texts[text], best, target))
    counts = int((ours < theirs).sum()), int((ours > theirs).sum())
    title = f"{first} ranks the target higher than {second} on {counts[0]:,} queries, and lower on {counts[1]:,}"
    return pictures.ranking_figure(dataset, rankings, title)


def strengths_figure(strengths: dict[str, Tensor], chance: float) -> Figure:
    """The singular values of one cross-covariance, under each kind of pairing."""
    figure, (ax,) = panels("How strongly texts and targets are correlated, on wardrobe with small", height=3.2)
    for (name, values), colour in zip(strengths.items(), (BLUE, AMBER, GREY), strict=True):
        ax.plot(range(1, len(values) + 1), values, ".-", color=colour, label=name)
    ax.axhline(chance, color=INK, linewidth=1, linestyle="--", label="c, the most that chance gives")
    ax.set(xlabel="direction, strongest first", ylabel="correlation of text and target", ylim=0)
    ax.legend()
    return figure


def estimates_figure(estimates: dict[str, float], truth: float) -> Figure:
    figure, (ax,) = panels(f"Three estimates of σ on wardrobe with small, where the truth is {truth:g}", height=2.8)
    bars = ax.barh(list(estimates), list(estimates.values()), color=BLUE, height=0.6)
    ax.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    ax.axvline(truth, color=INK, linewidth=1, linestyle="--")
    ax.set(xlabel="estimate of σ (the dashed line is the truth)", xlim=(0, 1), ylim=(len(estimates) - 0.5, -0.5))
    return figure
