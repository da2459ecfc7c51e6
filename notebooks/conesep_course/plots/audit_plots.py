"""The figures of lesson 06. `kinds` [N] indexes KINDS, and is known only for a table with planted noise."""

import math

import ipywidgets
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from conesep_course.plots.pictures import Ranking, ranking_figure, triplet_figure
from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, KIND_LABELS, panels
from conesep_course.plots.widgets import explore
from conesep_lib.audit import Audit
from conesep_lib.audit.doubt import PARTS, PROBLEMS
from conesep_lib.composers import Composer
from conesep_lib.experiment import Experiment
from conesep_lib.noise import KINDS

PAGE, MAX_PAGES = 6, 50
DOUBT_LABEL = "doubt (higher is worse; 0 is not a cut-off)"


def search_figure(experiment: Experiment, composer: Composer, count: int = 3) -> Figure:
    """Held-out rows at even steps from the easiest towards the hardest."""
    retrieval = experiment.retrieval(composer)
    ranks = retrieval.ranks()
    shown = ranks.argsort(stable=True)[:: max(1, len(ranks) // count)][:count]
    rankings = [
        Ranking("", reference, experiment.dataset.texts[text], best, target)
        for (reference, text, target), best in zip(
            retrieval.queries.triplets[shown].tolist(), retrieval.best_images(5)[shown].tolist(), strict=True
        )
    ]
    found = (ranks < 5).double().mean()
    title = f"Searches from easy to hard. {found:.0%} of held-out rows find their target in the best five"
    return ranking_figure(experiment.dataset, rankings, title)


def doubt_figure(doubt: Tensor) -> Figure:
    figure, (axes,) = panels(
        f"The doubt of the table's rows: {(doubt > 0).double().mean():.0%} are above 0", height=3.0
    )
    axes.hist(doubt.numpy(), bins=min(50, len(doubt) // 2), color=BLUE)
    axes.axvline(0, color=INK, linewidth=1)
    axes.set(xlabel=DOUBT_LABEL, ylabel="rows")
    return figure


def worst_rows_figure(result: Audit, page: int = 1, suspect: str = "any") -> Figure:
    """A page of the ranking, or its last page if there are fewer."""
    order, suspects, lines, doubt = result.worst_first, result.suspect, result.lines, result.doubt
    if suspect != "any":
        order = order[suspects[order] == PARTS.index(suspect)]
    start = PAGE * (min(page, math.ceil(len(order) / PAGE)) - 1)
    rows = order[start : start + PAGE].tolist()
    parts = [PARTS[suspects[row]] for row in rows]
    labels = [f"line {lines[row]}: doubt {doubt[row]:.1f}, {PROBLEMS[result.problem[row]]}" for row in rows]
    which = "" if suspect == "any" else f" whose suspect is the {suspect}"
    title = f"The most doubtful rows{which}: {start + 1} to {start + len(rows)} of {len(order):,}"
    return triplet_figure(result.dataset, result.triplets[rows], title, labels, [KIND_COLOURS[part] for part in parts])


def browse(result: Audit, name: str) -> None:
    pages = min(MAX_PAGES, math.ceil(len(result.fold) / PAGE))
    named = [PARTS[part] for part in result.suspect.unique().tolist()]
    explore(
        lambda page, suspect: worst_rows_figure(result, page, suspect),
        name,
        page=ipywidgets.IntSlider(1, 1, pages, description="page"),
        suspect=ipywidgets.Dropdown(options=["any", *named], description="suspect"),
    )


def seen_and_unseen_figure(seen: Tensor, unseen: Tensor, kinds: Tensor) -> Figure:
    """The doubt of the same rows [N], under a model that trained on them and under one that did not."""
    caught = [(doubt[kinds > 0] > 0).double().mean() for doubt in (seen, unseen)]
    title = f"Wrong rows with a doubt above 0: {caught[0]:.0%} when trained on, {caught[1]:.0%} when unseen"
    figure, both = panels(title, columns=2)
    heights = kinds + 0.6 * (torch.rand(len(kinds), generator=torch.Generator().manual_seed(0)) - 0.5)
    colours = [KIND_COLOURS[KINDS[kind]] for kind in kinds.tolist()]
    both[1].sharex(both[0])
    for axes, doubt, name in zip(both, (seen, unseen), ("trained on the row", "never saw the row"), strict=True):
        axes.scatter(doubt, heights, s=10, c=colours, alpha=0.7, linewidths=0)
        axes.axvline(0, color=INK, linewidth=1)
        axes.set(title=f"judged by a model that {name}", xlabel="doubt (one dot a row)", ylim=(3.6, -0.6), yticks=[])
    both[0].set_yticks(range(len(KINDS)), [KIND_LABELS[kind] for kind in KINDS])
    both[0].set_ylabel("what was planted")
    return figure


def marks_figure(result: Audit, kinds: Tensor) -> Figure:
    """What a reader gains by following the ranking, and which part is named for each kind of wrong row."""
    wrong = kinds > 0
    read = 100 * torch.arange(1, len(kinds) + 1) / len(kinds)
    found = 100 * wrong[result.worst_first].cumsum(0) / wrong.sum()
    title = f"Reading the worst quarter of the table finds {found[len(kinds) // 4]:.0f}% of its wrong rows"
    figure, (curve, grid) = panels(title, columns=2)
    curve.plot(read, (read / wrong.double().mean()).clamp(max=100), color=AMBER, linestyle=":", label="perfect order")
    curve.plot(read, found, color=BLUE, label="by doubt")
    curve.plot(read, read, color=GREY, linestyle="--", label="random order")
    curve.set(title="the return on reading", xlabel="rows read (%)", ylabel="wrong rows found (%)")
    curve.legend()

    counts = torch.bincount(3 * (kinds[wrong] - 1) + result.suspect[wrong], minlength=9).view(3, 3)
    shares = counts / counts.sum(1, keepdim=True)
    grid.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto")
    for (row, column), share in np.ndenumerate(shares.numpy()):
        grid.text(column, row, f"{share:.0%}", ha="center", va="center", color="white" if share > 0.55 else INK)
    grid.set_xticks(range(3), PARTS)
    grid.set_yticks(range(3), PARTS)
    grid.set(title="the part named (by chance, 33% each)", xlabel="suspect", ylabel="part that is wrong")
    return figure


def kinds_figure(ranked: pd.DataFrame, stop_after: int | None) -> Figure:
    """From the rows of a practice table's audit.csv: how soon each kind is met, and how often a row read is wrong."""
    wrong, read = ranked["planted"] != "clean", np.arange(1, len(ranked) + 1)
    figure, (found, rate) = panels(
        f"In the practice table, {wrong.head(100).sum()} of the 100 most doubtful rows are wrong", columns=2
    )
    for (kind, _), style in zip(ranked[wrong].groupby("planted"), ("-", "-", "-", "--"), strict=False):
        met = ranked["planted"].eq(kind)
        found.plot(
            read, 100 * met.cumsum() / met.sum(), style, color=KIND_COLOURS[str(kind)], label=KIND_LABELS[str(kind)]
        )
    found.set(title="how soon each kind of mistake is found", xlabel="rows read, worst first", ylabel="found (%)")
    rate.plot(read, 100 * wrong.rolling(50, min_periods=10).mean(), color=BLUE)
    rate.set(
        title="how often the row being read is wrong",
        xlabel="rows read, worst first",
        ylabel="wrong among the last 50 (%)",
    )
    if stop_after is not None:
        rate.axvline(stop_after, color=INK, linewidth=1, label="the advice: stop here")
        rate.legend()
    found.legend()
    return figure
