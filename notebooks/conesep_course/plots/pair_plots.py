"""The figures of lesson 07."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from PIL.Image import Image
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, panels

CLEAN, WRONG = KIND_COLOURS["clean"], KIND_COLOURS["text"]


def pairs_figure(pictures: Sequence[Image], captions: Sequence[str], in_common: Sequence[int]) -> Figure:
    figure, axes = panels("A caption can fit its image wholly, partly or not at all", columns=len(pictures), height=2.7)
    for ax, image, caption, count in zip(axes, pictures, captions, in_common, strict=True):
        ax.imshow(image)
        ax.set(xlabel=textwrap.fill(caption, 22), xticks=[], yticks=[], frame_on=False)
        ax.set_title(f"{count} of 3 attributes fit", color=CLEAN if count == 3 else WRONG)
    return figure


def memorising_figure(history: pd.DataFrame) -> Figure:
    """A row for each epoch, with the columns clean and wrong, which are mean losses, and recall."""
    best = history["recall"].idxmax()
    peak, end = history["recall"][best], history["recall"].iloc[-1]
    title = f"Trained with InfoNCE, recall peaks at {peak:.0f}% in epoch {best}, and ends at {end:.0f}%"
    figure, (losses, recall) = panels(title, columns=2, height=3.2)
    losses.plot(history["clean"], color=CLEAN, label="clean pairs")
    losses.plot(history["wrong"], color=WRONG, label="wrong pairs")
    losses.set(xlabel="epoch", ylabel="mean loss", ylim=0, xticks=history.index[1::2])
    losses.legend()
    recall.plot(history["recall"], color=BLUE)
    recall.set(xlabel="epoch", ylabel="R@1 on clean test pairs (%)", xticks=history.index[1::2])
    return figure


def mixture_figure(losses: Tensor, is_clean: Tensor, selected: Tensor, epoch: int) -> Figure:
    """Draw the pairs' `losses` [N] after `epoch`, and where the mixture cuts them. The masks are [N] too."""
    title = (
        f"After epoch {epoch}, the mixture selects {selected.float().mean():.0%} of the pairs, "
        f"and {(is_clean & selected).sum() / selected.sum().clamp_min(1):.0%} of those are clean"
    )
    figure, (ax,) = panels(title, height=3.2)
    groups = [losses[is_clean].numpy(), losses[~is_clean].numpy()]
    ax.hist(groups, 50, stacked=True, color=[CLEAN, WRONG], alpha=0.6, label=["clean", "wrong"])
    if selected.any():
        ax.axvline(float(losses[selected].max()), color=INK, linestyle="--", label="largest selected loss")
    ax.set(xlabel="loss of a pair", ylabel="pairs")
    ax.legend()
    return figure


def race_figure(runs: pd.DataFrame, title: str) -> Figure:
    """A row for each method and seed, and a column for each direction. A tick is a seed, and a dot their mean."""
    figure, axes = panels(title, columns=runs.shape[1], height=3.8)
    names = list(runs.index.unique(0))
    axes[1].sharex(axes[0])
    for ax, direction in zip(axes, runs, strict=True):
        for place, name in enumerate(names):
            values = runs.loc[name, direction]
            colour = GREY if "oracle" in name else AMBER if "fixed" in name else BLUE
            ax.scatter(values, [place] * len(values), marker="|", color=colour)
            ax.scatter(values.mean(), place, color=colour, s=22)
        ax.set_yticks(range(len(names)), names if ax is axes[0] else [""] * len(names))
        ax.set(title=direction, xlabel="R@1 (%)", ylim=(len(names) - 0.5, -0.5), axisbelow=True)
        ax.grid(axis="y", color="#EEEEEE")
    return figure
