"""The figures of lessons 05 and 08 and of the README. Each shows every seed, or their range."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_course.studies.claims import by_setting
from conesep_lib.noise import KINDS
from conesep_lib.studies.plans import SEEDS
from conesep_lib.studies.tables import noise_name, rows

RIVALS = ["sprc", "robust", "small_loss", "tme", "habit", "intent"]
READINGS = ["conesep", "conesep_one_column", "conesep_release"]
METHODS = ["infonce", "infonce_early", *RIVALS, *READINGS, "conesep_plus", "conesep_random", "oracle"]
HEADLINE = {  # the colour and the style of each line
    "infonce": (INK, ":"),
    "tme": (INK, "--"),
    "robust": (GREY, "-"),
    "conesep": (BLUE, "-"),
    "conesep_plus": (AMBER, "-"),
}
COLOURS = {"conesep": BLUE, "conesep_plus": AMBER, "conesep_random": GREY, "oracle": GREY}
NAMES = {  # where a reader needs more than the label that the tables store
    "infonce_early": "infonce_early (stops early)",
    "conesep_plus": "conesep_plus (our extension)",
    "conesep_random": "conesep_random (control)",
    "oracle": "oracle (control)",
    "the links": "the Gaussian judge",
    "the pardon": "the second opinion",
}
MEASURES = {
    "score": "score (%)",
    "auroc": "AUROC",
    "hard_auroc": "AUROC on wrong texts",
    "purity": "purity of the clean set",
    "called_noisy": "share called noisy",
    "memorised": "share of wrong triplets memorised",
}


def named(label: str) -> str:
    return NAMES.get(label, label)


def _dots(ax: Axes, table: pd.DataFrame, labels: Sequence[str], measure: str = "score", names: bool = True) -> None:
    """Draw a line for each label, with a tick for each seed that all the labels share, and a dot at their mean."""
    by_seed = rows(table, label=tuple(labels)).pivot(index="seed", columns="label", values=measure)
    for label, values in by_seed.dropna(axis="columns", how="all").dropna().items():
        place = list(labels).index(label)
        colour = COLOURS.get(label, INK)
        ax.scatter(values, [place] * len(values), c=colour, marker="|", s=22, linewidths=1)
        ax.scatter(values.mean(), place, c=colour, s=22)
    ax.set_yticks(range(len(labels)), [named(label) if names else "" for label in labels], fontsize=9)
    ax.set(ylim=(len(labels) - 0.5, -0.5), xlabel=MEASURES[measure], axisbelow=True)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color="#EEEEEE")


def headline_figure(main: pd.DataFrame) -> Figure:
    """Draw the score against σ. Each band runs from the worst of three seeds to the best."""
    parts = by_setting(rows(main, noise="mixed", seed=SEEDS))
    figure, axes = panels("How each method's score falls as more of the triplets are wrong", columns=len(parts))
    for ax, (name, runs) in zip(axes, parts.items(), strict=True):
        for label, (colour, style) in HEADLINE.items():
            scores = rows(runs, label=label).groupby("sigma")["score"]
            ax.plot(scores.mean(), color=colour, linestyle=style, marker=".", label=named(label))
            ax.fill_between(scores.min().index, scores.min(), scores.max(), color=colour, alpha=0.2, linewidth=0)
        ax.set(title=name, xlabel="σ, the share of wrong triplets", xticks=[0, 0.2, 0.5, 0.8])
    axes[0].set_ylabel("score (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(HEADLINE))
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


def column_figure(runs: pd.DataFrame, noise: tuple[str, float], measure: str) -> Figure:
    """Draw one column of one setting's main table, for the explorer. It lists the methods that have this measure."""
    chosen = rows(runs, noise=noise[0], sigma=noise[1])
    (setting,) = by_setting(chosen)
    measured = set(chosen.dropna(subset=measure)["label"])
    where = f"{setting}, {noise_name(*noise)}"
    if not measured:
        figure, (ax,) = panels(f"{where}: no triplet is wrong, so there is no {MEASURES[measure]}", height=1)
        ax.set_axis_off()
        return figure
    labels = [label for label in METHODS if label in measured]
    return measures_figure(chosen, labels, [measure], f"{where}: {MEASURES[measure]} after the last epoch")


def ablation_figure(table: pd.DataFrame, labels: Sequence[str], title: str, prefix: str = "without ") -> Figure:
    """Draw each run less the same seed's run of the first label, in a panel for each setting and noise."""
    groups = [
        (name, cell, some)
        for name, runs in by_setting(table).items()
        for cell, some in runs.groupby(["noise", "sigma"])
    ]
    figure, axes = panels(title, columns=len(groups), height=1.9 + 0.25 * len(labels))
    shown = {label: prefix + named(label) for label in labels[1:]}
    for ax, (name, (noise, sigma), runs) in zip(axes, groups, strict=True):
        whole = rows(runs, label=labels[0]).set_index("seed")["score"]
        changes = runs.assign(score=runs["score"] - runs["seed"].map(whole), label=runs["label"].map(shown))
        _dots(ax, changes, list(shown.values()), names=ax is axes[0])
        ax.axvline(0, color=COLOURS[labels[0]], linewidth=1)
        ax.set(title=f"{name}\n{noise_name(noise, sigma)}", xlabel="change in score")
    return figure


def belief_figure(belief: Tensor, kind: Tensor, title: str) -> Figure:
    """Draw the mean of `belief` [N, 4] over the rows of each true `kind` [N]."""
    figure, axes = panels(title, columns=len(KINDS), height=3)
    for index, (ax, name) in enumerate(zip(axes, KINDS, strict=True)):
        ax.bar(KINDS, belief[kind == index].mean(0), color=list(KIND_COLOURS.values()))
        ax.set(title=f"truly {KIND_LABELS[name]}", xlabel="judged", ylim=(0, 1))
        ax.tick_params(axis="x", labelsize=8, rotation=30)
    axes[0].set_ylabel("mean posterior")
    return figure


def strengths_figure(strengths: dict[str, Tensor], chance: float) -> Figure:
    """Draw the singular values of one cross-covariance, under each kind of pairing."""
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
