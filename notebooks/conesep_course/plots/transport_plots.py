"""The figures of lesson 03: transport plans, and how Sinkhorn's algorithm reaches them.

A `setting` names the data, backbone and epoch, as the second line of a title.
"""

from collections.abc import Callable

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import NullLocator, PercentFormatter
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, panels
from conesep_lib.sinkhorn import Transport

DESTINATIONS = {"own target": BLUE, "other targets": "#C9CED6", "own anchor": AMBER, "other anchors": "#55595F"}
CLAIMED_ITERATIONS = (10, 20)


def bakeries(grid: Tensor, curves: dict[float, Tensor], plan_at: Callable[[float], Tensor]) -> Figure:
    """The objective over t for each ε, and the best plan at the least ε and at the largest."""
    figure, (left, *plans) = panels(
        "Entropy gives the objective a smooth minimum, and spreads the plan over all routes", 3
    )
    left.get_gridspec().set_width_ratios([2, 1, 1])  # type: ignore[union-attr]
    for epsilon, curve in curves.items():
        (line,) = left.plot(grid, curve)
        left.plot(grid[curve.argmin()], curve.min(), "o", color=line.get_color())
        left.text(0.51, float(curve[-1]), f"ε = {epsilon:g}", color=line.get_color(), va="center")
    left.set(
        xlabel="t, the mass from bakery 1 to café 1", ylabel="objective (the dot is its minimum)", xlim=(-0.02, 0.6)
    )
    for axes, epsilon in zip(plans, (min(curves), max(curves)), strict=True):
        _bakery_table(axes, plan_at(float(grid[curves[epsilon].argmin()])), f"best plan at ε = {epsilon:g}")
    return figure


def scaling_steps(stages: dict[str, Tensor]) -> Figure:
    """2 × 2 matrices, each with its row and column sums."""
    figure, all_axes = panels(
        "Scaling the rows and the columns in turn brings all four sums to 0.5", len(stages), height=2.8
    )
    for axes, (name, matrix) in zip(all_axes, stages.items(), strict=True):
        _bakery_table(axes, matrix, name)
        for index in range(2):
            for x, y, total in ((1.9, index, matrix[index].sum()), (index, 1.8, matrix[:, index].sum())):
                weight = "bold" if abs(total - 0.5) < 0.002 else "normal"
                axes.text(x, y, f"{total:.3f}", ha="center", va="center", weight=weight)
        axes.text(1.9, 1.8, "sums", ha="center", va="center", color=GREY)
        axes.set(xlim=(-0.5, 2.3), ylim=(2.1, -0.5))
    return figure


def underflow(epsilons: Tensor, zero_share: Tensor, on_kernel: Tensor, in_logs: Tensor) -> Figure:
    """The share of G that is zero, and the total cost of each solver's plan, all of shape [ε]."""
    figure, (left, right) = panels("As ε shrinks the kernel underflows, and only the log-domain solver still works", 2)
    left.plot(epsilons, zero_share, "o-", color=INK)
    left.set(ylabel="entries of G that are zero in float32")
    left.yaxis.set_major_formatter(PercentFormatter(1))
    right.plot(epsilons, in_logs, color=BLUE, label="log-domain solver")
    right.plot(epsilons, on_kernel, "o", color=AMBER, label="kernel solver")
    failed = on_kernel.isnan()
    right.plot(epsilons[failed], in_logs[failed], "x", color=INK, markersize=8, label="kernel solver: NaN")
    right.set(ylabel="the plan's total cost ⟨P, C⟩")
    right.legend()
    for axes in (left, right):
        axes.set(xscale="log", xlabel="ε")
    return figure


def masked_cost(cost: Tensor, forbidden: Tensor, clean: Tensor, setting: str = "") -> Figure:
    """A [B, 2B] cost, whose clean rows come first."""
    title = "The cost matrix: the mask (×) forbids one route for each query"
    figure, (axes,) = panels(f"{title}\n{setting}".strip(), height=4.4)
    figure.colorbar(_routes(axes, cost, forbidden, clean, "Blues_r"), label="cost, 1 − cosine")
    return figure


def convergence(
    errors: dict[float, Tensor], epsilons: list[float], needed: dict[float, Tensor], setting: str = ""
) -> Figure:
    """One batch's error by iteration for each ε, and for each error limit the iterations needed [ε, batch]."""
    title = "Twenty iterations reach an error of 1% at ε = 0.05, but not at ε = 0.01"
    figure, (left, right) = panels(f"{title}\n{setting}".strip(), 2, height=3.8)
    left.axvspan(*CLAIMED_ITERATIONS, color=GREY, alpha=0.2, linewidth=0)
    for epsilon, history in errors.items():
        left.plot(range(1, len(history) + 1), history, label=f"ε = {epsilon:g}")
    left.set(xlabel="iteration", ylabel="error in the row sums", yscale="log", ylim=(1e-5, 1), title="One batch")
    left.legend(loc="upper right", ncols=2)

    right.axhspan(*CLAIMED_ITERATIONS, color=GREY, alpha=0.2, linewidth=0, label="the paper's 10 to 20")
    for (limit, counts), marker in zip(needed.items(), ("o-", "s--"), strict=True):
        median = counts.median(1).values
        spread = torch.stack([median - counts.amin(1), counts.amax(1) - median])
        right.errorbar(
            epsilons, median, spread, fmt=marker, color=INK, markersize=4, lw=1, label=f"to {100 * limit:g}%"
        )
    right.set(xscale="log", yscale="log", xlabel="ε", ylabel="iterations needed", title="Median and range over batches")
    right.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    right.xaxis.set_minor_locator(NullLocator())
    right.legend()
    return figure


