"""The figures of lesson 01: cones, fidelity, the mixture, and what each rule keeps."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Wedge
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.noise import KINDS


def cone_figure(angles: Mapping[str, Tensor], cosines: Mapping[str, Tensor]) -> Figure:
    """Draw two sets of vectors at their `angles` [N] from one axis, beside the `cosines` [N] of unrelated pairs."""
    figure, (left, right) = panels("A network's features fill a cone, so even unrelated images are similar", columns=2)
    for (name, values), colour in zip(angles.items(), (GREY, AMBER), strict=True):
        drawn = values[:: len(values) // 40]
        drawn = drawn * (-1) ** torch.arange(len(drawn))  # an angle has no side, so we alternate
        left.plot(torch.stack([0 * drawn, drawn.sin()]), torch.stack([0 * drawn, drawn.cos()]), color=colour, lw=0.7)
        right.hist(cosines[name], bins=100, range=(-1, 1), density=True, color=colour, label=name)
    widest = float(angles["image features"].max().rad2deg())
    left.add_patch(Wedge((0, 0), 1, 90 - widest, 90 + widest, color=AMBER, alpha=0.15, linewidth=0))
    left.annotate("the mean image", (0, 0), (0, 1.1), ha="center", arrowprops={"arrowstyle": "<-", "shrinkB": 0})
    left.text(0.66, 0.85, "image\nfeatures", color=AMBER, weight="bold")
    left.text(1, -0.14, "random directions", color=GREY, weight="bold", ha="right", va="top")
    left.set(title="Each vector's angle from the mean image", aspect="equal", xlim=(-1.05, 1.1), ylim=(-0.3, 1.25))
    left.set_axis_off()
    right.set(title="Pairs drawn at random", xlabel="cosine of two unrelated vectors", ylabel="density", xlim=(-1, 1))
    right.set_xticks([-1, -0.5, 0, 0.5, 1])
    right.legend(loc="upper left")
    return figure


def fidelity_and_rules(title: str, x: Tensor, curve: Tensor, fidelity: Tensor, kept: Mapping[str, Tensor]) -> Figure:
    """Draw the fidelity `curve` over `x`, beside one batch's `fidelity` [B] and what each rule keeps of it."""
    figure, (left, right) = panels(title, columns=2)
    left.plot(x, curve, label="fidelity, held at its peak")
    left.plot(x, x**2 * (1 - x**2), "--", color=INK, linewidth=1, label="x²(1 − x²)")
    left.set(title="The fidelity curve", xlabel="similarity above the boundary", ylabel="fidelity", ylim=(0, 0.33))
    left.legend(loc="upper left")

    places = torch.arange(1, len(fidelity) + 1)
    right.bar(places, fidelity, color=GREY)
    right.axhline(float(fidelity.mean()) / 2, color=BLUE, linestyle="--", linewidth=1.3)
    for (rule, mask), colour, height in zip(kept.items(), (BLUE, AMBER), (0.31, 0.28), strict=True):
        right.scatter(places[mask], torch.full_like(fidelity[mask], height), color=colour)
        right.text(-1.3, height, f"{rule} keeps", va="center", fontsize=9)
    right.set(title="A made-up batch of ten, ω = 0.5", xlabel="triplet, in order of similarity", ylabel="fidelity")
    right.set(xticks=places.tolist(), xlim=(-1.5, None), ylim=(0, 0.33))
    return figure


def batch_figure(kind: Tensor, similarity: Tensor, boundary: float, kept: Tensor, setting: str) -> Figure:
    """Place each triplet of a batch by its similarity and its true kind, and fill those that are `kept`: [B] each."""
    right = int(kept[kind == 0].sum())
    figure, (axes,) = panels(
        f"GFQ keeps {kept.sum()} of {len(kept)} triplets, and {right} of those are clean\n{setting}"
    )
    height = kind + 0.7 * (torch.arange(len(kind)) * 0.618 % 1 - 0.5)  # spread out, so that no dot hides another
    colours = [KIND_COLOURS[KINDS[index]] for index in kind.tolist()]
    faces = [colour if keep else "white" for colour, keep in zip(colours, kept.tolist(), strict=True)]
    axes.scatter(similarity, height, s=28, facecolors=faces, edgecolors=colours)
    axes.set_yticks(range(len(KINDS)), [KIND_LABELS[name] for name in KINDS])
    axes.set(xlabel="similarity of query and labelled target", xlim=(-1, 1), ylim=(3.6, -0.6))
    key = [
        Line2D([], [], marker="o", linestyle="", color=GREY, label="kept"),
        Line2D([], [], marker="o", linestyle="", color=GREY, markerfacecolor="white", label="called noisy"),
        axes.axvline(boundary, color=BLUE, linestyle="--", linewidth=1.3, label="boundary 𝔹"),
    ]
    axes.legend(handles=key, loc="upper left")
    return figure


def kept_sets(title: str, kinds: Mapping[str, Tensor], kept: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """For each training set, whose true `kinds` are [N], draw what each rule's clean set [N] is really made of."""
    figure, axes = panels(title, columns=len(kept))
    for panel, (name, selections) in zip(axes, kept.items(), strict=True):
        counts = torch.stack([kinds[name][mask].bincount(minlength=len(KINDS)) for mask in selections.values()])
        for index, kind in enumerate(KINDS):
            start = counts[:, :index].sum(1)
            panel.barh(
                list(selections), counts[:, index], left=start, color=KIND_COLOURS[kind], label=KIND_LABELS[kind]
            )
        for row, (clean, total) in enumerate(zip(counts[:, 0].tolist(), counts.sum(1).tolist(), strict=True)):
            panel.text(0, row, f" {clean / total:.0%} pure", va="center", color="white", weight="bold", fontsize=9)
        panel.axvline(int((kinds[name] == 0).sum()), color=INK, linestyle=":", lw=1, label="number of clean triplets")
        panel.set(title=name, xlabel="triplets kept", xlim=(0, 1.02 * len(kinds[name])))
        panel.invert_yaxis()
        panel.tick_params(labelleft=panel is axes[0])
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


def mixture_figure(losses: Tensor, is_clean: Tensor, grid: Tensor, densities: Tensor, setting: str) -> Figure:
    """Draw the `losses` [N] under two weighted Gaussians, whose `densities` [points, 2] follow `grid` [points]."""
    figure, (axes,) = panels(f"EM finds the hump of the clean triplets without being told which they are\n{setting}")
    groups = [losses[is_clean].numpy(), losses[~is_clean].numpy()]
    colours = [KIND_COLOURS["clean"], KIND_COLOURS["text"]]
    axes.hist(groups, bins=100, density=True, stacked=True, color=colours, alpha=0.6, label=["clean", "wrong"])
    axes.plot(grid, densities[:, 0], color=INK, linewidth=1.3, label="low Gaussian")
    axes.plot(grid, densities[:, 1], "--", color=INK, linewidth=1.3, label="high Gaussian")
    axes.set(xlabel="InfoNCE loss of a triplet", ylabel="density")
    axes.legend()
    return figure
