"""The figures of lesson 01: cones, the boundary, fidelity, and what each rule keeps."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, WIDTH, panels
from conesep_lib.datasets import Dataset
from conesep_lib.noise import KINDS

SAMPLER_STYLES = {
    "gaussian": (BLUE, "o-"),
    "uniform": (INK, "^:"),
    "laplace": (GREY, "s--"),
    "empirical": (AMBER, "D-"),
}
SHOWN = 3  # triplets under the widget's plot


def cosine_histograms(title: str, groups: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """A panel for each group, holding a histogram for each of its named sets of cosines."""
    figure, axes = panels(title, columns=len(groups), height=3.3)
    for axis, (heading, cosines) in zip(axes, groups.items(), strict=True):
        for (label, values), colour in zip(cosines.items(), (GREY, AMBER, BLUE, INK), strict=False):
            density, edges = np.histogram(values.numpy(), bins=80, range=(-1, 1), density=True)
            axis.stairs(density, edges, fill=True, color=colour, alpha=0.6, label=label)
        axis.axvline(0, color=INK, linewidth=0.6)
        axis.set(title=heading, xlabel="cosine of two unrelated vectors", ylabel="density", xlim=(-1, 1))
        axis.set_xticks([-1, -0.5, 0, 0.5, 1])
        axis.legend(loc="upper left")
    return figure


def fidelity_and_rules(
    title: str, x: Tensor, curves: Mapping[str, Tensor], fidelity: Tensor, kept: Mapping[str, Tensor]
) -> Figure:
    """Left, fidelity curves over `x`. Right, one batch's `fidelity` [B] and what each rule keeps of it."""
    figure, (left, right) = panels(title, columns=2, height=3.7)
    for (label, values), colour, line in zip(curves.items(), (BLUE, INK, GREY), ("-", "--", ":"), strict=True):
        left.plot(x, values, line, color=colour, label=label)
    left.axhline(0.5, color=AMBER, label="ω = 0.5, read literally")
    left.set(title="The fidelity curve", xlabel="similarity above the boundary", ylabel="fidelity", ylim=(-0.18, 0.55))
    left.legend(loc="upper left", bbox_to_anchor=(0, 0.92))

    places = torch.arange(1, len(fidelity) + 1)
    right.bar(places, fidelity, color=GREY)
    for row, ((rule, mask), colour, marker) in enumerate(zip(kept.items(), (BLUE, AMBER), "oD", strict=True)):
        height = 0.31 - 0.03 * row
        right.scatter(places[mask], torch.full((int(mask.sum()),), height), color=colour, marker=marker)
        right.text(-0.7, height, f"{rule} rule keeps", color=INK, va="center", fontsize=9)
    right.set(title="A made-up batch of ten, ω = 0.5", xlabel="triplet, in order of similarity", ylabel="fidelity")
    right.set(xticks=places.tolist(), yticks=np.arange(0, 0.26, 0.05), xlim=(-0.9, None), ylim=(0, 0.33))
    return figure


def sampler_study(title: str, study: pd.DataFrame) -> Figure:
    """`study` is indexed by sampler and K."""
    figure, axes = panels(title, columns=2, rows=2, height=5.8)
    views = {
        "boundary": ("The boundary, ± one standard deviation", "boundary 𝔹"),
        "share purity": ("Purity under the share rule", "purity"),
        "threshold purity": ("Purity under the threshold rule", "purity"),
        "threshold retention": ("Retention under the threshold rule", "retention"),
    }
    for axis, (column, (heading, label)) in zip(axes, views.items(), strict=True):
        for place, (sampler, (colour, line)) in enumerate(SAMPLER_STYLES.items()):
            rows = study.loc[sampler]
            apart = rows.index * 1.07 ** (place - 1.5)  # so that equal results do not hide each other
            spread = rows["spread"] if column == "boundary" else None
            axis.errorbar(apart, rows[column], spread, fmt=line, color=colour, lw=1.3, ms=4, label=sampler)
        axis.set_xscale("log")
        axis.set_xticks(rows.index, [str(count) for count in rows.index])
        axis.minorticks_off()
        axis.set(title=heading, xlabel="random triplets, K", ylabel=label)
    lowest = study[list(views)[1:]].min(axis=None)
    for axis in axes[1:]:
        axis.set_ylim(min(0.65, lowest - 0.1), 1)
    axes[1].legend(loc="lower center", ncols=2)
    return figure


