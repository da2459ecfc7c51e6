"""A user's table as cells of text: where its header is, and which column holds which part of a triplet or a pair."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from conesep_lib._support.csv_files import as_written
from conesep_lib.datasets.formats import HEADER_WITHIN, Unusable, fault, stream_records
from conesep_lib.errors import ConeSepError

USUAL_NAMES = {  # in lower case, and without spaces or signs. The first of each wins over the rest.
    "reference": "reference candidate ref source referenceimage refimage sourceimage queryimage referenceimagename",
    "text": "text caption captions modification modificationtext relativecaption instruction querytext",
    "target": "target targetimage targethard targetimg targetimagename imagename",
}
USUAL_PAIR_NAMES = {
    "image": "image filepath filename path imagepath imagename imagefile img photo",
    "text": "text caption captions title label",
}
NAME_THEM = "-p columns REFERENCE,TEXT,TARGET for triplets, or -p columns IMAGE,TEXT for pairs"
OUR_PREFIX = "audit_"  # of audit.csv's last columns, where the table has one of their names


@dataclass(frozen=True)
class Sheet:
    """Columns and cells as the user wrote them. Every row has a cell for each column."""

    name: str
    columns: list[str]
    lines: list[int]
    cells: list[list[str]]
    places: dict[str, int]  # of reference, text, target and, if it is there, split. A pair's image is its target.

    @property
    def of_pairs(self) -> bool:
        return "reference" not in self.places

    def column(self, name: str) -> list[str]:
        """Return the cells of one of `places`, without the spaces around them. An absent column has none."""
        return [self.cell(row, name) for row in range(len(self.cells))] if name in self.places else []

    def cell(self, row: int, name: str) -> str:
        return as_written(self.cells[row][self.places[name]]).strip()


def read_sheet(path: Path, encoding: str = "utf-8", columns: Sequence[str] = ()) -> Sheet:
    """Read a table. `columns` names its reference, text and target, or its image and text, if they are unusual."""
    layouts = [{part: usual.split() for part, usual in each.items()} for each in (USUAL_NAMES, USUAL_PAIR_NAMES)]
    if columns:
        parts = USUAL_PAIR_NAMES if len(columns) == 2 else USUAL_NAMES
        layouts = [{part: [_key(column)] for part, column in zip(parts, columns, strict=True)}]

    def fit(cells: list[str]) -> int:
        return max(_found(cells, names) for names in layouts)

    records = ((line, cells) for line, cells in stream_records(path, encoding, fit) if any(map(str.strip, cells)))
    top = list(islice(records, HEADER_WITHIN))
    if not top:
        raise ConeSepError(f"{path.name} has no rows. It needs a header, and a row for each triplet or pair.")
    at = max(range(len(top)), key=lambda row: (fit(top[row][1]), -row))
    line, header = top[at]
    names = next((names for names in layouts if _found(header, names) == len(names)), layouts[0])
    sheet = Sheet(path.name, header, [], [], _places(path.name, line, header, names))
    for line, cells in chain(top[at + 1 :], records):
        cells = _fitted(path.name, line, cells, len(header), sheet.places)
        for part, place in sheet.places.items():
            cell = cells[place]
            if isinstance(cell, Unusable):
                raise fault(path.name, line, f"the {part} {cell.problem}")
        if any(cell.strip() and not isinstance(cell, Unusable) for cell in cells):  # not just a formula, filled down
            sheet.lines.append(line)
            sheet.cells.append(cells)
    if not sheet.cells:
        raise ConeSepError(f"{path.name} has no rows under its header.")
    return sheet


def our_column(header: Sequence[str], name: str) -> int | None:
    """Find one of the columns that an audit adds. Those of the latest audit come last."""
    return max((at for at, column in enumerate(header) if column.replace(OUR_PREFIX, "") == name), default=None)


def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _found(cells: list[str], names: dict[str, list[str]]) -> int:
    keys = set(map(_key, cells))
    return sum(not keys.isdisjoint(each) for each in names.values())


def _places(name: str, line: int, header: list[str], names: dict[str, list[str]]) -> dict[str, int]:
    places = {}
    for part, known in (names | {"split": ["split"]}).items():
        exact = [at for at, column in enumerate(header) if column.strip().lower() == known[0]]
        found = exact or [at for at, column in enumerate(header) if _key(column) in known]
        if len(found) > 1:
            rivals = " and ".join(repr(header[at]) for at in found)
            remedy = f"Rename the others, or name those to use: {NAME_THEM}"
            raise fault(name, line, f"more than one column is named {part}, or means it: {rivals}. {remedy}")
        if found:
            places["target" if part == "image" else part] = found[0]
        elif part != "split":
            shown = ", ".join(repr(column[:40]) for column in header[:8])
            remedy = (
                f"The header must lie in the first {HEADER_WITHIN} rows, separated by commas, semicolons or tabs. If "
                f"its columns have other names, give them: {NAME_THEM}"
            )
            if part == "reference":
                remedy = f"Pairs need no reference, but do need a column image and a column text. {remedy}"
            raise fault(name, line, f"there is no column named {known[0]} among {shown}. {remedy}")
    return places


def _fitted(name: str, line: int, cells: list[str], width: int, places: dict[str, int]) -> list[str]:
    """Spreadsheets add or omit empty cells at the end of a row. That is allowed only where it can hide no shift."""
    if len(cells) == width:
        return cells
    last = max(places.values())
    shift_would_show = last != places["text"]  # as an image or a split that does not exist
    if shift_would_show and len(cells) > last and not any(cell.strip() for cell in cells[width:]):
        return (cells + [""] * width)[:width]
    remedy = (
        "Put quotation marks around a text that holds the separator."
        if len(cells) > width
        else "Give every column a cell, even an empty one, and put quotation marks around a text of several lines."
    )
    raise fault(name, line, f"the header has {width} fields, and this row has {len(cells)}. {remedy}")
