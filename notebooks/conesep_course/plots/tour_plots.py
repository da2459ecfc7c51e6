"""The figures of the tour. Their titles stay true at any settings, and the slides show them too."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Wedge
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.datasets import Dataset, wardrobe
from conesep_lib.noise import KINDS, record_of

CLEAN, WRONG = KIND_COLOURS["clean"], KIND_COLOURS["text"]
# A shuffled triplet can look right by luck. So each example has a text that asks only for another colour, and
# images that differ in these ways.
EVERYTHING = set(wardrobe.Look._fields)
PLAIN_TO_SEE = {"clean": {"colour"}, "reference": EVERYTHING, "text": {"pattern"}, "target": EVERYTHING}


def cone_figure() -> Figure:
    """Sketch a cone of vectors, beside GFQ's boundary around one query."""
    figure, (left, right) = panels("The cone in ConeSep's name, sketched in two dimensions", columns=2, height=2.7)
    left.set_title("A network's vectors crowd into a cone")
    left.add_patch(Wedge((0, 0), 1, -32, 32, color=GREY, alpha=0.2, linewidth=0))
    for degrees in (-29, -21, -12, -7, 2, 9, 18, 28):
        _vector(left, degrees, GREY)
    left.text(1.08, 0, "even unrelated vectors\nhave a high cosine", va="center")

    right.set_title("GFQ separates the targets that lie close to their query")
    right.add_patch(Wedge((0, 0), 1, -19, 19, color=CLEAN, alpha=0.2, linewidth=0))
    _vector(right, 0, BLUE, "a query")
    _vector(right, 13, CLEAN, "a target this close is trusted")
    _vector(right, -27, WRONG, "a target this far is not")
    _vector(right, 33, INK, "the boundary: as far as a random target", dashed=True)
    _vector(right, -33, INK, dashed=True)
    for axes in (left, right):
        axes.set(xlim=(-0.05, 2.6), ylim=(-0.6, 0.68), aspect="equal")
        axes.set_axis_off()
    return figure


def _vector(axes: Axes, degrees: float, colour: str, label: str = "", dashed: bool = False) -> None:
    x, y = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    style = {"arrowstyle": "-", "linestyle": "--"} if dashed else {"arrowstyle": "-|>", "linewidth": 1.6}
    axes.annotate("", (x, y), (0, 0), arrowprops={"color": colour, "shrinkA": 0, "shrinkB": 0, **style})
    axes.text(x + 0.05, y, label, color=colour, va="center")


def noise_figure(dataset: Dataset, triplets: Tensor) -> Figure:
    """Draw the plainest example of each kind that occurs among wardrobe's noisy `triplets` [N, 3]."""
    looks = wardrobe.looks()

    def changes(reference: int, target: int) -> set[str]:
        return {name for name in EVERYTHING if getattr(looks[reference], name) != getattr(looks[target], name)}

    asked = {text: changes(reference, target) for reference, text, target in dataset.train.tolist()}
    record = record_of(dataset.train, triplets)
    kinds = [kind for kind in KINDS if record.of_kind(kind).any()]
    examples, labels = [], []
    for kind in kinds:
        rows = record.of_kind(kind).nonzero()[:, 0]
        is_plain = [
            (asked[t] == {"colour"}, changes(r, y) == PLAIN_TO_SEE[kind]) for r, t, y in triplets[rows].tolist()
        ]
        examples.append(int(rows[is_plain.index(max(is_plain))]))
        labels.append(f"{KIND_LABELS[kind]} (one of {len(rows):,})")
    title = "In wardrobe, a text should lead from the reference (left) to the target (right)"
    return triplet_figure(dataset, triplets[examples], title, labels, [KIND_COLOURS[kind] for kind in kinds])


def labels_figure(joint: Tensor, forbidden: Tensor, labels: Tensor, clean: Tensor) -> Figure:
    """Write out a few queries' similarities, with the forbidden routes, beside their soft labels: [n, 2n] each."""
    size = len(clean)
    figure, axes = panels("BTU turns a batch's similarities into soft labels", columns=2, height=2.8)
    matrices = {"Similarities Z (a forbidden route is crossed out)": joint, "Soft labels Y": labels}
    for panel, (name, matrix) in zip(axes, matrices.items(), strict=True):
        panel.imshow(matrix, cmap="Blues", clim=(0, 1.5), aspect="auto")
        for (row, column), value in np.ndenumerate(matrix.numpy()):
            panel.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=9)
        rows, columns = forbidden.nonzero().T
        panel.scatter(columns, rows, s=500, marker="x", color=WRONG, linewidths=1)
        panel.axvline(size - 0.5, color=INK, linewidth=1)
        panel.set_xticks(range(2 * size), [str(column % size + 1) for column in range(2 * size)])
        panel.set_yticks([])
        panel.set(title=name, xlabel=f"targets{' ' * 30}anchors")
    names = [f"query {row + 1}, {'clean' if kept else 'noisy'}" for row, kept in enumerate(clean.tolist())]
    axes[0].set_yticks(range(size), names)
    figure.set_layout_engine("constrained", wspace=0.06)
    return figure


def recall_figure(recalls: Mapping[str, Sequence[float]], sigma: float) -> Figure:
    """Plot each run's R@5 after every epoch."""
    figure, (axes,) = panels(f"R@5 on wardrobe at σ = {sigma:g}, one seed")
    for (run, values), marker in zip(recalls.items(), "os^D", strict=False):
        label = f"{run}: ends at {values[-1]:.1f}"
        axes.plot(range(1, len(values) + 1), values, marker=marker, markersize=4, label=label)
    axes.set(xlabel="epoch", ylabel="R@5 on unseen, clean queries (%)", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    axes.legend(loc="lower right", fontsize=10)
    return figure


def similarity_figure(similarities: Mapping[str, Tensor], is_wrong: Tensor) -> Figure:
    """Plot each method's S_ii [N], for the clean triplets and for the wrong ones."""
    title = "How well each model fits wardrobe's training triplets after the last epoch"
    figure, axes = panels(title, columns=len(similarities), height=3.3)
    for panel, (method, values) in zip(axes, similarities.items(), strict=True):
        for name, rows, colour in (("clean", ~is_wrong, CLEAN), ("wrong", is_wrong, WRONG)):
            if rows.any():
                label = f"{name}, mean {values[rows].mean():.2f}"
                panel.hist(values[rows], bins=50, range=(-1, 1), color=colour, alpha=0.65, label=label)
        panel.set(title=method, xlabel="similarity of the query and its given target", ylabel="triplets")
        panel.set_xticks([-1, -0.5, 0, 0.5, 1])
        panel.legend(loc="upper left")
    return figure
