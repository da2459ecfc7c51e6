"""The figures that explain BTU."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, INK, panels
from conesep_lib.btu import hard_labels


def labels_figure(joint: Tensor, forbidden: Tensor, plan: Tensor, labels: Tensor, clean: Tensor) -> Figure:
    """Draw the stages of BTU for a few queries. Every matrix is [B, 2B]."""
    size = len(clean)
    hard = hard_labels(clean)
    title = f"On average, a soft label keeps {labels[hard].mean():.0%} of its weight on the hard label's column"
    figure, axes = panels(title, 2, 2, height=4.4)
    figure.set_layout_engine(None)  # working out the layout would take most of a redraw
    figure.subplots_adjust(left=0.09, right=0.98, bottom=0.07, top=0.85, wspace=0.22, hspace=0.4)
    stages = {
        "cost C (× is a closed route)": 1 - joint,
        "plan, each row scaled to sum to 1": plan / plan.sum(1, keepdim=True),
        "hard label": hard.float(),
        "soft label Y": labels,
    }
    for ax, (name, matrix) in zip(axes, stages.items(), strict=True):
        image = ax.imshow(matrix.cpu(), aspect="auto", clim=None if ax is axes[0] else (0, 1))
        figure.colorbar(image, ax=ax, ticks=MaxNLocator(2))
        ax.axvline(size - 0.5, color="white")
        ax.set_xticks([(size - 1) / 2, (3 * size - 1) / 2], ["targets", "anchors"])
        ax.set_yticks(range(size), ["clean" if kept else "noisy" for kept in clean.tolist()], fontsize=8)
        ax.set(title=name, ylabel="query")
    rows, columns = forbidden.cpu().nonzero().T
    axes[0].scatter(columns, rows, marker="x", color="white")
    return figure


def backlash_figure(curves: Mapping[str, Tensor], steps: Sequence[int]) -> Figure:
    """Draw lesson 04's five curves [steps, 2]: the shares of the wrong and of the clean rows still remembered."""
    title = "Gradient ascent at full weight erases clean examples too; BTU spares them, and erases little"
    figure, axes = panels(f"{title}\nwardrobe, small backbone, σ = 0.5", columns=2, height=3.4)
    styles = [(INK, ":"), (AMBER, "-"), (BLUE, "-"), (AMBER, "--"), (BLUE, "--")]
    for column, group in enumerate(["wrong examples (lower is better)", "clean examples (higher is better)"]):
        for (name, curve), (colour, line) in zip(curves.items(), styles, strict=True):
            axes[column].plot(steps, 100 * curve[:, column], line, color=colour, label=name)
        axes[column].set(title=group, xlabel="training steps", ylabel="still remembered (%)", ylim=(0, 103))
    axes[1].legend(loc="lower left")
    return figure
