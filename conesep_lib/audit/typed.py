"""Decisions typed into a sheet, which is audit.csv or a copy of it.

Each row says what it was `written_from`. So an untouched cell is known as such, however old the copy, and an edited one
is merged three ways: with what it showed at first, and with what the row has now.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from conesep_lib._support.digests import digest
from conesep_lib._support.progress import notice
from conesep_lib.audit.decision import Decision, merge
from conesep_lib.audit.history import Check, History, Step
from conesep_lib.datasets.formats import HEADER_WITHIN, fault, read_records
from conesep_lib.datasets.sheet import our_column
from conesep_lib.errors import ConeSepError

COLUMNS = ("row_id", "decision", "written_from", "proposal")  # the first two are needed
LINES_SHOWN = 10


class Cell(NamedTuple):
    line: int
    row: str
    content: str
    written_from: str
    proposal: str

    @property
    def key(self) -> str:
        """Shared by this cell's copies in every copy of the sheet."""
        return f"{self.row} {self.written_from}"

    @property
    def version(self) -> str:
        return self.written_from.partition("-")[0]

    def decision(self) -> Decision:
        if self.content.lower() == "proposal" and not self.proposal:
            raise ConeSepError("this row has no proposal to take.")
        return Decision.parse(self.proposal if self.content.lower() == "proposal" else self.content)

    def is_untouched(self, history: History) -> bool:
        """In a sheet of another file of decisions, whatever is filled in is news to this one."""
        version = history.state(self.row, self.version).version
        return self.written_from == stamp(version, self.content) if version else not self.content


def stamp(version: str, content: str) -> str:
    """A cell of `written_from`: the row's last step, and a digest of what its decision cell showed."""
    shown = normalize("NFC", content).splitlines()  # programs differ in how they save an accent or a line break
    return f"{version}-{digest(*shown)[:8]}" if version else ""


def read_cells(file: Path) -> list[Cell] | None:
    """None if the file has no such columns."""

    def places(header: list[str]) -> list[int | None]:
        names = ["_".join(column.lower().split()) for column in header]
        return [our_column(names, name) for name in COLUMNS]

    def fit(cells: list[str]) -> int:
        return sum(at is not None for at in places(cells)[:2])

    if not file.is_file():
        raise ConeSepError(f"There is no file {file} to read decisions from.")
    try:
        records = read_records(file, "utf-8", fit)
    except ConeSepError as error:
        problem = str(error).removeprefix("data_root: ").partition(" Pass its encoding")[0]  # those are the table's
        raise ConeSepError(f'{problem} A sheet of decisions must be saved as "CSV UTF-8" or .xlsx.') from None
    top = next((at for at, (_, cells) in enumerate(records[:HEADER_WITHIN]) if fit(cells) == 2), None)
    if top is None:
        return None
    columns, found = places(records[top][1]), []
    for line, cells in records[top + 1 :]:
        row, content, source, proposal = (
            cells[at].strip() if at is not None and at < len(cells) else "" for at in columns
        )
        if re.fullmatch("r[0-9a-f]{15}", row.lower()):
            found.append(Cell(line, row.lower(), content, source.lower(), proposal))
        elif row or content:
            raise fault(
                str(file), line, f"{row[:40]!r} is not a row_id. Put back the one that audit.csv gave this row."
            )
    return found


def take_edits(
    history: History, step: Step, file: Path, cells: list[Cell], last_read: dict[str, list[str]], check: Check
) -> None:
    """Carry out each new edit in `step`. `last_read` has this file's earlier edits, and is brought up to date."""
    edits: dict[str, dict[str, Cell]] = {cell.key: {} for cell in cells}  # several to a key, where a row is repeated
    for cell in cells:
        if not cell.is_untouched(history):
            with _blaming(file, cell):
                edits[cell.key][str(cell.decision())] = cell
    # A cell was put back as it was, or another copy was saved over this one. Nothing tells which, so nothing is lost.
    if reverted := [cell.line for cell in cells if cell.key in last_read and not edits[cell.key]]:
        notice(
            f"{file.name} no longer has the edits that were taken from its lines {reverted[:LINES_SHOWN]}, and those "
            "decisions still stand. To take one back, clear it in the lesson's review or in a new audit.csv."
        )
    for key, typed in edits.items():
        taken, before = history.stored["taken"].get(key, {}), last_read.pop(key, [])
        retyped = [] if reverted else [Decision(*taken[written]) for written in before if written not in typed]
        new = [written for written in typed if written not in before and (retyped or written not in taken)]
        for written in new:
            cell = typed[written]
            with _blaming(file, cell):
                taken[written] = check(cell.row, cell.decision())
            history.put(step, cell.row, _merged(history, cell, taken[written], retyped))
            if retyped:
                notice(f"{file.name}, line {cell.line}: {written!r} replaces {str(retyped[0])!r}, typed there earlier.")
        if own := [written for written in before if written in typed] + new:
            history.stored["taken"][key], last_read[key] = taken, own


def _merged(history: History, cell: Cell, theirs: Decision, retyped: list[Decision]) -> dict[str, Any]:
    """The fields to set. `retyped` is what the same file had in this cell before, which its author has withdrawn."""
    shown, now = history.state(cell.row, cell.version), history.state(cell.row)
    base = next((each for each in retyped if each not in now.others), shown.decision)
    others = [each for each in now.others if each not in shown.others + retyped]  # the author has settled the rest
    fields = merge(base, now.decision, theirs)
    return {"others": list(dict.fromkeys([*others, theirs]))} if fields is None else {**fields, "others": others}


@contextmanager
def _blaming(file: Path, cell: Cell) -> Iterator[None]:
    try:
        yield
    except ConeSepError as error:
        raise fault(str(file), cell.line, f"{error} None of its new decisions was taken.") from None
