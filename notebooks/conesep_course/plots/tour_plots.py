"""The figures of the tour. Their titles stay true at any settings."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.datasets import Dataset
from conesep_lib.noise import KINDS, record_of


def noise_figure(dataset: Dataset, triplets: Tensor) -> Figure:
    """Draw the middle triplet of each kind that occurs among the noisy `triplets` [N, 3]."""
    record = record_of(dataset.train, triplets)
    members = {kind: record.of_kind(kind).nonzero()[:, 0] for kind in KINDS if record.of_kind(kind).any()}
    examples = triplets[[int(rows.median()) for rows in members.values()]]
    labels = [f"{KIND_LABELS[kind]} (one of {len(rows):,})" for kind, rows in members.items()]
    title = "In wardrobe, a text should lead from the reference (left) to the target (right)"
    return triplet_figure(dataset, examples, title, labels, [KIND_COLOURS[kind] for kind in members])


def recall_figure(recalls: Mapping[str, Sequence[float]], sigma: float) -> Figure:
    """Plot each method's R@5 after every epoch."""
    endings = " and ".join(f"{method} ends at {values[-1]:.1f}" for method, values in recalls.items())
    figure, (axes,) = panels(f"R@5 on wardrobe at σ = {sigma:g}, one seed: {endings}")
    for (method, values), marker in zip(recalls.items(), "os^D", strict=False):
        axes.plot(range(1, len(values) + 1), values, marker=marker, markersize=4, label=method)
    axes.set(xlabel="epoch", ylabel="R@5 on unseen, clean queries (%)", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    axes.legend(loc="lower right")
    return figure


def similarity_figure(similarities: Mapping[str, Tensor], is_wrong: Tensor) -> Figure:
    """Plot each method's S_ii [N], for the clean triplets and for the wrong ones."""
    title = "How well each model fits wardrobe's training triplets after the last epoch"
    figure, axes = panels(title, columns=len(similarities), height=3.3)
    groups = [("clean", ~is_wrong, KIND_COLOURS["clean"]), ("wrong", is_wrong, KIND_COLOURS["text"])]
    for panel, (method, values) in zip(axes, similarities.items(), strict=True):
        for name, rows, colour in groups:
            if rows.any():
                label = f"{name}, mean {values[rows].mean():.2f}"
                panel.hist(values[rows], bins=50, range=(-1, 1), color=colour, alpha=0.65, label=label)
        panel.set(title=method, xlabel="similarity of the query and its given target", ylabel="triplets")
        panel.legend(loc="upper left")
    return figure
