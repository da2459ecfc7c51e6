"""The figures and the puzzle of lesson 00: kinds of noise, memorisation, small losses and modality suppression."""

import math

import ipywidgets
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import BLUE, GREY, KIND_COLOURS, KIND_LABELS, panels
from conesep_course.plots.widgets import explore
from conesep_lib.datasets import Dataset
from conesep_lib.noise import KINDS, NoiseRecord

LETTERS = "ABCD"
NO_GUESS = "?"
LINE_STYLES = {"clean": "-", "reference": "--", "text": "-", "target": "-."}  # curves often overlap


def kinds_figure(dataset: Dataset, triplets: Tensor, record: NoiseRecord, rows: Tensor, title: str) -> Figure:
    """Draw these rows of the triplets [N, 3], each under the name of its kind."""
    kinds = [KINDS[kind] for kind in record.kind[rows].tolist()]
    labels = [KIND_LABELS[kind] for kind in kinds]
    return triplet_figure(dataset, triplets[rows], title, labels, [KIND_COLOURS[kind] for kind in kinds])


class SpotTheWrongTriplet:
    """Puzzles of three clean triplets and a wrong one, which is drawn from the rows that are `visibly_wrong` [N]."""

    def __init__(self, dataset: Dataset, triplets: Tensor, record: NoiseRecord, visibly_wrong: Tensor) -> None:
        self.dataset = dataset
        self.triplets = triplets
        self.record = record
        self.clean_rows = record.is_clean.nonzero()[:, 0]
        self.wrong_rows = visibly_wrong.nonzero()[:, 0]

    def rows(self, puzzle: int) -> Tensor:
        generator = _seeded(puzzle)
        clean = self.clean_rows[torch.randperm(len(self.clean_rows), generator=generator)[: len(LETTERS) - 1]]
        order = torch.randperm(len(self.wrong_rows), generator=_seeded(0))  # one order, so that no puzzle repeats
        wrong = self.wrong_rows[order[[puzzle % len(order)]]]
        return torch.cat([clean, wrong])[torch.randperm(len(LETTERS), generator=generator)]

    def answer(self, puzzle: int) -> tuple[str, str]:
        """Return the wrong triplet's letter and kind."""
        kinds = self.record.kind[self.rows(puzzle)]
        return LETTERS[int(kinds.argmax())], KINDS[int(kinds.max())]

    def draw(self, puzzle: int, guess: str) -> Figure:
        rows = self.rows(puzzle)
        if guess == NO_GUESS:
            title = f"Puzzle {puzzle}: one of these four triplets is wrong. Which?"
            return triplet_figure(self.dataset, self.triplets[rows], title, LETTERS)
        letter, wrong_part = self.answer(puzzle)
        reply = "Yes" if guess == letter else f"No, {guess} is clean"
        title = f"{reply}: {letter} has a wrong {wrong_part}"
        colours = [KIND_COLOURS[KINDS[kind]] for kind in self.record.kind[rows].tolist()]
        return triplet_figure(self.dataset, self.triplets[rows], title, LETTERS, colours)

    def show(self, name: str) -> None:
        puzzle = ipywidgets.IntSlider(1, min=1, max=30, description="puzzle")
        guess = ipywidgets.ToggleButtons(options=[NO_GUESS, *LETTERS], description="your guess")
        guess.style.button_width = "3em"
        puzzle.observe(lambda _: setattr(guess, "value", NO_GUESS), "value")  # or the last guess gives it away
        explore(self.draw, name, puzzle=puzzle, guess=guess)


def memorisation_figure(
    losses: Tensor, record: NoiseRecord, scores: list[float], clean_score: float, batch_size: int, title: str
) -> Figure:
    """Plot each kind's mean loss, from `losses` [epochs, N], beside the evaluation score after each epoch."""
    figure, (left, right) = panels(title, columns=2)
    _by_epoch(left, {kind: losses[:, rows].mean(1).tolist() for kind, rows in _kinds_in(record).items()})
    _level(left, math.log(batch_size), "a blind guess")
    left.set(title="Training triplets", ylabel="mean loss", ylim=(0, None))
    left.legend(loc="upper right", bbox_to_anchor=(1, 0.72))
    right.plot(range(1, len(scores) + 1), scores, color=BLUE, label="trained on the noisy triplets")
    _level(right, clean_score, "a short run on the clean triplets")
    right.set(title="Unseen, clean queries", xlabel="epoch", ylabel="score (%)", ylim=(0, 100))
    right.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))
    right.legend(loc="lower right")
    return figure


def small_loss_figure(
    losses: Tensor, record: NoiseRecord, aurocs: dict[str, list[float]], epochs: list[int], title: str
) -> Figure:
    """Draw histograms of `losses` [epochs, N] after each of `epochs`, beside each wrong kind's AUROC by epoch."""
    figure, (*histograms, curves) = panels(title, columns=len(epochs) + 1)
    edges = torch.linspace(0, 10, 31).tolist()
    for axes, epoch in zip(histograms, epochs, strict=True):
        for kind, rows in _kinds_in(record).items():
            values = losses[epoch - 1, rows].clamp(max=edges[-1])
            weights = torch.full_like(values, 100 / len(values))
            axes.hist(values, bins=edges, weights=weights, histtype="step", color=KIND_COLOURS[kind], linewidth=2)
        axes.set(title=f"After epoch {epoch}", xlabel="loss (10 and above in the last bin)")
    histograms[0].set_ylabel("triplets of that kind (%)")
    histograms[-1].legend([KIND_LABELS[kind] for kind in _kinds_in(record)])
    _by_epoch(curves, aurocs)
    _level(curves, 0.5, "a coin toss")
    curves.set(title="The loss as a noise detector", ylabel="AUROC", ylim=(0, 1))
    curves.legend(loc="lower right")
    return figure


def suppression_figure(with_text: Tensor, blanked: Tensor, record: NoiseRecord, batch_size: int, title: str) -> Figure:
    """Compare the means of the losses [N] with each triplet's own text and with a blank one."""
    figure, (axes,) = panels(title, height=3.2)
    kinds = _kinds_in(record)
    for place, (kind, rows) in enumerate(kinds.items()):
        colour = KIND_COLOURS[kind]
        means = [float(losses[rows].mean()) for losses in (with_text, blanked)]
        bars = axes.bar([place - 0.2, place + 0.2], means, 0.36, color=[colour, "white"], edgecolor=colour, linewidth=2)
        axes.bar_label(bars, [f"own text: {means[0]:.1f}", f"blank text: {means[1]:.1f}"], padding=2)
    _level(axes, math.log(batch_size), "a blind guess")
    axes.set_xticks(range(len(kinds)), [KIND_LABELS[kind] for kind in kinds])
    axes.set(xlabel="kind of triplet", ylabel="mean loss")
    axes.margins(y=0.15)
    return figure


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _kinds_in(record: NoiseRecord) -> dict[str, Tensor]:
    return {kind: record.of_kind(kind) for kind in KINDS if record.of_kind(kind).any()}


def _by_epoch(axes: Axes, curves: dict[str, list[float]]) -> None:
    for kind, values in curves.items():
        epochs = range(1, len(values) + 1)
        axes.plot(epochs, values, LINE_STYLES[kind], color=KIND_COLOURS[kind], label=KIND_LABELS[kind])
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))


def _level(axes: Axes, height: float, label: str) -> None:
    axes.axhline(height, color=GREY, linestyle=":", linewidth=1.5)
    axes.text(0.99, height, label, transform=axes.get_yaxis_transform(), ha="right", va="bottom", fontsize=9)
