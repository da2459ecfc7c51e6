"""The file of decisions: a list of steps that only ever grows, from which each row's state is worked out.

tables  the tables that were reviewed with this file, as paths from its folder
steps   each has an `id`, who it is `by`, and for some `rows` the fields that it sets. An undo names the step
        that it `undoes`
taken   every edited cell that has been read from a sheet: "ROW_ID WRITTEN_FROM" -> cell -> its decision
sheets  for each sheet, as a path from this file's folder, the edits that came from it and are still in it
"""

import glob
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from conesep_lib._support.digests import digest
from conesep_lib._support.places import relative
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import explaining_access, read_json, runs_root
from conesep_lib.audit.decision import Decision
from conesep_lib.errors import ConeSepError

FORMAT, FIRST_FORMAT = "decisions 2", "decisions 1"
Step = dict[str, Any]
Check = Callable[[str, Decision], Decision]  # of a row's new decision, which it returns with its `picture`


class State(NamedTuple):
    decision: Decision
    others: list[Decision]  # that conflict with it, and wait for someone to choose
    version: str  # the id of the last step that touched the row, or empty


class History:
    def __init__(self, stored: dict[str, Any]) -> None:
        self.stored = stored
        self.of_row: dict[str, list[Step]] = defaultdict(list)
        for step in stored["steps"]:
            for row in step["rows"]:
                self.of_row[row].append(step)

    def put(self, step: Step, row: str, fields: dict[str, Any]) -> None:
        """A new step joins the history with its first row."""
        if not step["rows"]:
            self.stored["steps"].append(step)
        if row not in step["rows"]:
            self.of_row[row].append(step)
        step["rows"].setdefault(row, {}).update(fields)

    def sheet(self, file: Path, own_path: Path) -> dict[str, list[str]]:
        """That sheet's entry in `sheets`, which is made if need be."""
        return self.stored["sheets"].setdefault(relative(file.resolve(), own_path.parent.resolve()), {})

    def state(self, row: str, version: str | None = None) -> State:
        """Now, or as it was after the step `version`. The state at a step that this file never had is empty."""
        steps = self.of_row.get(row, [])
        if version is not None:
            steps = steps[: next((at + 1 for at, step in enumerate(steps) if step["id"] == version), 0)]
        fields = {name: value for step in in_force(steps) for name, value in step["rows"][row].items()}
        others = [Decision(*each) for each in fields.pop("others", [])]
        decision = Decision(**fields)
        return State(decision, [each for each in others if each != decision], steps[-1]["id"] if steps else "")


def new_step(by: str) -> Step:
    return {"id": f"s{uuid4().hex[:12]}", "by": by, "rows": {}}  # a letter first, so no spreadsheet sees a number


def in_force(steps: list[Step]) -> list[Step]:
    undone = {step.get("undoes") for step in steps}
    return [step for step in steps if step["id"] not in undone and "undoes" not in step]


def login() -> str:
    """Tells one person's steps from a colleague's, without putting a name in the file."""
    return digest(os.path.expanduser("~"))[:8]  # noqa: PTH111 (Path.home raises where there is none)


def _empty() -> dict[str, Any]:
    return {"format": FORMAT, "tables": [], "steps": [], "taken": {}, "sheets": {}}


def read_stored(path: Path) -> dict[str, Any]:
    with explaining_access(path):
        if not path.exists():
            return _empty()
        stored = read_json(path)
    keys = {FORMAT: _empty().keys(), FIRST_FORMAT: {"format", "steps", "sheets"}}
    if not isinstance(stored, dict) or stored.keys() != keys.get(str(stored.get("format"))):
        raise ConeSepError(f"decisions: {path} does not have the format {FORMAT!r}. Name another file.")
    return stored


def migrated(first: dict[str, Any], pin: Check, path: Path, sheet: Path) -> History:
    """From the first format, whose paths were absolute. `sheet` is where the run's audit.csv is now."""

    def decision(row: str, written: str) -> Decision:
        part, _, value = written.partition(": ")
        return pin(row, Decision(**{part: value}) if value else Decision(part))

    history = History(_empty())
    for decisions in first["steps"]:
        step = new_step(login())
        for row, written in decisions.items():
            history.put(step, row, decision(row, written)._asdict())
    for name, cells in first["sheets"].items():  # these sheets have no column written_from
        moved = str(sheet) not in first["sheets"] and name.replace("\\", "/").split("/")[-2:] == list(sheet.parts[-2:])
        edits = history.sheet(sheet if moved else Path(name), path)
        for row in filter(cells.get, cells):
            written = str(Decision.parse(cells[row]))
            edits[f"{row} "] = [written]
            history.stored["taken"].setdefault(f"{row} ", {})[written] = decision(row, cells[row])
    return history


def usual_file(table: Path, ids: list[str]) -> Path:
    """The file under runs/reviews/ that belongs to this table, even if the project's folder has moved."""
    folder, table = runs_root() / "reviews", table.resolve()
    named, strays = folder / f"{table.stem}-{digest(str(table))[:8]}.json", []
    for path in sorted(folder.glob(f"{glob.escape(table.stem)}-????????.json"), key=named.__ne__):
        stored = read_stored(path)
        tables = [(folder / name).resolve() for name in stored.get("tables", [])]
        if path == named or table in tables:
            return path
        decided = {row for step in stored["steps"] for row in step.get("rows", step)}
        if not any(map(Path.exists, tables)) and not decided.isdisjoint(ids):
            strays.append(path)
    if len(strays) > 1:
        names = " and ".join(map(str, strays))
        raise ConeSepError(f"{names} each hold decisions on rows of {table.name}. Pass the right one as decisions.")
    if strays:
        notice(f"Using {strays[0]}, whose decisions are on rows of {table.name} and were made in another folder.")
    return strays[0] if strays else named
