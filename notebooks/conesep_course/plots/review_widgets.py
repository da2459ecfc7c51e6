"""Lesson 06's two tools: a review of the audited rows, and a search box. Both draw in HTML, which shows any script."""

import io
import math
import os
from base64 import b64encode
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path

import ipywidgets as widgets
from IPython.display import DisplayHandle

from conesep_course.plots.widgets import show_controls
from conesep_lib.audit import Audit, Review
from conesep_lib.audit.decision import Decision
from conesep_lib.audit.planting import MISTAKES
from conesep_lib.audit.report import findings
from conesep_lib.datasets.files import ImageFiles, read_picture
from conesep_lib.datasets.table import locate
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.search import Index

PAGE, SIDE = 5, 112  # rows, and pixels
WRAP = {"flex_flow": "row wrap"}
PLAIN = 'class="mathjax_ignore tex2jax_ignore" dir="auto"'  # a price such as $5 is no formula


def picture(path: Path, caption: str) -> str:
    buffer = io.BytesIO()
    try:
        image = read_picture(path, 2 * SIDE)
        image.thumbnail((2 * SIDE, 2 * SIDE))
        image.save(buffer, "JPEG", quality=85)
        source = f'src="data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"'
    except ConeSepError:
        source, caption = "", f"{caption}: cannot be read"
    size = f"width: {SIDE}px; height: {SIDE}px; max-width: none; margin: 0; object-fit: contain"
    label = f'<div {PLAIN} style="font-size: 11px; line-height: 1.3; overflow-wrap: anywhere">{escape(caption)}</div>'
    return f'<div style="flex: 0 0 {SIDE}px; text-align: center"><img {source} alt="" style="{size}">{label}</div>'


def words(text: str) -> str:
    style = "flex: 0 0 190px; max-height: 130px; overflow: auto; overflow-wrap: anywhere; line-height: 1.4"
    return f'<div {PLAIN} style="{style}">{escape(text) or "<i>(no text)</i>"}</div>'


def warning(text: str) -> str:
    return f'<b {PLAIN} role="alert" style="color: #C0392B; line-height: 1.4">{escape(text)}</b>'


def side_by_side(parts: Sequence[str]) -> str:
    return f'<div style="display: flex; flex-wrap: wrap; gap: 12px; align-items: center">{"".join(parts)}</div>'


class ReviewWidget:
    """Every row of an audit, worst first. Each click is saved by `review` before the page is drawn again."""

    def __init__(self, result: Audit, review: Review) -> None:
        self.review, self.ranked = review, findings(result)
        self.refused: dict[int, str] = {}  # by row, why its last decision was not saved
        problems = dict.fromkeys(MISTAKES[name][0] for name in result.mistakes)
        self.problem = widgets.Dropdown(options=["any", *problems], description="problem", layout={"width": "230px"})
        self.page = widgets.BoundedIntText(1, min=1, description="page", layout={"width": "170px"})
        self.status, self.rows = widgets.HTML(), widgets.VBox()
        self.page.observe(lambda _: self._draw(), "value")
        self.problem.observe(lambda _: self._turn(-self.page.value), "value")
        turns = [self._button(name, partial(self._turn, step)) for name, step in (("Previous", -1), ("Next", 1))]
        moves = [*turns, self._button("First undecided", self._resume), self._button("Undo", self._undo)]
        bar = widgets.HBox([self.problem, self.page, *moves], layout=WRAP)
        self.panel = widgets.VBox([bar, self.status, self.rows])
        self.cards = [_Card(self) for _ in range(PAGE)]
        self._draw()

    def show(self) -> None:
        show_controls(self.panel)

    def decide(self, row: int, decision: str) -> None:
        self.refused.pop(row, None)
        try:
            self.review.decide({self.review.ids[row]: decision})
        except ConeSepError as error:
            self.refused[row] = str(error)
        self._draw()

    def _button(self, name: str, action: Callable[[], object]) -> widgets.Button:
        button = widgets.Button(description=name, layout={"width": "auto"})
        button.on_click(lambda _: self._guarded(action))
        return button

    def _shown(self) -> list[int]:
        wanted = self.ranked["problem"].eq(self.problem.value) | (self.problem.value == "any")
        return self.ranked.index[wanted].tolist()

    def _turn(self, pages: int) -> None:
        self.page.value += pages
        self._draw()

    def _resume(self) -> None:
        decisions = self.review.decisions
        self.page.value = 1 + next((at for at, row in enumerate(self._shown()) if not decisions[row]), 0) // PAGE

    def _undo(self) -> None:
        lines = self.review.undo()
        self._draw(f"Your last step is undone, on line {_listed(lines)}." if lines else "You have nothing to undo.")

    def _guarded(self, action: Callable[[], object]) -> None:
        """An error in a callback would reach only JupyterLab's log."""
        try:
            action()
        except ConeSepError as error:
            self.status.value = warning(str(error))

    def _draw(self, news: str = "") -> None:
        shown, standing, lines = self._shown(), self.review.standing(), self.review.dataset.sheet.lines
        self.page.max = max(1, math.ceil(len(shown) / PAGE))
        start = PAGE * (self.page.value - 1)
        rows = shown[start : start + PAGE]
        self.rows.children = [card.showing(row, *standing[row]) for card, row in zip(self.cards, rows, strict=False)]
        troubles = {
            "Not saved": [lines[row] for row in self.refused],
            "Conflicts": [line for line, (_, others) in zip(lines, standing, strict=True) if others],
        }
        self.status.value = (
            f"Rows {start + bool(rows):,} to {start + len(rows):,} of {len(shown):,}. "
            f"Decided and saved: {sum(any(decision) for decision, _ in standing):,}. {news} "
        ) + " ".join(warning(f"{name}: line {_listed(found)}.") for name, found in troubles.items() if found)


