"""A decision on one row of a table, and the JSON file that keeps every decision with its history.

The file has these fields:

tables  the tables that were reviewed with this file, as paths from its folder
steps   a list that only grows. A step has an `id` and its `edits`, and an undo names the step that it `undoes`
cells   for each edited cell that has been read from a sheet, the id of the step that recorded it
"""

import glob
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from conesep_lib._support.digests import digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import explaining_access, read_json, runs_root
from conesep_lib.errors import ConeSepError

FORMAT = "decisions 3"
FIELDS = {
    FORMAT: {"format", "tables", "steps", "cells"},
    "decisions 2": {"format", "tables", "steps", "taken", "sheets"},
    "decisions 1": {"format", "steps", "sheets"},
}
FORMS = "keep, drop, exchange, proposal, text: NEW TEXT, target: PATH, or text: NEW TEXT; target: PATH"
PATTERNS = (
    r"(?P<action>keep|drop|exchange|)",
    r"target\s*:\s*(?P<target>\S.*?)(?:[;,\n]\s*text\s*:\s*(?P<text>\S.*))?",
    r"text\s*:\s*(?P<text>\S.*)[;,\n]\s*target\s*:\s*(?P<target>\S.*)",
    r"text\s*:\s*(?P<text>\S.*)",
)
# What an edit did: it replaced the row's decision and ended its conflicts, only replaced it, or was kept beside it.
SETTLED, TAKEN, CONFLICT = "settled", "taken", "conflict"
Step = dict[str, Any]


class Decision(NamedTuple):
    """Either an action, or a new text, a new target or both. With every field empty, the row is undecided."""

    action: str = ""
    text: str = ""
    target: str = ""  # a path, as the row would write it
    picture: str = ""  # the digest of that file, by which it is found again under another name

    @classmethod
    def parse(cls, written: str, is_path: Callable[[str], bool]) -> "Decision":
        """Read a decision as people write it. In a new text, `target:` is just a word unless a path follows it."""
        for pattern in PATTERNS:
            if found := re.fullmatch(pattern, written.strip(), re.IGNORECASE | re.DOTALL):
                decision = cls(**{name: value.strip() for name, value in found.groupdict("").items()})
                if not (pattern.startswith("text") and decision.target and not is_path(decision.target)):
                    return decision._replace(action=decision.action.lower())
        raise ConeSepError(f"{written.strip()[:40]!r} is not a decision. Write {FORMS}.")

    def __str__(self) -> str:
        repairs = {"text": self.text, "target": self.target}
        return self.action or "; ".join(f"{part}: {value}" for part, value in repairs.items() if value)


class State(NamedTuple):
    """Where one row stands."""

    decision: Decision = Decision()
    others: tuple[Decision, ...] = ()  # those that conflict with it, and wait for someone to choose
    version: str = ""  # the id of the last step that touched the row

    @property
    def stamp(self) -> str:
        """A record of what a sheet or the screen shows for this row. In audit.csv it is the column `written_from`."""
        return f"{self.version}-{_shown(str(self.decision))}" if self.version else ""


def showed(stamp: str, written: str) -> bool:
    """Say whether a row that had this stamp showed this decision."""
    return stamp.partition("-")[2] == _shown(written) if stamp else not written


def _shown(written: str) -> str:
    lines = normalize("NFC", written).splitlines()  # programs differ in how they save an accent or a line break
    return digest(*lines)[:8]


def cell_key(row: str, stamp: str, written: str) -> str:
    """Name an edited cell, in the same way for every copy of its sheet."""
    return f"{row} {stamp} {written}"