def plan_and_rows(result: Transport, forbidden: Tensor, clean: Tensor, epsilon: float, setting: str = "") -> Figure:
    """A [B, 2B] plan, whose clean rows come first, beside its row sums."""
    count = len(result.errors)
    title = f"The plan at ε = {epsilon:.3f} after iteration {count}: its error is {float(result.errors[-1]):.2%}"
    figure, (left, right) = panels(f"{title}\n{setting}".strip(), 2, height=4)
    left.get_gridspec().set_width_ratios([4, 1])  # type: ignore[union-attr]
    shares = result.plan * len(clean)
    image = _routes(left, shares, forbidden, clean, "Blues")
    image.set_clim(0, 0.5)
    figure.colorbar(image, label="mass × B")
    right.barh(range(len(clean)), shares.sum(1), color=GREY)
    right.axvline(1, color=INK, linewidth=1)
    right.set(xlabel="row sum × B", ylabel="query", yticks=[], ylim=left.get_ylim())
    right.set_xlim(0, max(2, float(shares.sum(1).max())))
    return figure


def mass(
    shares: dict[str, Tensor], noisy_shares: Tensor, on_anchors: dict[str, list[float]], setting: str = ""
) -> Figure:
    """Each group's mass by destination [4], and the anchors' total as more of the batch is called noisy."""
    title = "The transport plan gives the anchors half of the mass, however much noise there is"
    figure, (left, right) = panels(f"{title}\n{setting}".strip(), 2, height=4.1)
    left.get_gridspec().set_width_ratios([3, 2])  # type: ignore[union-attr]
    table = torch.stack(list(shares.values()))  # [groups, 4]
    starts = table.cumsum(1) - table
    for index, (name, colour) in enumerate(DESTINATIONS.items()):
        bars = left.barh(list(shares), table[:, index], left=starts[:, index], color=colour, label=name)
        labels = [f"{share:.0%}" if share > 0.06 else "" for share in table[:, index].tolist()]
        left.bar_label(bars, labels, label_type="center", color="white" if index in (0, 3) else INK)
    left.set(xlabel="mean share of a query's mass", ylabel="kind of query, and method", xlim=(0, 1))
    left.invert_yaxis()
    left.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    for (name, totals), style in zip(on_anchors.items(), ("s--", "o-"), strict=True):
        right.plot(noisy_shares, totals, style, color=INK if style == "o-" else GREY, label=name)
    right.set(xlabel="share of the batch called noisy", ylabel="mass on all the anchors", ylim=(0, 1))
    right.legend(loc="upper left")
    for axis in (left.xaxis, right.xaxis, right.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def _bakery_table(axes: Axes, matrix: Tensor, title: str) -> None:
    axes.imshow(matrix, cmap="Blues", vmin=0, vmax=0.5)
    for row, values in enumerate(matrix.tolist()):
        for column, value in enumerate(values):
            axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.3 else INK)
    axes.set_xticks([0, 1], ["1", "2"])
    axes.set_yticks([0, 1], ["1", "2"])
    axes.set(title=title, xlabel="café", ylabel="bakery")


def _routes(axes: Axes, values: Tensor, forbidden: Tensor, clean: Tensor, colours: str) -> AxesImage:
    size, trusted = len(clean), int(clean.sum())
    image = axes.imshow(values, cmap=colours, aspect="auto", interpolation="nearest")
    rows, columns = forbidden.nonzero().T
    axes.plot(columns, rows, "X", color=AMBER, markeredgecolor=INK, markeredgewidth=0.5, markersize=8)
    axes.axvline(size - 0.5, color=INK, linewidth=1)
    axes.axhline(trusted - 0.5, color=INK, linewidth=1)
    axes.set_xticks([(size - 1) / 2, (3 * size - 1) / 2], [f"targets 1 to {size}", f"anchors 1 to {size}"])
    axes.set_yticks([(trusted - 1) / 2, (trusted + size - 1) / 2], ["clean", "noisy"], rotation=90, va="center")
    axes.tick_params(length=0)
    axes.set(xlabel="destination (× is forbidden)", ylabel=f"queries 1 to {size}")
    return image
