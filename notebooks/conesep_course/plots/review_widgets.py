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
import torch
from IPython.display import DisplayHandle

from conesep_course.plots.widgets import show_controls
from conesep_lib.audit import Audit, Review
from conesep_lib.audit.decisions import Decision, State
from conesep_lib.audit.report import findings
from conesep_lib.composers import embed_queries
from conesep_lib.datasets.files import ImageFiles, locate, read_picture
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment
from conesep_lib.runs import Run

PAGE = 5  # rows
SIDE = 112  # pixels
MATCHES = 5
ALL, CONFLICTS = "all rows", "conflicts"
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
        source = ""
        caption += ": cannot be read"
    size = f"width: {SIDE}px; height: {SIDE}px; max-width: none; margin: 0; object-fit: contain"
    label = f'<div {PLAIN} style="font-size: 11px; line-height: 1.3; overflow-wrap: anywhere">{escape(caption)}</div>'
    return f'<div style="flex: 0 0 {SIDE}px; text-align: center"><img {source} alt="" style="{size}">{label}</div>'


def words(text: str, width: int = 190) -> str:
    style = f"flex: 0 0 {width}px; max-height: 130px; overflow: auto; overflow-wrap: anywhere; line-height: 1.4"
    return f'<div {PLAIN} style="{style}">{escape(text) or "<i>(no text)</i>"}</div>'


def warning(text: str) -> str:
    return f'<b {PLAIN} role="alert" style="color: #C0392B; line-height: 1.4">{escape(text)}</b>'


def side_by_side(parts: Sequence[str]) -> str:
    return f'<div style="display: flex; flex-wrap: wrap; gap: 12px; align-items: center">{"".join(parts)}</div>'


def _quoted(decision: Decision) -> str:
    written = str(decision) or "undecided"
    return f"“{written}”" if len(written) <= 50 else f"“{written[:50]}…”"