class History:
    """The content of a file of decisions, in the present format whichever format the file has."""

    def __init__(self, path: Path) -> None:
        with explaining_access(path):
            stored = read_json(path) if path.exists() else {"format": FORMAT, "tables": [], "steps": [], "cells": {}}
        if not isinstance(stored, dict) or stored.keys() != FIELDS.get(str(stored.get("format"))):
            raise ConeSepError(f"decisions: {path} does not have the format {FORMAT!r}. Name another file.")
        # Earlier formats listed sheets, which may hold unread edits. The first also kept what each sheet showed.
        self.listed_sheets = [(path.parent / name).resolve() for name in stored.get("sheets", {})]
        self.first_shown: dict[tuple[str, ...], dict[str, str]] = {}
        if stored["format"] == "decisions 1":
            self.first_shown = {tuple(re.split(r"[/\\]", name)[-2:]): cells for name, cells in stored["sheets"].items()}
            stored = _second_format(stored)
        self.stored = stored if stored["format"] == FORMAT else _third_format(stored)

        self.steps: dict[str, Step] = {}
        self.undone: set[str] = set()
        self.versions: dict[str, str] = {}
        self._edits: dict[str, list[tuple[str, Decision, str]]] = defaultdict(list)  # by row, with their steps' ids
        for step in self.stored["steps"]:
            self._index(step, step["edits"])

    def state(self, row: str) -> State:
        """Replay the row's edits, leaving out those that were undone."""
        sides: list[Decision] = []  # the first one stands
        for step, decision, outcome in self._edits.get(row, []):
            if step not in self.undone:
                kept = {SETTLED: [decision], TAKEN: [decision, *sides[1:]], CONFLICT: [*sides, decision]}[outcome]
                sides = list({str(side): side for side in kept}.values())
        return State(sides[0] if sides else Decision(), tuple(sides[1:]), self.versions.get(row, ""))

    def record(self, step: str, row: str, decision: Decision, outcome: str) -> None:
        """Add an edit to the step with this id, which is started if need be."""
        if step not in self.steps:
            self.stored["steps"].append({"id": step, "edits": []})
        self.stored["steps"][-1]["edits"].append((row, decision, outcome))
        self._index(self.stored["steps"][-1], [(row, decision, outcome)])

    def undo(self, step: str, earlier: str) -> None:
        self.stored["steps"].append({"id": step, "edits": [], "undoes": earlier})
        self._index(self.stored["steps"][-1], [])

    def in_force(self, step: str) -> bool:
        return step in self.steps and step not in self.undone

    def _index(self, step: Step, edits: list[Any]) -> None:
        self.steps[step["id"]] = step
        if "undoes" in step:
            self.undone.add(step["undoes"])
            self.versions |= {row: step["id"] for row, _, _ in self.steps[step["undoes"]]["edits"]}
        for row, decision, outcome in edits:
            self._edits[row].append((step["id"], Decision(*decision), outcome))
            self.versions[row] = step["id"]


def usual_file(table: Path, ids: list[str]) -> Path:
    """Find the file under runs/reviews/ that belongs to this table, even if the project's folder has moved."""
    folder = runs_root() / "reviews"
    named = folder / f"{table.stem}-{digest(str(table.resolve()))[:8]}.json"
    if named.exists():
        return named
    strays = []
    for path in sorted(folder.glob(f"{glob.escape(table.stem)}-????????.json")):
        history = History(path)
        tables = [(folder / name).resolve() for name in history.stored["tables"]]
        if table.resolve() in tables:
            return path
        if not any(map(Path.exists, tables)) and not history.versions.keys().isdisjoint(ids):
            strays.append(path)
    if len(strays) > 1:
        names = " and ".join(map(str, strays))
        raise ConeSepError(f"{names} each hold decisions on rows of {table.name}. Pass the right one as decisions.")
    if strays:
        notice(f"Using {strays[0]}, whose decisions are on rows of {table.name} and were made in another folder.")
    return strays[0] if strays else named


def _second_format(first: dict[str, Any]) -> dict[str, Any]:
    """In "decisions 1", a step gave each row's whole decision as text."""

    def decision(written: str) -> Decision:
        part, _, value = written.partition(": ")
        return Decision(**{part: value}) if value else Decision(part)

    steps = [
        {"id": f"s{number}", "rows": {row: decision(written)._asdict() for row, written in rows.items()}}
        for number, rows in enumerate(first["steps"])
    ]
    taken: dict[str, dict[str, Decision]] = defaultdict(dict)
    for cells in first["sheets"].values():
        for row in filter(cells.get, cells):
            taken[f"{row} "][cells[row]] = decision(cells[row])
    return {"format": "decisions 2", "tables": [], "steps": steps, "taken": taken}


def _third_format(second: dict[str, Any]) -> dict[str, Any]:
    """In "decisions 2", a step set some fields of each row, and `others` was one of the fields."""
    changes: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)  # by row, the fields set by each step in force
    steps = []
    for step in second["steps"]:
        edits = []
        for row, fields in step["rows"].items():
            changes[row].pop(step.get("undoes"), None)
            changes[row][step["id"]] = fields
            now = {name: value for each in changes[row].values() for name, value in each.items()}
            others = now.pop("others", [])
            edits += [(row, Decision(**now), SETTLED), *((row, other, CONFLICT) for other in others)]
        steps.append({"id": step["id"], "edits": edits})

    def recorder(row: str, decision: list[str]) -> str:
        """Find a step in force that recorded this decision. There is none if the edit was undone."""
        wanted = {(name, value) for name, value in zip(Decision._fields, decision, strict=True) if value}
        for step, fields in changes[row].items():
            if all(fields.get(name) == value for name, value in wanted) or list(decision) in fields.get("others", []):
                return step
        return ""

    cells: dict[str, str] = {}
    for source, typed in second["taken"].items():
        row, _, stamp = source.partition(" ")
        cells |= {cell_key(row, stamp, written): recorder(row, decision) for written, decision in typed.items()}
    return {"format": FORMAT, "tables": second["tables"], "steps": steps, "cells": cells}
