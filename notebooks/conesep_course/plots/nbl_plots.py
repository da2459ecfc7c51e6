"""The figures of lesson 02. A `setting` names the data, backbone and epoch, as the second line of a title."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from conesep_course.plots.pictures import Ranking, ranking_figure
from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.datasets import Dataset
from conesep_lib.nbl import BAND
from conesep_lib.noise import KINDS

COSINE_BINS = np.linspace(-1, 1, 101).tolist()
VECTOR_COLOURS = {"Fc": BLUE, "Fneg": AMBER, "random images": GREY}


def pull_figure(
    belief: Tensor, in_theory: Mapping[str, Tensor], measured: Mapping[str, Tensor], kind: Tensor, setting: str = ""
) -> Figure:
    """Each loss's pull against `belief` [n], which is p_ii, and its pull on real triplets [N] of each `kind` [N]."""
    title = "InfoNCE pulls hardest on the wrong triplets, and L_robust almost ignores them"
    figure, (left, right) = panels(f"{title}\n{setting}".strip(), columns=2, height=3.9)
    for (loss, pull), colour in zip(in_theory.items(), (INK, BLUE), strict=True):
        left.plot(belief, pull, color=colour, label=loss)
    left.set(
        xlabel="$p_{ii}$, probability of the labelled target",
        ylabel="pull",
        title="In theory, with equally likely other targets",
    )
    left.legend()
    means = {
        KIND_LABELS[name]: [float(pull[kind == index].mean()) for pull in measured.values()]
        for index, name in enumerate(KINDS)
    }
    _grouped_bars(right, list(measured), means, [KIND_COLOURS[name] for name in KINDS], "{:.2f}")
    right.set(xlabel="loss", ylabel="mean pull", ylim=(0, 1.1), title="Measured on training batches")
    right.legend()
    return figure


def guess_figure(outcomes: Mapping[str, Mapping[str, float]], setting: str = "") -> Figure:
    """For a wrong target and then for hard noise, the share of guesses with each outcome."""
    title = "A guessed target seldom fits, and under hard noise it can repeat the mistake"
    figure, (axes,) = panels(f"{title}\n{setting}".strip(), height=3.4)
    shares = {noise: [100 * share for share in outcome.values()] for noise, outcome in outcomes.items()}
    groups = list(next(iter(outcomes.values())))
    _grouped_bars(axes, groups, shares, [KIND_COLOURS["target"], KIND_COLOURS["text"]], "{:.0f}%")
    axes.set(
        xlabel="the model's guess: the most probable image in the batch",
        ylabel="share of wrong triplets (%)",
        ylim=(0, 100),
    )
    axes.legend(loc="upper left")
    return figure


def ablation_figure(runs: Mapping[str, Mapping[str, Tensor]], setting: str = "") -> Figure:
    """A column for each run, from its cosines of Fneg with "query" [Q], "own" target [Q] and "other" targets [Q]."""
    title = "L_intra turns the anchor away from its query; L_inter draws it towards all targets"
    figure, axes = panels(f"{title}\n{setting}".strip(), columns=len(runs), rows=2, height=5)
    for top, bottom, (name, cosines) in zip(axes[: len(runs)], axes[len(runs) :], runs.items(), strict=True):
        _histogram(top, cosines["query"], INK)
        _histogram(bottom, cosines["other"], GREY, "another target")
        _histogram(bottom, cosines["own"], BLUE, "its own target")
        top.set(title=name, xlabel="s(Fc, Fneg)")
        bottom.set(xlabel="s(Fneg, Ft)")
    for panel in axes:
        panel.set(xlim=(-0.6, 1.05), xticks=(-0.5, 0, 0.5, 1))
    axes[0].set_ylabel("queries")
    axes[len(runs)].set_ylabel("queries")
    axes[len(runs)].margins(y=0.4)
    axes[len(runs)].legend(loc="upper left")
    return figure


