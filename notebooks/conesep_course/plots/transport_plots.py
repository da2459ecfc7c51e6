"""The figures of lesson 03. A `setting` names the data, backbone and epoch, as the second line of a title."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from torch import Tensor

from conesep_course.plots.style import AMBER, GREY, INK, panels
from conesep_lib.sinkhorn import Transport


def scaling_steps(stages: Mapping[str, Tensor]) -> Figure:
    """Draw 2 × 2 matrices, each with its row and column sums."""
    title = "Scaling the rows and the columns in turn brings all four sums to 0.5"
    figure, all_axes = panels(title, len(stages), height=2.8)
    for axes, (name, matrix) in zip(all_axes, stages.items(), strict=True):
        axes.imshow(matrix, cmap="Blues", vmin=0, vmax=0.5)
        for row, values in enumerate(matrix.tolist()):
            for column, value in enumerate(values):
                axes.text(column, row, f"{value:.2f}", ha="center", va="center", color="white" if value > 0.3 else INK)
        for index in range(2):
            for x, y, total in ((1.9, index, matrix[index].sum()), (index, 1.8, matrix[:, index].sum())):
                weight = "bold" if abs(total - 0.5) < 0.002 else "normal"
                axes.text(x, y, f"{total:.3f}", ha="center", va="center", weight=weight)
        axes.text(1.9, 1.8, "sums", ha="center", va="center", color=GREY)
        axes.set_xticks([0, 1], ["1", "2"])
        axes.set_yticks([0, 1], ["1", "2"])
        axes.set(title=name, xlabel="café", ylabel="bakery", xlim=(-0.5, 2.3), ylim=(2.1, -0.5))
    return figure


def convergence(errors: Mapping[float, Tensor], setting: str) -> Figure:
    """Draw the error [batches, iterations] for each ε: a line for the median batch, and a band for the range."""
    title = "Twenty iterations reach an error of 1% at ε = 0.05, but not at ε = 0.01"
    figure, (axes,) = panels(f"{title}\n{setting}", height=3.8)
    axes.axvspan(10, 20, color=GREY, alpha=0.2, linewidth=0, label="the paper's 10 to 20")
    axes.axhline(0.01, color=INK, linestyle=":", linewidth=1)
    for epsilon, history in errors.items():
        iterations = range(1, history.shape[1] + 1)
        (line,) = axes.plot(iterations, history.median(0).values, label=f"ε = {epsilon:g}")
        axes.fill_between(iterations, history.amin(0), history.amax(0), color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="iteration", ylabel="error in the row sums", yscale="log", ylim=(1e-5, 1))
    axes.legend(loc="upper right", ncols=5)
    return figure


def plan_and_rows(result: Transport, forbidden: Tensor, clean: Tensor, epsilon: float, setting: str) -> Figure:
    """Draw a [B, 2B] plan, whose clean rows come first, beside its row sums."""
    size = len(clean)
    trusted = int(clean.sum())
    shares = result.plan * size
    title = f"The plan at ε = {epsilon:.3f} after iteration {len(result.errors)}: its error is {result.errors[-1]:.2%}"
    figure, (left, right) = panels(f"{title}\n{setting}", 2, height=4)
    left.get_gridspec().set_width_ratios([4, 1])  # type: ignore[union-attr]

    image = left.imshow(shares, cmap="Blues", vmin=0, vmax=0.5, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="mass × B")
    rows, columns = forbidden.nonzero().T
    left.plot(columns, rows, "X", color=AMBER, markeredgecolor=INK, markeredgewidth=0.5, markersize=8)
    left.axvline(size - 0.5, color=INK, linewidth=1)
    left.axhline(trusted - 0.5, color=INK, linewidth=1)
    left.set_xticks([(size - 1) / 2, (3 * size - 1) / 2], [f"targets 1 to {size}", f"anchors 1 to {size}"])
    left.set_yticks([(trusted - 1) / 2, (trusted + size - 1) / 2], ["clean", "noisy"], rotation=90, va="center")
    left.tick_params(length=0)
    left.set(xlabel="destination (× is forbidden)", ylabel=f"queries 1 to {size}")

    right.barh(range(size), shares.sum(1), color=GREY)
    right.axvline(1, color=INK, linewidth=1)
    right.set(xlabel="row sum × B", ylabel="query", yticks=[], ylim=left.get_ylim())
    right.set_xlim(0, max(2, float(shares.sum(1).max())))
    return figure
