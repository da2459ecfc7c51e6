"""One figure of the whole method. Its insets are the library's own maths, on a made-up batch of six."""

from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, WIDTH
from conesep_lib import btu, gfq
from conesep_lib.datasets import wardrobe
from conesep_lib.datasets.settings import DataSettings

CLEAN, NOISY = KIND_COLOURS["clean"], KIND_COLOURS["text"]
BOXES = {  # left, bottom, width, height, heading
    "batch": (0.1, 0.15, 2.25, 3.6, "A batch, partly wrong"),
    "GFQ": (3.15, 2.05, 2.0, 1.7, "GFQ: whom to trust"),
    "NBL": (3.15, 0.15, 2.0, 1.7, "NBL: an anchor for each"),
    "BTU": (5.6, 1.15, 1.85, 2.0, "BTU: transport"),
    "loss": (7.8, 0.15, 1.1, 3.6, "The loss"),
}
MATCHING, BOUNDARY = torch.tensor([0.75, 0.3, 0.62, 0.1, 0.68, -0.05]), 0.2


def method_figure(*lit: str) -> Figure:
    """With some of BOXES named, the others are dimmed."""
    figure = Figure(figsize=(WIDTH, 4.25))
    figure.suptitle("ConeSep finds the doubtful triplets, and sends their queries to an anchor", y=0.98)
    canvas = figure.add_axes((0, 0, 1, 3.85 / 4.25), xlim=(0, WIDTH), ylim=(0, 3.85), autoscale_on=False)
    canvas.set_axis_off()
    clean = gfq.partition(gfq.fidelity(MATCHING, BOUNDARY), 0.5, generator=torch.Generator().manual_seed(0))
    _batch(canvas)
    _split(canvas, clean)
    _anchor(canvas)
    _plan(canvas, clean)
    canvas.text(
        8.35,
        1.85,
        "$L_{robust}$\n\n$+\\ \\kappa\\, L_{ul}$\n\n$+\\ \\zeta\\, L_{intra}$",
        ha="center",
        va="center",
        fontsize=12,
    )
    canvas.text(8.35, 0.25, "in warm-up,\n$\\nu L_{inter}$ for $\\kappa L_{ul}$", ha="center", va="bottom", fontsize=8)
    arrows = [((2.35, 2.9), (3.15, 2.9), "$F_c, F_t$"), ((2.35, 1.0), (3.15, 1.0), "$F_c, F_{neg}$")]
    arrows += [((5.15, 2.7), (5.6, 2.7), ""), ((5.15, 1.5), (5.6, 1.5), ""), ((7.45, 1.85), (7.8, 1.85), "$Y$")]
    arrows += [((5.15, 0.6), (7.8, 0.6), "NBL's losses train on every row")]
    for start, end, label in arrows:
        _arrow(canvas, start, end, INK)
        canvas.text((start[0] + end[0]) / 2, start[1] + 0.07, label, ha="center", va="bottom", fontsize=9)
    canvas.text(2.75, 1.95, "composer", ha="center", va="center", rotation=90, style="italic")
    for name, (x, y, width, height, heading) in BOXES.items():
        edge, thickness = (BLUE, 2.5) if name in lit else (GREY, 1)
        canvas.add_patch(
            FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=0.1", fill=False, ec=edge, lw=thickness)
        )
        canvas.text(x + width / 2, y + height - 0.1, heading, ha="center", va="top", weight="bold", fontsize=9.5)
        if lit and name not in lit:
            canvas.add_patch(Rectangle((x, y), width, height, color="white", alpha=0.65, linewidth=0, zorder=5))
    return figure


def _arrow(canvas: Axes, start: tuple[float, float], end: tuple[float, float], colour: str) -> None:
    canvas.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0})


def _batch(canvas: Axes) -> None:
    dataset = wardrobe.read(DataSettings())
    rows = [row for row in dataset.train[::61].tolist() if len(dataset.texts[row[1]]) < 11][:5]
    for place, (reference, text, target) in enumerate(rows[:4]):
        y, wrong = 2.7 - 0.75 * place, place % 2 == 1
        for x, image in ((0.2, reference), (1.7, rows[4][2] if place == 3 else target)):
            canvas.imshow(dataset.images.open(image), extent=(x, x + 0.55, y, y + 0.55), aspect="auto")
        canvas.text(1.225, y + 0.36, "is a bag" if place == 1 else dataset.texts[text], ha="center", fontsize=9)
        _arrow(canvas, (0.9, y + 0.25), (1.55, y + 0.25), NOISY if wrong else CLEAN)
        canvas.text(1.225, y + 0.03, "wrong" * wrong, ha="center", color=NOISY, fontsize=8)


def _split(canvas: Axes, clean: torch.Tensor) -> None:
    def height(similarity: Any) -> Any:
        return 2.35 + 1.2 * similarity

    canvas.scatter(torch.linspace(3.4, 4.3, 6), height(MATCHING), c=[CLEAN if kept else NOISY for kept in clean])
    canvas.plot([3.3, 4.4], [height(BOUNDARY)] * 2, ":", color=INK, linewidth=1)
    for label, similarity, colour in (("clean", 0.68, CLEAN), ("boundary", BOUNDARY, INK), ("noisy", 0.0, NOISY)):
        canvas.text(4.45, height(similarity), label, color=colour, va="center", fontsize=8.5)


def _anchor(canvas: Axes) -> None:
    for label, end, colour in (
        ("query $F_c$", (4.35, 0.4), BLUE),
        ("target $F_t$", (4.3, 0.72), INK),
        ("anchor $F_{neg}$", (3.45, 1.3), AMBER),
    ):
        _arrow(canvas, (3.45, 0.4), end, colour)
        canvas.text(end[0] + 0.06, end[1], label, color=colour, va="center", fontsize=9)
    canvas.plot([3.45, 3.57, 3.57], [0.52, 0.52, 0.4], color=GREY, linewidth=1)


def _plan(canvas: Axes, clean: torch.Tensor) -> None:
    joint = 0.04 * torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    joint += torch.cat([MATCHING.diag(), 0.1 * torch.eye(6)], dim=1)
    labels = btu.soft_labels(btu.transport(joint, btu.forbidden_routes(clean), 0.05).plan, clean, 0.7)
    canvas.imshow(labels, extent=(5.9, 7.35, 1.75, 2.5), cmap="Blues", aspect="auto")
    canvas.scatter([5.78] * 6, torch.linspace(2.44, 1.81, 6), s=18, c=[CLEAN if kept else NOISY for kept in clean])
    canvas.plot([6.625] * 2, [1.75, 2.5], color=INK, linewidth=1)
    for x, label in ((6.26, "targets"), (6.99, "anchors")):
        canvas.text(x, 2.56, label, ha="center", fontsize=8.5)
    canvas.text(6.525, 1.45, "soft labels $Y$: where\neach query should go", ha="center", va="center", fontsize=8.5)
