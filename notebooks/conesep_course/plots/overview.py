"""One figure of the whole method. Its insets are the library's own maths, on a made-up batch of six."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle
from torch import Tensor

from conesep_course.plots.style import AMBER, BLUE, GREY, INK, KIND_COLOURS, WIDTH
from conesep_lib import btu, gfq
from conesep_lib.datasets import wardrobe
from conesep_lib.datasets.settings import DataSettings

CLEAN = KIND_COLOURS["clean"]
NOISY = KIND_COLOURS["text"]
BOXES = {  # left, bottom, width, height, heading
    "batch": (0.1, 0.15, 2.25, 3.6, "A batch, partly wrong"),
    "GFQ": (3.05, 2.05, 2.0, 1.7, "GFQ: whom to trust"),
    "NBL": (3.05, 0.15, 2.0, 1.7, "NBL: an anchor for each"),
    "BTU": (5.35, 1.05, 1.85, 1.85, "BTU: transport"),
    "loss": (7.5, 0.15, 1.4, 3.6, "The loss"),
}
ARROWS = (  # left, right, height, label
    (2.35, 3.05, 2.9, "$F_c, F_t$"),
    (2.35, 3.05, 1.0, "$F_c, F_{neg}$"),
    (5.05, 7.5, 3.2, "the rows that GFQ calls clean"),
    (5.05, 5.35, 2.45, ""),
    (5.05, 5.35, 1.45, ""),
    (7.2, 7.5, 2.2, "$Y$"),
    (5.05, 7.5, 0.55, "the anchors' losses"),
)
LOSS = (  # height, words, size
    (3.15, "$L_{robust}$", 12),
    (2.88, "on the clean rows", 8.5),
    (2.2, r"$+\ w\,\kappa\, L_{ul}$", 12),
    (1.75, r"$+\ w\,\zeta\, L_{intra}$", 12),
    (1.25, "$w$, the mean $p_{ii}$,\nis our addition", 8.5),
    (0.5, "in the warm-up:\nall rows, and\n$\\nu L_{inter}$ for $\\kappa L_{ul}$", 8.5),
)
MATCHING = torch.tensor([0.75, 0.26, 0.62, 0.1, 0.68, -0.05])  # S_ii
BOUNDARY = 0.2


def method_figure(*lit: str) -> Figure:
    """Draw the method. If some of BOXES are named, the others are dimmed."""
    figure = Figure(figsize=(WIDTH, 4.25))
    figure.suptitle("ConeSep finds the doubtful triplets, and sends their queries to an anchor", y=0.98)
    canvas = figure.add_axes((0, 0, 1, 3.85 / 4.25), xlim=(0, WIDTH), ylim=(0, 3.85), autoscale_on=False)
    canvas.set_axis_off()
    clean = gfq.partition(gfq.fidelity(MATCHING, BOUNDARY), 0.5)
    colours = [CLEAN if kept else NOISY for kept in clean]
    _batch(canvas)
    _split(canvas, colours)
    _anchor(canvas)
    _plan(canvas, clean, colours)
    for y, words, size in LOSS:
        canvas.text(8.2, y, words, ha="center", va="center", fontsize=size)
    for left, right, y, label in ARROWS:
        _arrow(canvas, (left, y), (right, y), INK)
        canvas.text((left + right) / 2, y + 0.07, label, ha="center", va="bottom", fontsize=9)
    canvas.text(2.7, 1.95, "composer", ha="center", va="center", rotation=90, style="italic")
    for name, (x, y, width, height, heading) in BOXES.items():
        outline = FancyBboxPatch((x, y), width, height, "round,pad=0,rounding_size=0.1", fill=False, ec=GREY)
        canvas.add_patch(outline)
        canvas.text(x + width / 2, y + height - 0.1, heading, ha="center", va="top", weight="bold", fontsize=9.5)
        if name in lit:
            outline.set(edgecolor=BLUE, linewidth=2.5)
        elif lit:
            canvas.add_patch(Rectangle((x, y), width, height, color="white", alpha=0.65, linewidth=0, zorder=5))
    return figure


def _arrow(canvas: Axes, start: tuple[float, float], end: tuple[float, float], colour: str) -> None:
    canvas.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "shrinkA": 0, "shrinkB": 0})


def _batch(canvas: Axes) -> None:
    """Draw four triplets. The second is given a wrong text, and the fourth a wrong target."""
    dataset = wardrobe.read(DataSettings())
    rows = [row for row in dataset.train[::61].tolist() if len(dataset.texts[row[1]]) < 11]
    for place, (reference, text, target) in enumerate(rows[:4]):
        y = 2.7 - 0.75 * place
        for x, image in ((0.2, reference), (1.7, rows[4][2] if place == 3 else target)):
            canvas.imshow(dataset.images.open(image), extent=(x, x + 0.55, y, y + 0.55), aspect="auto")
        canvas.text(1.225, y + 0.36, "is a bag" if place == 1 else dataset.texts[text], ha="center", fontsize=9)
        _arrow(canvas, (0.9, y + 0.25), (1.55, y + 0.25), NOISY if place % 2 else CLEAN)
        if place % 2:
            canvas.text(1.225, y + 0.03, "wrong", ha="center", color=NOISY, fontsize=8.5)


def _split(canvas: Axes, colours: list[str]) -> None:
    bottom = 2.35  # the height of a similarity of 0
    canvas.scatter(torch.linspace(3.3, 4.15, 6), bottom + 1.2 * MATCHING, c=colours)
    canvas.text(4.3, bottom + 0.85, "clean", color=CLEAN, va="center", fontsize=8.5)
    canvas.text(4.3, bottom - 0.06, "noisy", color=NOISY, va="center", fontsize=8.5)
    # At a similarity of 0.41, the fidelity is half of this batch's mean.
    for label, similarity, line in (("threshold", 0.41, "--"), ("boundary", BOUNDARY, ":")):
        canvas.plot([3.2, 4.25], [bottom + 1.2 * similarity] * 2, line, color=INK, linewidth=1)
        canvas.text(4.3, bottom + 1.2 * similarity, label, va="center", fontsize=8.5)


def _anchor(canvas: Axes) -> None:
    for label, end, colour in (
        ("query $F_c$", (4.25, 0.4), BLUE),
        ("target $F_t$", (4.2, 0.72), INK),
        ("anchor $F_{neg}$", (3.35, 1.3), AMBER),
    ):
        _arrow(canvas, (3.35, 0.4), end, colour)
        canvas.text(end[0] + 0.06, end[1], label, color=colour, va="center", fontsize=9)
    canvas.plot([3.35, 3.47, 3.47], [0.52, 0.52, 0.4], color=GREY, linewidth=1)


def _plan(canvas: Axes, clean: Tensor, colours: list[str]) -> None:
    joint = 0.04 * torch.randn(6, 12, generator=torch.Generator().manual_seed(0))
    joint += torch.cat([MATCHING.diag(), 0.1 * torch.eye(6)], dim=1)
    labels = btu.soft_labels(btu.transport(joint, btu.forbidden_routes(clean), 0.05).plan, clean, 0.7)
    canvas.imshow(labels, extent=(5.65, 7.1, 1.58, 2.33), cmap="Blues", aspect="auto")
    canvas.scatter([5.53] * 6, torch.linspace(2.27, 1.64, 6), s=18, c=colours)
    canvas.plot([6.375] * 2, [1.58, 2.33], color=INK, linewidth=1)
    for x, label in ((6.01, "targets"), (6.74, "anchors")):
        canvas.text(x, 2.39, label, ha="center", fontsize=8.5)
    canvas.text(6.275, 1.3, "soft labels $Y$: where\neach query should go", ha="center", va="center", fontsize=8.5)
