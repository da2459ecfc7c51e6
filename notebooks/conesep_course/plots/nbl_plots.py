"""The figures of lesson 02. A `setting` names the data, backbone and epoch, as the second line of a title."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from conesep_course.plots.style import BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.noise import KINDS

Shares = Mapping[str, float]  # "keeps" and "obeys"


def pull_figure(
    belief: Tensor, in_theory: Mapping[str, Tensor], measured: Mapping[str, Tensor], kinds: Tensor, setting: str
) -> Figure:
    """Draw each loss's pull against `belief` [n], which is p_ii, and its pull [N] on real triplets of `kinds` [N]."""
    title = "InfoNCE pulls hardest on the wrong triplets, and L_robust on the clean ones"
    figure, (left, right) = panels(f"{title}\n{setting}", columns=2, height=3.9)
    for (loss, pull), colour in zip(in_theory.items(), (INK, BLUE), strict=True):
        left.plot(belief, pull, color=colour, label=loss)
    left.set(xlabel="$p_{ii}$, probability of the labelled target", ylabel="pull")
    left.set_title("In theory, with equally likely other targets")
    left.legend()
    for index, kind in enumerate(KINDS):
        places = np.arange(len(measured)) + 0.2 * index - 0.3
        means = [float(pull[kinds == index].mean()) for pull in measured.values()]
        bars = right.bar(places, means, 0.2, color=KIND_COLOURS[kind], label=KIND_LABELS[kind])
        right.bar_label(bars, fmt="{:.2f}", fontsize=8)
    right.set_xticks(range(len(measured)), list(measured))
    right.set(xlabel="loss", ylabel="mean pull", ylim=(0, 1.1), title="Measured on training batches")
    right.legend()
    return figure


def claim_figure(history: Mapping[str, list[Shares]], chance: Shares, warmup_epochs: int, setting: str) -> Figure:
    """Draw the shares of Fc and of Fneg after each epoch, beside those of random images."""
    title = "The anchor Fneg obeys the text and loses the reference's appearance"
    figure, axes = panels(f"{title}\n{setting}", columns=2, height=3.9)
    meanings = {"keeps": "keeps what the text does not name", "obeys": "obeys the text in what it names"}
    for ax, (share, meaning) in zip(axes, meanings.items(), strict=True):
        ax.axvspan(0, warmup_epochs, color=GREY, alpha=0.2, linewidth=0, label="warm-up")
        for vector, epochs in history.items():
            ax.plot(range(1, len(epochs) + 1), [epoch[share] for epoch in epochs], marker=".", label=vector)
        ax.axhline(chance[share], color=GREY, linestyle=":", label="random images")
        ax.set(title=meaning, xlabel="epoch", ylabel="attributes of the retrieved images", xlim=0, ylim=(0, 1))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    axes[1].legend(loc="center right")
    return figure
