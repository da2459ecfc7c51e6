"""Figures made of a dataset's images: triplets, and rankings."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, WIDTH
from conesep_lib.datasets import Dataset
from conesep_lib.datasets.pixels import square_pixels

SIDE = 128  # pixels
TEXT_WIDTH = 2.1  # in image widths


class Ranking(NamedTuple):
    """One row of `ranking_figure`. Images are indices into the dataset's."""

    label: str
    reference: int
    text: str
    retrieved: Sequence[int]  # best first
    target: int | None = None  # framed if retrieved, and shown at the end of the row
    also_fit: Sequence[int] = ()  # retrieved images that answer the query as well as the target does


def triplet_figure(
    dataset: Dataset, triplets: Tensor, title: str, labels: Sequence[str] = (), colours: Sequence[str] = ()
) -> Figure:
    """Draw triplets [n, 3], two to a row, each under its label in its colour."""
    rows = math.ceil(len(triplets) / 2)
    pitch = 2.5 + TEXT_WIDTH
    figure, canvas = _canvas(title, 2 * pitch - 0.4, 1.4 * rows)
    for index, (reference, text, target) in enumerate(triplets.tolist()):
        x = pitch * (index % 2)
        y = 1.4 * (index // 2) + 0.3
        _query(canvas, dataset, reference, dataset.texts[text], x, y)
        _image(canvas, dataset, target, x + 1 + TEXT_WIDTH, y)
        if index % 2:
            canvas.plot([x - 0.25] * 2, [y, y + 1], color=GREY, linewidth=1)
        if labels:
            _label(canvas, labels[index], x, y, colours[index] if colours else INK)
    return figure


def retrieval_figure(
    dataset: Dataset,
    found: Mapping[str, Tensor],
    queries: Sequence[int],
    title: str,
    ranks: Mapping[str, Tensor] | None = None,
) -> Figure:
    """Draw what each model `found` [Q, k] for some of the evaluation queries, with the target's rank [Q] from 0."""
    subjects = dataset.images.subjects()
    rankings = []
    for query in queries:
        for model, best in found.items():
            reference, text, target = dataset.evaluation[0].triplets[query].tolist()
            retrieved = best[query].tolist()
            label = model
            if ranks:  # a target that is also the excluded reference comes after the whole gallery
                rank = int(ranks[model][query]) + 1
                label += f": rank {rank}" if rank <= len(dataset.evaluation[0].gallery) else ": not ranked"
                if rank <= len(retrieved):  # a pair's text may have several right images, and the rank is the first's
                    target = retrieved[rank - 1]
            also_fit = [
                image for image in retrieved if image not in (-1, target) and subjects[image] == subjects[target]
            ]
            rankings.append(Ranking(label, reference, dataset.texts[text], retrieved, target, also_fit))
    return ranking_figure(dataset, rankings, title)


def ranking_figure(dataset: Dataset, rankings: Sequence[Ranking], title: str) -> Figure:
    """Draw a row for each search: its reference and text, what was retrieved, and any labelled target."""
    count = max(len(ranking.retrieved) for ranking in rankings)
    start = 1 + TEXT_WIDTH
    target_x = start + 1.08 * max(count, 3) + 0.35
    has_targets = any(ranking.target is not None for ranking in rankings)
    figure, canvas = _canvas(title, target_x + has_targets, 1.4 * len(rankings) + 0.3)
    for row, ranking in enumerate(rankings):
        y = 1.4 * row + 0.3
        _label(canvas, ranking.label, 0, y, INK)
        _query(canvas, dataset, ranking.reference, ranking.text, 0, y)
        for place, image in enumerate(ranking.retrieved):
            frame = BLUE if image == ranking.target else AMBER if image in ranking.also_fit else None
            if image >= 0:
                _image(canvas, dataset, image, start + 1.08 * place, y, frame)
        if ranking.target is not None:
            _image(canvas, dataset, ranking.target, target_x, y, BLUE)
    amber = "; amber fits too" if any(ranking.also_fit for ranking in rankings) else ""
    footer = {
        0: "" if dataset.of_pairs else "reference",
        start: f"retrieved, best first{amber}",
        target_x: "target" if has_targets else "",
    }
    for x, words in footer.items():
        canvas.text(x, 1.4 * len(rankings), words, va="top", fontsize=9, style="italic")
    return figure


def _canvas(title: str, width: float, height: float) -> tuple[Figure, Axes]:
    """Make one set of axes, measured in image widths, which is far quicker to draw than a subplot for each."""
    title_inches = 0.55
    inches = height * WIDTH / (width + 0.2)
    figure = Figure(figsize=(WIDTH, inches + title_inches))
    figure.suptitle(title, y=1 - 0.1 / (inches + title_inches), wrap=True)
    canvas = figure.add_axes((0, 0, 1, inches / (inches + title_inches)), autoscale_on=False)
    canvas.set(xlim=(-0.1, width + 0.1), ylim=(height, 0))
    canvas.set_axis_off()
    return figure, canvas


def _image(canvas: Axes, dataset: Dataset, image: int, x: float, y: float, frame: str | None = None) -> None:
    pixels = square_pixels(dataset.images.open(image, SIDE), SIDE)
    canvas.imshow(pixels, extent=(x, x + 1, y + 1, y), aspect="auto")
    canvas.add_patch(Rectangle((x, y), 1, 1, fill=False, color=frame or "#DDDDDD", linewidth=3 if frame else 0.6))


def _query(canvas: Axes, dataset: Dataset, reference: int, text: str, x: float, y: float) -> None:
    if not dataset.of_pairs:
        _image(canvas, dataset, reference, x, y)
    text = text.encode(errors="replace").decode()  # half of a pasted emoji is no character, and matplotlib refuses it
    words = textwrap.fill(text, 26, max_lines=4, placeholder=" …") or "(no text)"
    middle = x + 1 + TEXT_WIDTH / 2
    canvas.text(middle, y + 0.42, words, ha="center", va="center", fontsize=9, parse_math=False)
    canvas.annotate("", (middle + 0.6, y + 0.9), (middle - 0.6, y + 0.9), arrowprops={"arrowstyle": "->"})


def _label(canvas: Axes, label: str, x: float, y: float, colour: str) -> None:
    canvas.text(x, y - 0.05, label, va="bottom", color=colour, weight="bold", fontsize=9, parse_math=False)