class _Card:
    """One place on the page. A box is saved when Enter is pressed in it, or when it is left."""

    def __init__(self, owner: ReviewWidget) -> None:
        self.owner, self.row, self.proposal = owner, 0, ""
        self.view, self.message = widgets.HTML(), widgets.HTML()
        self.filled: dict[str, str] = {}  # what each box held last, so that only typing counts as a change
        choices = {"Keep": "keep", "Drop": "drop", "Exchange": "exchange", "Clear": ""}
        self.names = {"text": "text", "target": "target"}
        if owner.review.dataset.of_pairs:
            del choices["Exchange"]
            self.names["target"] = "image"
        buttons = [owner._button(name, partial(self._decide, each)) for name, each in choices.items()]
        self.take = owner._button("Take proposal", lambda: self._decide(self.proposal))
        self.boxes = {
            part: widgets.Text(description=f"new {name}", continuous_update=False, layout={"width": "380px"})
            for part, name in self.names.items()
        }
        for part, box in self.boxes.items():
            box.observe(partial(self._typed, part), "value")
        bars = [widgets.HBox(each, layout=WRAP) for each in ([*buttons, self.take], list(self.boxes.values()))]
        border = {"border_top": "1px solid #BBBBBB", "padding": "4px 0"}
        self.box = widgets.VBox([self.view, *bars, self.message], layout=border).add_class("review-row")

    def _decide(self, decision: str) -> None:
        self.owner.decide(self.row, decision)

    def _typed(self, part: str, _: object) -> None:
        if (value := self.boxes[part].value) != self.filled[part]:
            self.filled[part] = value
            self._decide(f"{part}: {value}")

    def showing(self, row: int, decision: Decision, others: list[Decision]) -> widgets.VBox:
        dataset, found = self.owner.review.dataset, self.owner.ranked.loc[row]
        sheet, folder = dataset.sheet, dataset.folders[row]
        text, target = sheet.cell(row, "text"), sheet.cell(row, "target")
        parts = [] if sheet.of_pairs else [picture(locate(sheet.cell(row, "reference"), folder)[0], "reference")]
        parts += [words(text), picture(locate(target, folder)[0], self.names["target"])]
        action, _, value = found["proposal"].partition(": ")
        if decision.target:
            parts.append(picture(locate(decision.target, folder)[0], f"new {self.names['target']}"))
        if action == "target" and value != decision.target:
            parts.append(picture(locate(value, folder)[0], "proposed target"))
        elif action in ("text", "exchange"):
            parts.append(words(f"Proposal: {value or 'exchange the images'}"))
        notes = [f"line {found['line']}", f"doubt {found['doubt']:.1f}", f"if wrong: {found['problem']}"]
        notes += [f"odd image: {found['odd_picture']}"] * bool(found["odd_picture"])
        decided = f" · <mark {PLAIN}>decided: {escape(str(decision)[:200])}</mark>" * any(decision)
        self.view.value = f"<b>{' · '.join(notes)}</b>{decided}{side_by_side(parts)}"
        messages = [f"Not saved. {self.owner.refused[row]}"] if row in self.owner.refused else []
        messages += [f"Conflict: a sheet says “{each}”. Decide this row again to settle it." for each in others]
        self.message.value = "<br>".join(map(warning, messages))
        if row != self.row or row not in self.owner.refused:  # what was refused stays in its box, to be corrected
            for part, now in (("text", decision.text or text), ("target", decision.target or target)):
                self.filled[part] = self.boxes[part].value = now
        self.row, self.proposal, self.take.disabled = row, found["proposal"], not action
        return self.box


def _listed(lines: list[int]) -> str:
    return ", ".join(map(str, lines[:5])) + ", …" * (len(lines) > 5)


def search_box(index: Index, images: ImageFiles, reference: int | None, text: str, top: int = 5) -> None:
    """The reference is a name from the table, or any path. Pairs have None. The results are an ordinary output."""
    known, results = dict(zip(images.names, images.paths, strict=True)), DisplayHandle()
    name = widgets.Combobox(images.names[reference or 0], options=images.names[:1000], description="reference")
    change = widgets.Text(text, description="text", continuous_update=False)
    button = widgets.Button(description="Search")

    def found() -> dict[str, str]:
        typed = name.value.strip()
        path = known.get(typed, Path(os.path.expanduser(typed)))  # noqa: PTH111 (Path raises at an unknown ~name)
        try:
            if not typed:
                raise ConeSepError("Give a reference: the name of one of the table's images, or any image's path.")
            matches = index.search(None if reference is None else path, change.value, top)
            shown = [picture(match.path, f"{match.path.name} ({match.similarity:.2f})") for match in matches]
            asked = [] if reference is None else [picture(path, "reference")]
            html = side_by_side([*asked, words(change.value), *shown])
        except ConeSepError as error:
            html = warning(str(error))
        return {"text/html": f'<div class="search-results">{html}</div>', "text/plain": "<search results>"}

    button.on_click(lambda _: results.update(found(), raw=True))
    change.observe(lambda _: button.click(), "value")
    show_controls(widgets.HBox([change, button] if reference is None else [name, change, button], layout=WRAP))
    results.display(found(), raw=True)