class ReviewWidget:
    """Every row of an audit, worst first, a page at a time. Each click is saved at once by `review`."""

    def __init__(self, result: Audit, review: Review) -> None:
        self.review = review
        self.ranked = findings(result)
        self.cards: list[Card] = []
        self.refused: dict[int, str] = {}  # by row, why its last decision was not saved
        self.position = ""

        problems = sorted(set(self.ranked["problem"]) - {""})
        self.which = widgets.Dropdown(
            options=[ALL, CONFLICTS, *problems], description="show", layout={"width": "230px"}
        )
        self.page = widgets.BoundedIntText(1, min=1, description="page", layout={"width": "160px"})
        self.which.observe(lambda _: self._turn_to(1), "value")
        self.page.observe(lambda _: self._draw(), "value")
        self.to_conflicts = self.button("Show conflicts", self._show_conflicts)
        buttons = [
            self.button("Previous", lambda: self._turn_to(self.page.value - 1)),
            self.button("Next", lambda: self._turn_to(self.page.value + 1)),
            self.button("First undecided", self._resume),
            self.button("Undo", self._undo),
            self.to_conflicts,
        ]
        self.status = widgets.HTML()
        self.rows = widgets.VBox()
        self.panel = widgets.VBox(
            [widgets.HBox([self.which, self.page, *buttons], layout=WRAP), self.status, self.rows]
        )
        self._draw()

    def show(self) -> None:
        show_controls(self.panel)

    def button(self, name: str, action: Callable[[], object]) -> widgets.Button:
        def clicked(_: object) -> None:
            try:
                action()
            except ConeSepError as error:  # which would otherwise reach only JupyterLab's log
                self.status.value = warning(str(error))

        button = widgets.Button(description=name, layout={"width": "auto"})
        button.on_click(clicked)
        return button

    def save(self, card: "Card", decision: Decision, seen: State) -> None:
        """Save a decision that was made while `card` showed `seen`. Other rows stay as they were shown."""
        ids = self.review.ids
        self.refused.pop(card.row, None)
        try:
            self.review.edit(ids[card.row], decision, seen.stamp)
        except ConeSepError as error:
            self.refused[card.row] = str(error)
        states = self.review.states()
        for each in {card, *self.cards}:
            if ids[each.row] == ids[card.row]:
                each.update(states[each.row])
        line = self.review.dataset.sheet.lines[card.row]
        self._report(states, f"Line {line} is {_quoted(states[card.row].decision)}.")

    def _listed(self, states: list[State]) -> list[int]:
        if self.which.value == CONFLICTS:
            return [row for row in self.ranked.index if states[row].others]
        if self.which.value == ALL:
            return self.ranked.index.tolist()
        return self.ranked.index[self.ranked["problem"] == self.which.value].tolist()

    def _turn_to(self, page: int) -> None:
        before = self.page.value
        self.page.value = page
        if self.page.value == before:  # otherwise the change has drawn it
            self._draw()

    def _show_conflicts(self) -> None:
        self.which.value = CONFLICTS
        self._turn_to(1)

    def _resume(self) -> None:
        states = self.review.states()
        first = next((at for at, row in enumerate(self._listed(states)) if not any(states[row].decision)), 0)
        self._turn_to(1 + first // PAGE)

    def _undo(self) -> None:
        lines = self.review.undo()
        self._draw(f"Your last step is undone, on line {_few(lines)}." if lines else "You have nothing to undo.")

    def _draw(self, news: str = "") -> None:
        states = self.review.states()
        listed = self._listed(states)
        self.page.max = max(1, math.ceil(len(listed) / PAGE))
        start = PAGE * (self.page.value - 1)
        rows = listed[start : start + PAGE]
        # The cards are new, and the old ones stay alive. So a click that waited for a busy kernel reaches its own row.
        self.cards = [Card(self, row, states[row]) for row in rows]
        self.rows.children = [card.box for card in self.cards]
        self.position = f"Rows {start + 1:,} to {start + len(rows):,} of {len(listed):,}." if rows else "No such rows."
        self._report(states, news)

    def _report(self, states: list[State], news: str) -> None:
        lines = self.review.dataset.sheet.lines
        conflicts = [line for line, state in zip(lines, states, strict=True) if state.others]
        self.to_conflicts.disabled = not conflicts
        decided = sum(any(state.decision) for state in states)
        parts = [f"{self.position} Decided and saved: {decided:,}.", f"<span {PLAIN}>{escape(news)}</span>"]
        if self.refused:
            parts.append(warning(f"Not saved: line {_few([lines[row] for row in self.refused])}."))
        if conflicts:
            parts.append(warning(f"Conflicts: line {_few(conflicts)}."))
        self.status.value = " ".join(parts)


class Card:
    """One row on the page. A box is saved when Enter is pressed in it, or when it is left."""

    def __init__(self, owner: ReviewWidget, row: int, state: State) -> None:
        self.owner = owner
        self.row = row
        self.seen = state  # what this card's buttons and boxes edit
        self.found = owner.ranked.loc[row]
        dataset = owner.review.dataset
        self.names = {"text": "text", "target": "image" if dataset.of_pairs else "target"}
        self.original = {part: dataset.sheet.cell(row, part) for part in self.names}
        part, _, value = self.found["proposal"].partition(": ")
        self.proposal = Decision(**{part: value}) if value else Decision(part)

        actions: dict[str, Callable[[], None]] = {"Keep": self._keep, "Drop": partial(self._decide, Decision("drop"))}
        if not dataset.of_pairs:
            actions["Exchange"] = partial(self._decide, Decision("exchange"))
        actions["Clear"] = partial(self._decide, Decision())
        if any(self.proposal):
            actions["Take proposal"] = partial(self._decide, self.proposal)
        self.buttons = {name: owner.button(name, action) for name, action in actions.items()}

        self.boxes = {
            part: widgets.Text(description=f"new {name}", continuous_update=False, layout={"width": "380px"})
            for part, name in self.names.items()
        }
        if owner.review.labels:
            self.boxes["text"] = widgets.Dropdown(description="new label", layout={"width": "380px"})
        self.is_filling = False  # only the reader's typing is a decision
        for part, box in self.boxes.items():
            box.observe(partial(self._typed, part), "value")

        self.view = widgets.HTML()
        self.message = widgets.HTML()
        self.sides = widgets.HBox(layout=WRAP)
        bars = [widgets.HBox(list(each.values()), layout=WRAP) for each in (self.buttons, self.boxes)]
        border = {"border_top": "1px solid #BBBBBB", "padding": "4px 0"}
        self.box = widgets.VBox([self.view, *bars, self.message, self.sides], layout=border).add_class("review-row")
        self.update(state)

    def update(self, state: State) -> None:
        """Show where the row stands. A conflict that is new to the card is settled only by choosing a side."""
        before = self.seen.decision
        if not state.others:
            self.seen = state
        is_replaced = not state.others and str(before) not in str(state.decision)
        self.view.value = self._heading(state.decision, before if is_replaced else None) + self._pictures(state)

        refusal = self.owner.refused.get(self.row)
        sides = [state.decision, *state.others] if state.others else []
        messages = [f"Not saved. {refusal}"] if refusal else []
        if sides:
            listed = " or ".join(f"“{str(side) or 'undecided'}”" for side in sides)
            messages.append(f"Conflict: {listed}. The first stands until you choose.")
        self.message.value = "<br>".join(map(warning, messages))
        self.sides.children = [
            self.owner.button(f"Use {_quoted(side)}", partial(self.owner.save, self, side, state)) for side in sides
        ]

        self.is_filling = True
        for part, box in self.boxes.items():
            value = getattr(state.decision, part) or self.original[part]
            if isinstance(box, widgets.Dropdown):
                box.options = list(dict.fromkeys([*self.owner.review.labels, self.original[part], value]))
            if not (refusal and isinstance(box, widgets.Text) and box.value):  # what was refused stays, to be corrected
                box.value = value
        self.is_filling = False

    def _decide(self, decision: Decision) -> None:
        self.owner.save(self, decision, self.seen)

    def _keep(self) -> None:
        """Keep the row as the card shows it, with any new text or target."""
        shown = self.seen.decision
        self._decide(shown if shown.text or shown.target else Decision("keep"))

    def _typed(self, part: str, _: object) -> None:
        if not self.is_filling:
            value = self.boxes[part].value.strip()
            change = {"action": "", part: "" if value == self.original[part] else value}
            self._decide(self.seen.decision._replace(**change))

    def _heading(self, decision: Decision, replaced: Decision | None) -> str:
        notes = [f"line {self.found['line']}", f"doubt {self.found['doubt']:.1f}", self.found["problem"]]
        if self.found["odd_picture"]:
            notes.append(f"odd image: {self.found['odd_picture']}")
        standing = f"<mark {PLAIN}>decided: {escape(str(decision)[:200])}</mark>" if any(decision) else "undecided"
        if replaced:
            standing += " " + warning(f"This replaced {_quoted(replaced)}. Undo brings that back.")
        return f"<b>{' · '.join(filter(None, notes))}</b> · {standing}"

    def _pictures(self, state: State) -> str:
        dataset = self.owner.review.dataset
        name = self.names["target"]

        def image(cell: str, caption: str) -> str:
            return picture(locate(cell, dataset.folders[self.row])[0], caption)

        parts = [] if dataset.of_pairs else [image(dataset.sheet.cell(self.row, "reference"), "reference")]
        parts += [words(self.original["text"]), image(self.original["target"], name)]
        targets = [side.target for side in (state.decision, *state.others) if side.target]
        parts += [image(target, f"new {name}: {Path(target).name}") for target in targets]
        if self.proposal.target and self.proposal.target not in targets:
            parts.append(image(self.proposal.target, f"proposed {name}"))
        elif self.proposal.text or self.proposal.action:
            parts.append(words(f"Proposal: {self.proposal.text or 'exchange the images'}"))
        return side_by_side(parts)


def _few(lines: list[int]) -> str:
    listed = ", ".join(map(str, lines[:5]))
    return listed if len(lines) <= 5 else f"{listed}, …"


def search_box(run: Run, experiment: Experiment, example: Sequence[int]) -> None:
    """Search the table's images with `run`, starting from the row `example`. Pairs can be searched by image too."""
    dataset = experiment.dataset
    images = dataset.images
    assert isinstance(images, ImageFiles)
    index = run.index(images.paths)
    known = dict(zip(images.names, images.paths, strict=True))
    name = widgets.Combobox(
        images.names[example[0]], options=images.names[:1000], description="image" if dataset.of_pairs else "reference"
    )
    text = widgets.Text(dataset.texts[example[1]], description="text", continuous_update=False)

    def named_image() -> Path:
        typed = name.value.strip()
        if not typed:
            raise ConeSepError("Give an image: the name of one of the table's images, or any image's path.")
        return known.get(typed, Path(os.path.expanduser(typed)))  # noqa: PTH111 (Path raises at an unknown ~name)

    def images_found() -> list[str]:
        reference = None if dataset.of_pairs else named_image()
        matches = index.search(reference, text.value, MATCHES)
        asked = [picture(reference, "reference")] if reference else []
        shown = [picture(match.path, f"{match.path.name} ({match.similarity:.2f})") for match in matches]
        return [*asked, words(text.value), *shown]

    if not dataset.of_pairs:
        _searcher([name, text], "Search", images_found)
        return

    # The texts' features are cached, so this is far quicker than `run.search_texts`, which encodes them each time.
    rows = torch.zeros(len(dataset.texts), 3, dtype=torch.long)
    rows[:, 1] = torch.arange(len(dataset.texts))
    text_vectors = embed_queries(run.composer, experiment.features, rows).float().cpu()  # [texts, D]

    def texts_found() -> list[str]:
        path = named_image()
        similarity = text_vectors @ torch.from_numpy(run.embed_images([path])[0])
        best = similarity.argsort(descending=True, stable=True)[:MATCHES].tolist()
        return [picture(path, "image"), *(words(f"{dataset.texts[at]} ({similarity[at]:.2f})", SIDE) for at in best)]

    _searcher([text], "Find images", images_found)
    _searcher([name], "Find texts", texts_found)


def _searcher(boxes: list[widgets.Widget], label: str, search: Callable[[], list[str]]) -> None:
    """Show the boxes with a button, and the results below as an ordinary output, which a saved notebook keeps."""

    def found() -> dict[str, str]:
        try:
            html = side_by_side(search())
        except ConeSepError as error:
            html = warning(str(error))
        return {"text/html": f'<div class="search-results">{html}</div>', "text/plain": "<search results>"}

    results = DisplayHandle()
    button = widgets.Button(description=label)
    button.on_click(lambda _: results.update(found(), raw=True))
    if not boxes[-1].continuous_update:
        boxes[-1].observe(lambda _: button.click(), "value")
    show_controls(widgets.HBox([*boxes, button], layout=WRAP))
    results.display(found(), raw=True)
