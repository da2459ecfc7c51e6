"""The figures that explain BTU."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, INK, panels


def labels_figure(joint: Tensor, forbidden: Tensor, plan: Tensor, labels: Tensor, clean: Tensor) -> Figure:
    """The stages of BTU for a few queries; every matrix is [B, 2B]."""
    size = len(clean)
    own = labels.where(forbidden.roll(size, 1), 0).sum(1).mean()
    title = f"On average, a soft label keeps {own:.0%} of its weight on the hard label's column"
    figure, axes = panels(title, 2, 2, height=5.2)
    figure.set_layout_engine(None)  # working out the layout would take most of a redraw
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.06, top=0.87, wspace=0.22, hspace=0.32)
    stages = {
        "cost C (× is a closed route)": 1 - joint,
        "plan, each row scaled to sum to 1": plan / plan.sum(1, keepdim=True),
        "hard label L": forbidden.roll(size, 1).float(),
        "soft label Y": labels,
    }
    for ax, (name, matrix) in zip(axes, stages.items(), strict=True):
        limits = (None, None) if ax is axes[0] else (0, 1)
        image = ax.imshow(matrix.cpu(), aspect="auto", vmin=limits[0], vmax=limits[1])
        figure.colorbar(image, ax=ax, ticks=MaxNLocator(2))
        _label_routes(ax, name, clean)
    rows, columns = forbidden.cpu().nonzero().T
    axes[0].scatter(columns, rows, marker="x", color="white")
    return figure


def _label_routes(ax: Axes, title: str, clean: Tensor) -> None:
    size = len(clean)
    ax.axvline(size - 0.5, color="white")
    ax.set_xticks([(size - 1) / 2, (3 * size - 1) / 2], ["targets", "anchors"])
    ax.set_yticks(range(size), ["clean" if kept else "noisy" for kept in clean.tolist()], fontsize=8)
    ax.set(title=title, ylabel="query, highest fidelity first")


def backlash_figure(curves: Mapping[str, Tensor], steps: Sequence[int], groups: Sequence[str]) -> Figure:
    """Each curve is [steps, groups]: the share of each group that is still remembered."""
    ascent, btu = (curves[name][-1, 1:].mean() for name in ("gradient ascent", "BTU"))
    title = f"After {steps[-1]} steps on wardrobe, ascent keeps {ascent:.0%} of the clean triplets and BTU {btu:.0%}"
    figure, axes = panels(title, columns=len(groups), height=3.3)
    for column, (group, ax) in enumerate(zip(groups, axes, strict=True)):
        for (name, curve), colour, line in zip(curves.items(), (INK, AMBER, BLUE), ":--", strict=True):
            ax.plot(
                steps, 100 * curve[:, column], line, marker=".", color=colour, label=name, zorder=2 + (colour == INK)
            )
        ax.set(title=group, xlabel="training steps", ylim=(0, 103))
    axes[0].set_ylabel("still remembered (%)")
    axes[1].legend(loc="lower left")
    return figure