def cosine_figure(stages: Mapping[str, tuple[Tensor, Tensor]], setting: str = "") -> Figure:
    """A panel for each stage of training, from s(Fc, Fneg) [Q] as it is and with the means subtracted [Q]."""
    title = "The anchor is nearly orthogonal to its query, but mostly because of constant offsets"
    figure, axes = panels(f"{title}\n{setting}".strip(), columns=len(stages))
    for panel, (stage, (plain, centred)) in zip(axes, stages.items(), strict=True):
        panel.axvspan(*BAND, color=GREY, alpha=0.4, linewidth=0, label="L_intra's band")
        _histogram(panel, plain, INK, "as they are")
        _histogram(panel, centred, AMBER, "means subtracted")
        panel.set(title=stage, xlabel="s(Fc, Fneg)", ylabel="queries", xlim=(-0.4, 1))
        panel.margins(y=0.45)
    axes[0].legend(loc="upper right")
    return figure


def claim_figure(
    history: Mapping[int, Mapping[str, Mapping[str, float]]],
    chance: Mapping[str, float],
    warmup_epochs: int,
    setting: str = "",
) -> Figure:
    """`history` holds, by epoch and for each of Fc and Fneg, the shares "keeps", "obeys" and "stays"."""
    title = "The anchor Fneg keeps the reference's appearance, but mostly obeys the text"
    figure, (left, right) = panels(f"{title}\n{setting}".strip(), columns=2, height=4.2)
    groups = {"keeps": "keeps\n(not named)", "obeys": "obeys\n(named)", "stays": "stays\n(named)"}
    epochs, end = list(history), max(history)
    last = {**history[end], "random images": chance}
    percent = {name: [100 * shares[group] for group in groups] for name, shares in last.items()}
    _grouped_bars(left, list(groups.values()), percent, [VECTOR_COLOURS[name] for name in last], "{:.0f}")
    left.set(xlabel="attribute of a retrieved image", ylabel="share (%)", ylim=(0, 105), title=f"After epoch {end}")
    left.legend(ncols=3, loc="upper center", columnspacing=1)

    right.axvspan(0, warmup_epochs, color=GREY, alpha=0.2, linewidth=0, label="warm-up")
    for name in history[end]:
        obeys = [100 * shares[name]["obeys"] for shares in history.values()]
        right.plot(epochs, obeys, marker=".", color=VECTOR_COLOURS[name], label=name)
    right.axhline(100 * chance["obeys"], color=GREY, linestyle=":", label="random images")
    right.set(xlabel="epoch", ylabel="obeys the text (%)", xlim=(0, end + 0.5), ylim=(0, 105))
    right.set(title="During training", xticks=range(0, end + 1, 5))
    right.legend(ncols=2, loc="upper right")
    return figure


def side_by_side(dataset: Dataset, searches: Sequence[tuple[int, str, Tensor, Tensor]], title: str) -> Figure:
    """Two rows for each search: its reference, its text, and the images [k] that Fc and that Fneg retrieve."""
    rankings = [  # half of a pasted emoji is not a character, and matplotlib refuses it
        Ranking(f"with {name}", reference, text.encode(errors="replace").decode(), found.tolist())
        for reference, text, by_query, by_negative in searches
        for name, found in (("Fc", by_query), ("Fneg", by_negative))
    ]
    return ranking_figure(dataset, rankings, title)


def _histogram(axes: Axes, values: Tensor, colour: str, label: str | None = None) -> None:
    axes.hist(values.numpy(), COSINE_BINS, histtype="stepfilled", color=colour, alpha=0.75, label=label)


def _grouped_bars(
    axes: Axes, groups: list[str], heights: Mapping[str, list[float]], colours: list[str], number_format: str
) -> None:
    width = 0.8 / len(heights)
    for index, ((label, values), colour) in enumerate(zip(heights.items(), colours, strict=True)):
        positions = np.arange(len(groups)) + (index + 0.5) * width - 0.4
        axes.bar_label(axes.bar(positions, values, width, color=colour, label=label), fmt=number_format, fontsize=8)
    axes.set_xticks(range(len(groups)), groups)