def clean_against_noisy(title: str, original: Tensor, corrupted: Tensor, kind: Tensor, boundary: float) -> Figure:
    """Two-dimensional histograms of each wrong triplet's similarity before and after it was corrupted."""
    figure, axes = panels(title, columns=3, height=4.4)
    both = torch.cat([original, corrupted])
    limits = (float(both.min()), float(both.max()))
    for axis, name in zip(axes, KINDS[1:], strict=True):
        rows = kind == KINDS.index(name)
        shades = LinearSegmentedColormap.from_list(name, ["white", KIND_COLOURS[name], INK])
        *_, cells = axis.hist2d(
            original[rows].numpy(), corrupted[rows].numpy(), bins=24, range=[limits, limits], cmap=shades
        )
        figure.colorbar(cells, ax=axis, location="bottom", label="triplets", shrink=0.8)
        axis.plot(limits, limits, color=GREY, linewidth=1, label="no change")
        axis.axhline(boundary, color=BLUE, linestyle="--", linewidth=1, label="boundary 𝔹")
        axis.axvline(boundary, color=BLUE, linestyle="--", linewidth=1)
        axis.set(title=KIND_LABELS[name], xlabel="similarity before corruption", ylabel="similarity after")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def crossings(
    dataset: Dataset,
    triplets: Tensor,
    kind: Tensor,
    similarity: Tensor,
    boundary: float,
    kept: Tensor,
    before: Tensor,
    setting: str = "",
) -> Figure:
    """One batch by similarity and true kind. Triplets on which `kept` and `before` differ are ringed."""
    crossed, right = kept != before, int((kept & (kind == 0)).sum())
    figure = Figure(figsize=(WIDTH, 5.2))  # laid out by hand, which halves the time of a redraw
    title = f"GFQ keeps {kept.sum()} of {len(kept)} triplets, {right} of them clean; {crossed.sum()} changed sides"
    figure.suptitle(f"{title}\n{setting}".strip())
    axis = figure.add_axes((0.15, 0.42, 0.83, 0.41))
    height = kind + 0.7 * (torch.arange(len(kind)) * 0.618 % 1 - 0.5)
    colours = [KIND_COLOURS[KINDS[index]] for index in kind.tolist()]
    faces = [colour if keep else "white" for colour, keep in zip(colours, kept.tolist(), strict=True)]
    axis.scatter(similarity, height, s=28, facecolors=faces, edgecolors=colours)
    axis.scatter(similarity[crossed], height[crossed], s=110, facecolors="none", edgecolors=INK, linewidths=0.8)
    axis.set_yticks(range(len(KINDS)), [KIND_LABELS[name] for name in KINDS])
    axis.set(xlabel="similarity of query and labelled target", xlim=(-0.85, 0.85), ylim=(3.6, -0.6))
    key = [
        Line2D([], [], marker="o", linestyle="", color=GREY, label="kept"),
        Line2D([], [], marker="o", linestyle="", color=GREY, markerfacecolor="white", label="called noisy"),
        Line2D(
            [], [], marker="o", linestyle="", color=INK, markerfacecolor="none", markersize=11, label="changed sides"
        ),
        axis.axvline(boundary, color=BLUE, linestyle="--", linewidth=1.3, label="boundary 𝔹"),
    ]
    axis.legend(handles=key, ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1))

    canvas = figure.add_axes((0.02, 0, 0.96, 0.3), xlim=(0, 3 * SHOWN), ylim=(1.62, 0), autoscale_on=False)
    canvas.set_axis_off()
    for place, row in enumerate(crossed.nonzero()[:SHOWN, 0].tolist()):
        label = f"{KIND_LABELS[KINDS[int(kind[row])]]}, now {'kept' if kept[row] else 'called noisy'}"
        _triplet(canvas, dataset, triplets[row].tolist(), 3 * place + 1.5, label, colours[row])
    return figure


def _triplet(canvas: Axes, dataset: Dataset, triplet: Sequence[int], middle: float, label: str, colour: str) -> None:
    reference, text, target = triplet
    for image, left in ((reference, middle - 1.05), (target, middle + 0.15)):
        canvas.imshow(dataset.images.open(image), extent=(left, left + 0.9, 1.1, 0.2), aspect="auto")
    canvas.text(middle, 0.12, label, ha="center", color=colour, weight="bold", fontsize=9)
    canvas.text(middle, 0.65, "→", ha="center", va="center")
    words = textwrap.fill(dataset.texts[text], 42, max_lines=3, placeholder=" …")
    canvas.text(middle, 1.15, words, ha="center", va="top", fontsize=8, parse_math=False)


def kept_sets(title: str, kinds: Mapping[str, Tensor], kept: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """For each sort of noise, what every selector's clean set [N] is really made of."""
    figure, axes = panels(title, columns=len(kept), height=3.7)
    for axis, (noise, selections) in zip(axes, kept.items(), strict=True):
        counts = torch.stack([kinds[noise][mask].bincount(minlength=len(KINDS)) for mask in selections.values()])
        for index, name in enumerate(KINDS):
            start = counts[:, :index].sum(1)
            bars = axis.barh(
                list(selections), counts[:, index], left=start, color=KIND_COLOURS[name], label=KIND_LABELS[name]
            )
            if name == "clean":
                purities = [f"{purity:.0%} pure" for purity in (counts[:, 0] / counts.sum(1)).tolist()]
                axis.bar_label(bars, purities, label_type="center", color="white", weight="bold", fontsize=9)
        axis.axvline(int((kinds[noise] == 0).sum()), color=INK, linestyle=":", lw=1, label="number of clean triplets")
        axis.set(title=f"{noise} noise", xlabel="triplets kept")
        axis.invert_yaxis()
        axis.tick_params(labelleft=axis is axes[0])
    widest = max(axis.get_xlim()[1] for axis in axes)
    for axis in axes:
        axis.set_xlim(0, 1.02 * widest)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def boundary_by_epoch(title: str, history: pd.DataFrame, warmup_epochs: int) -> Figure:
    """`history` is indexed by the number of epochs trained."""
    figure, axes = panels(title, columns=3, height=3.9)
    axes[0].fill_between(
        history.index,
        history["clean lower quartile"],
        history["clean upper quartile"],
        color=KIND_COLOURS["clean"],
        alpha=0.35,
        linewidth=0,
        label="middle half of the clean triplets",
    )
    views = {
        "boundary": ("The boundary 𝔹", "similarity"),
        "silenced": ("Clean triplets with fidelity 0", "share of the clean triplets"),
        "purity": ("Purity under the share rule", "purity"),
    }
    for axis, (column, (heading, label)) in zip(axes, views.items(), strict=True):
        axis.axvspan(0, warmup_epochs, color=GREY, alpha=0.15, linewidth=0, label="warm-up")
        for sampler in ("gaussian", "empirical"):
            colour, line = SAMPLER_STYLES[sampler]
            axis.plot(history.index, history[f"{sampler} {column}"], line, color=colour, markersize=4, label=sampler)
        axis.set(title=heading, xlabel="epochs of training", ylabel=label, xticks=history.index[::2])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
