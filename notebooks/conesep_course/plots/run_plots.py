"""The figures of a run's report. Their titles are computed, so they stay true at any settings."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from conesep_course.plots.pictures import retrieval_figure
from conesep_course.plots.style import panels
from conesep_lib.datasets import Dataset
from conesep_lib.evaluation import Retrieval
from conesep_lib.experiment import Experiment
from conesep_lib.runs import Run


def training_figure(experiment: Experiment, runs: Sequence[Run]) -> Figure:
    """Draw each run's score by epoch, beside the terms of the first run's loss."""
    title = ", ".join(f"{run.config.method} ends at {run.history[-1]['score']:.1f}" for run in runs)
    figure, (left, right) = panels(title, columns=2, height=3.3)
    for run in runs:
        scores = [epoch["score"] for epoch in run.history]
        left.plot(range(1, len(scores) + 1), scores, marker="o", markevery=[-1], label=run.config.method)
    split = ", on the val split" if experiment.dataset.validation else ""  # the reported score is then on test
    left.set(title=f"The score after each epoch{split}", ylabel="score (%)")
    history = runs[0].history
    for term in dict.fromkeys(term for epoch in history for term in epoch["losses"]):
        points = [(epoch["epoch"], epoch["losses"][term]) for epoch in history if term in epoch["losses"]]
        right.plot(*zip(*points, strict=True), marker=".", label=term)
    right.set(title=f"The training losses of {runs[0].config.method}", ylabel="loss term, with its weight")
    for axes in (left, right):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5], min_n_ticks=1))
        axes.legend()
    return figure


def examples_figure(dataset: Dataset, retrievals: Mapping[str, Retrieval]) -> Figure:
    """Draw one model's best and worst search, or the searches on which each of two models most outdoes the other."""
    ranks = {name: retrieval.ranks() for name, retrieval in retrievals.items()}
    found = {name: retrieval.best_images(5) for name, retrieval in retrievals.items()}
    method, *rivals = ranks
    ratio = (ranks[method] + 1) / (ranks[rivals[0]] + 1 if rivals else 1)
    against = f", against {rivals[0]}" if rivals else ""
    title = f"Two extremes: the best search of {method} and its worst{against}"
    return retrieval_figure(dataset, found, [int(ratio.argmin()), int(ratio.argmax())], title, ranks)
