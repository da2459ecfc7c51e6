"""A user's decisions on the rows of a table, and the cleaned table in which they are carried out.

Several people may decide at once, on the screen and in sheets. One rule merges their edits. An edit is taken if its
row's decision is still what its author was shown, skipped if it is already recorded, and otherwise a conflict.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
from filelock import FileLock

from conesep_lib._support.csv_files import write_keeping
from conesep_lib._support.digests import digest, file_digest
from conesep_lib._support.places import relative
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import explaining_access, write_json
from conesep_lib.audit.decisions import CONFLICT, SETTLED, TAKEN, Decision, History, State, cell_key, showed, usual_file
from conesep_lib.audit.doubt import as_table
from conesep_lib.audit.sheets import Cell, audit_sheets, read_cells
from conesep_lib.datasets.assemble import check_text_length
from conesep_lib.datasets.base import ABSENT
from conesep_lib.datasets.files import ImageFiles, locate, read_picture
from conesep_lib.datasets.formats import fault
from conesep_lib.datasets.sheet import our_column
from conesep_lib.datasets.table import ROWS_PER_LABEL, TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment
from conesep_lib.runs.folder import RunFolder

LINES_SHOWN = 10


def row_ids(dataset: TableDataset) -> list[str]:
    """Name each row by its content, so that moving it or renaming a file keeps its id. Repeats share one."""
    parts = ("target" if dataset.of_pairs else "reference", "text", "target")
    written = zip(*map(dataset.sheet.column, parts), strict=True)
    known = (dataset.images.digests, dataset.texts, dataset.images.digests)
    ids = []
    for row, cells, text in zip(dataset.rows.tolist(), written, dataset.written_texts, strict=True):
        content = [cell if at == ABSENT else each[at] for at, cell, each in zip(row, cells, known, strict=True)]
        if text in dataset.spellings:
            content[1] = text
        ids.append(f"r{digest(*content)[:15]}")  # with a letter first, or a spreadsheet would read some as numbers
    return ids


class Review:
    """The decisions on one table. Opening it also reads whatever has been typed into the table's audit.csv."""

    def __init__(self, experiment: Experiment, path: Path | str = "") -> None:
        self.dataset = as_table(experiment.dataset)
        self.table = Path(experiment.config.data_root)
        self.ids = row_ids(self.dataset)
        self.path = Path(path).expanduser() if str(path) else usual_file(self.table, self.ids)
        self._folders = dict(zip(self.ids, self.dataset.folders, strict=True))
        self._audit = (RunFolder.of(experiment.config).path / "audit.csv").resolve()
        self._own: list[str] = []  # the ids of the steps that `undo` may take back

        # If the table's own file has been lost, the sheets restore what they show.
        self._read(self._sheets(), asked=False, adopt=not str(path) and not self.path.exists())
        history = History(self.path)
        gone = [row for row in history.versions.keys() - set(self.ids) if any(history.state(row).decision)]
        if gone:
            notice(f"Decisions on rows that the table no longer has: {len(gone)}. They stay in {self.path}, unused.")

    @property
    def decisions(self) -> list[str]:
        """The decision on each row of the table, in its order. It is empty where there is none."""
        return [str(state.decision) for state in self.states()]

    @property
    def conflicts(self) -> dict[int, list[str]]:
        """By line: the decision that stands, and then those that conflict with it. To settle one, decide again."""
        found: dict[int, list[str]] = {}
        for line, state in zip(self.dataset.sheet.lines, self.states(), strict=True):
            if state.others:
                found.setdefault(line, []).extend(map(str, [state.decision, *state.others]))
        return found

    @cached_property
    def labels(self) -> list[str]:
        """The class labels among which a new text is chosen. There are none if the texts are free."""
        dataset = self.dataset
        is_named = dataset.sheet.columns[dataset.sheet.places["text"]].strip().lower() in ("label", "class")
        rows_per_label = 2 if is_named else ROWS_PER_LABEL
        if dataset.of_pairs and len(dataset.rows) >= rows_per_label * len(dataset.texts):
            return sorted(filter(None, dataset.texts))
        return []

    def states(self) -> list[State]:
        """Say where each row of the table stands, from one reading of the file."""
        history = History(self.path)
        return [history.state(row) if row in history.versions else State() for row in self.ids]

    def sheet_columns(self) -> dict[str, list[str]]:
        """Give the review's columns of audit.csv, in the table's order."""
        states = self.states()
        return {
            "decision": [str(state.decision) for state in states],
            "other_decisions": [" | ".join(str(each) or "undecided" for each in state.others) for state in states],
            "written_from": [state.stamp for state in states],
        }

    def decide(self, by_line: Mapping[Any, str]) -> None:
        """Save decisions, as one step. Each is keep, drop, exchange, "text: …", "target: PATH" or both, or "" for none.

        A row is named by its line, or by its `row_id` in audit.csv. A triplet's new text and new target add up.
        """
        rows: dict[Any, set[str]] = {row: {row} for row in self.ids}
        for line, row in zip(self.dataset.sheet.lines, self.ids, strict=True):
            rows.setdefault(line, set()).add(row)
        with self._step(own=True) as (history, step):
            for line, written in by_line.items():
                if line not in rows:
                    raise ConeSepError(f"No row of {self.table.name} starts on line {line!r}.")
                row, *others = rows[line]
                if others:
                    raise ConeSepError(f"Line {line} lists several captions. Name one by its row_id in audit.csv.")
                now = history.state(row)
                decision = self._checked(row, self._parsed(row, str(written)))
                whole = decision
                if (decision.text or decision.target) and not now.others:
                    whole = Decision("", *(new or old for new, old in zip(decision[1:], now.decision[1:], strict=True)))
                if whole != decision and self.dataset.of_pairs:
                    # Either repair alone makes a pair right, so the two together would make it wrong again.
                    history.record(step, row, decision, CONFLICT)
                    notice(f"Line {line} now has a new image and a new text, which conflict. Decide it again.")
                elif str(whole) != str(now.decision) or now.others:
                    history.record(step, row, whole, SETTLED)

    def edit(self, row: str, decision: Decision, stamp: str) -> None:
        """Save, by the rule, the whole decision of someone who saw the row with this id and this stamp."""
        with self._step(own=True) as (history, step):
            now = history.state(row)
            decision = self._checked(row, decision, now.decision.text)
            outcome = _outcome(now, decision, stamp)
            recorded = now.others if outcome == CONFLICT else [now.decision]  # as it is after a double click
            if str(decision) not in map(str, recorded) or (outcome == SETTLED and now.others):
                history.record(step, row, decision, outcome)

    def undo(self) -> list[int]:
        """Take back the last step that was made through this object, and return its lines. Other steps stay."""
        if not self._own:
            return []
        with self._step(own=False) as (history, step):
            edits = history.steps[self._own[-1]]["edits"] if self._own[-1] in history.steps else []
            if edits:
                history.undo(step, self._own[-1])
        self._own.pop()
        rows = {row for row, _, _ in edits}
        return [line for line, row in zip(self.dataset.sheet.lines, self.ids, strict=True) if row in rows]

    def read_typed(self, path: Path | str = "") -> None:
        """Take the edits in audit.csv, or in a copy of it, as one step. Edits that were undone are taken again."""
        files = [Path(path).expanduser().resolve()] if path else self._sheets()
        self._read(files, asked=True, adopt=bool(path))

    def refresh(self) -> None:
        """Take the edits in audit.csv that have never been read."""
        self._read(self._sheets(), asked=False, adopt=False)

    def _sheets(self) -> list[Path]:
        files = [self._audit, *audit_sheets(self.table), *History(self.path).listed_sheets]
        return [file for file in dict.fromkeys(files) if file.is_file()]

    def _read(self, files: list[Path], asked: bool, adopt: bool) -> None:
        """With `adopt`, what a sheet shows from another file of decisions counts as an edit too."""
        cells = [cell for file in files for cell in read_cells(file, required=asked and adopt)]
        # The first look takes no lock, so that a folder that cannot be written can still be read.
        if next(self._new_edits(History(self.path), cells, asked, adopt), None):
            counts: Counter[Path] = Counter()
            with self._step(own=asked) as (history, step):
                for cell, key, decision in self._new_edits(history, cells, asked, adopt):
                    now = history.state(cell.row)
                    first_shown = history.first_shown.get(cell.file.parts[-2:], {}).get(cell.row)
                    stamp = now.stamp if first_shown == str(now.decision) else cell.stamp
                    history.record(step, cell.row, decision, _outcome(now, decision, stamp))
                    history.stored["cells"][key] = step
                    counts[cell.file] += 1
            for file, count in counts.items():
                notice(f"Edits read from {file.parent.name}/{file.name}: {count}.")
        listed = [f"line {line} has {' and '.join(map(repr, sides))}" for line, sides in self.conflicts.items()]
        if listed:
            notice(
                f"Conflicts in {self.table.name}: {len(listed)} ({'; '.join(listed[:LINES_SHOWN])}). All are kept, and "
                "the first decision on each line stands until you decide that line again. See review.conflicts."
            )

    def _new_edits(
        self, history: History, cells: list[Cell], asked: bool, adopt: bool
    ) -> Iterator[tuple[Cell, str, Decision]]:
        for cell in cells:
            is_adopted = adopt and cell.content and cell.stamp.partition("-")[0] not in history.steps
            if showed(cell.stamp, cell.content) and not is_adopted:
                continue
            try:
                if cell.content.lower() == "proposal" and not cell.proposal:
                    raise ConeSepError("this row has no proposal to take.")
                decision = self._parsed(cell.row, cell.proposal if cell.content.lower() == "proposal" else cell.content)
                key = cell_key(cell.row, cell.stamp, str(decision))
                recorder = history.stored["cells"].get(key)
                if recorder is None or (asked and not history.in_force(recorder)):
                    yield cell, key, self._checked(cell.row, decision)
            except ConeSepError as error:
                raise fault(str(cell.file), cell.line, f"{error} None of its new decisions was taken.") from None

    def _parsed(self, row: str, written: str) -> Decision:
        folder = self._folders.get(row, self.table.parent)
        return Decision.parse(
            written, lambda name: bool(re.search(r"\.[A-Za-z]\w{1,3}$", name)) or locate(name, folder)[1]
        )

    def _checked(self, row: str, decision: Decision, present_text: str = "") -> Decision:
        """Refuse a decision that cannot be carried out, and spell the rest as the table does."""
        check_text_length(decision.text, "The new text")
        if decision.action == "exchange" and self.dataset.of_pairs:
            raise ConeSepError("A pair has one image, so there is nothing to exchange.")
        if decision.text and self.labels and decision.text not in (*self.labels, present_text):
            alike = [label for label in self.labels if label.casefold() == decision.text.casefold()]
            if not alike:
                nearest = ", ".join(map(repr, get_close_matches(decision.text, self.labels, cutoff=0)))
                raise ConeSepError(
                    f"{decision.text[:40]!r} is not one of the table's labels. The nearest are {nearest}."
                )
            decision = decision._replace(text=alike[0])
        if not decision.target:
            return decision._replace(picture="")
        folder = self._folders.get(row, self.table.parent)
        path, exists = locate(decision.target, folder)
        if not exists:
            raise ConeSepError(f"The new target {path} does not exist. Write its path as the table would.")
        read_picture(path, 1)
        name = decision.target if Path(decision.target).is_absolute() else relative(path, folder)
        return decision._replace(target=name, picture=file_digest(path))

    @contextmanager
    def _step(self, own: bool) -> Iterator[tuple[History, str]]:
        """Read afresh under a lock, since two notebooks may review one table. After an error nothing is saved."""
        step = f"s{uuid4().hex[:12]}"
        with explaining_access(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                history = History(self.path)
                yield history, step
                if step in history.steps:
                    table = relative(self.table.resolve(), self.path.parent.resolve())
                    history.stored["tables"] = sorted({*history.stored["tables"], table})
                    write_json(self.path, history.stored, compact=True)
                    if own:
                        self._own.append(step)


def _outcome(now: State, decision: Decision, stamp: str) -> str:
    """Apply the rule. An edit ends the row's conflicts only if its author could see them all."""
    if stamp.partition("-")[0] == now.version:
        return SETTLED
    return TAKEN if showed(stamp, str(now.decision)) or str(decision) == str(now.decision) else CONFLICT


def write_cleaned(review: Review, path: Path | str) -> Path:
    """Write the table with the review's decisions carried out, as a CSV file whose paths work from where it lies."""
    path = Path(path).expanduser()
    if path.suffix.lower() != ".csv":
        raise ConeSepError(f"The cleaned table is a CSV file, so {path.name} must end in .csv.")
    if path.exists() and path.samefile(review.table):
        raise ConeSepError(f"{path} is your own table, which is never changed. Choose another name.")
    review.refresh()
    sheet = review.dataset.sheet
    text = sheet.places["text"]
    target = sheet.places["target"]
    reference = sheet.places.get("reference", target)
    paths_from = our_column(sheet.columns, "paths_from")
    base = path.resolve().parent
    rows = []
    done: Counter[str] = Counter()
    for line, given, folder, state in zip(
        sheet.lines, sheet.cells, review.dataset.folders, review.states(), strict=True
    ):
        decision = state.decision
        repairs = [part for part in ("text", "target") if getattr(decision, part)]
        done.update(repairs or [decision.action or "undecided"])
        cells = list(given)
        if decision.action == "exchange":
            cells[reference], cells[target] = cells[target], cells[reference]
        cells[text] = review.dataset.spellings.get(decision.text, decision.text) or cells[text]
        if decision.target:
            cells[target] = _new_target(review.dataset, line, decision, folder)
        for image in {reference, target}:
            cells[image] = _seen_from(base, cells[image].strip(), folder)
        if paths_from is not None:
            cells[paths_from] = ""
        if decision.action != "drop":
            rows.append(cells)
    write_keeping(path, pd.DataFrame(rows, columns=sheet.columns))
    notice(f"Wrote {len(rows):,} rows to {path} ({', '.join(f'{name} {n:,}' for name, n in sorted(done.items()))}).")
    return path


def _new_target(dataset: TableDataset, line: int, decision: Decision, folder: Path) -> str:
    """Name the picture that was chosen. If its file has since been renamed, the table may know the new name."""
    images = dataset.images
    assert isinstance(images, ImageFiles)
    path, exists = locate(decision.target, folder)
    if not (exists and file_digest(path) == decision.picture) and decision.picture in images.digests:
        return relative(images.paths[images.digests.index(decision.picture)], folder)
    if not exists:
        problem = f"its new target, {decision.target}, is gone. Put that file back, or decide the row again."
        raise fault(dataset.sheet.name, line, problem)
    return decision.target


def _seen_from(base: Path, cell: str, folder: Path) -> str:
    if not cell or Path(cell).is_absolute():
        return cell
    path = locate(cell, folder.resolve())[0]
    return relative(path.parent.resolve() / path.name, base)
