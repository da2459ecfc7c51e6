"""The figures of lesson 06."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from conesep_course.plots.pictures import retrieval_figure, triplet_figure
from conesep_course.plots.style import AMBER, BLUE, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_lib.audit import Audit
from conesep_lib.audit.doubt import PARTS
from conesep_lib.composers import Composer
from conesep_lib.experiment import Experiment


def search_figure(experiment: Experiment, composer: Composer, count: int = 3) -> Figure:
    """Draw the searches of held-out rows, at even steps from the easiest towards the hardest."""
    retrieval = experiment.retrieval(composer)
    ranks = retrieval.ranks()
    shown = ranks.argsort(stable=True)[:: max(1, len(ranks) // count)][:count]
    title = "Three searches of held-out rows, from easy to hard"
    return retrieval_figure(experiment.dataset, {"": retrieval.best_images(5)}, shown.tolist(), title)


def doubt_figure(result: Audit) -> Figure:
    """Draw a histogram of the rows' doubts, with the flagged rows in a colour of their own."""
    doubt = result.doubt.numpy()
    flagged = result.flagged.numpy()
    figure, (axes,) = panels(f"The doubt of the table's {len(doubt):,} rows", height=3.0)
    axes.hist(
        [doubt[~flagged], doubt[flagged]],
        bins=min(50, len(doubt) // 2),
        stacked=True,
        color=[BLUE, AMBER],
        label=["not flagged", f"flagged ({flagged.sum():,})"],
    )
    axes.set(xlabel="doubt (higher is worse)", ylabel="rows")
    axes.legend()
    return figure


def worst_rows_figure(result: Audit, count: int = 6) -> Figure:
    """Draw the most doubtful rows, each under its problem, in the colour of the part that is suspected."""
    rows = result.worst_first[:count].tolist()
    lines = result.lines
    doubt = result.doubt
    problems = result.problems
    labels = [f"line {lines[row]}: doubt {doubt[row]:.1f}, {problems[row] or 'not flagged'}" for row in rows]
    colours = [KIND_COLOURS[PARTS[part]] for part in result.suspect[rows].tolist()]
    return triplet_figure(result.dataset, result.triplets[rows], "The most doubtful rows", labels, colours)


def kinds_figure(ranked: pd.DataFrame, flagged: int) -> Figure:
    """From the practice table's audit.csv, draw how soon each kind is met, and how often a row read is wrong."""
    wrong = ranked["planted"] != "clean"
    read = np.arange(1, len(ranked) + 1)
    title = f"In the practice table, {wrong.head(100).sum()} of the 100 most doubtful rows are wrong"
    figure, (found, rate) = panels(title, columns=2)
    for kind, style in zip(sorted(set(ranked["planted"][wrong])), ("-", "-", "-", "--"), strict=False):
        met = ranked["planted"].eq(kind)
        found.plot(read, 100 * met.cumsum() / met.sum(), style, color=KIND_COLOURS[kind], label=KIND_LABELS[kind])
    found.set(title="how soon each kind of mistake is found", xlabel="rows read, worst first", ylabel="found (%)")
    found.legend()

    rate.plot(read, 100 * wrong.rolling(50, min_periods=10).mean(), color=BLUE)
    rate.axvline(flagged, color=INK, linewidth=1, label="the last flagged row")
    rate.set(title="how often the row being read is wrong", xlabel="rows read, worst first")
    rate.set_ylabel("wrong among the last 50 (%)")
    rate.legend()
    return figure
