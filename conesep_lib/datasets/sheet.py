"""A user's table as cells of text: where its header is, and which column holds which part of a triplet or a pair."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from conesep_lib._support.csv_files import as_written
from conesep_lib._support.progress import notice
from conesep_lib.datasets.files import are_images
from conesep_lib.datasets.formats import HEADER_WITHIN, Unusable, fault, read_records
from conesep_lib.errors import ConeSepError

Layout = dict[str, list[str]]  # for each part, patterns of its column's name, of which an earlier one wins

NUMBERED = r"(caption|text|sentence)\d+"
TRIPLET: Layout = {
    "reference": ["reference", "candidate|ref|source|(reference|ref|source|query)image|referenceimagename"],
    "text": ["text", "captions?|modification(text)?|relativecaption|instruction|querytext"],
    "target": ["target", "target(image|hard|img|imagename)|imagename"],
}
PAIR: Layout = {
    "image": ["image", "(file|image)(path|name)|imagefile|path|img|photo", "jpg|png|webp"],
    "text": ["text", "captions?|title", NUMBERED, "description", "label", "comment|sentences?|txt"],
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
    text_places: list[int]  # that of the text, and those of a pair's numbered captions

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
    layouts = [TRIPLET, PAIR]
    if columns:
        parts = PAIR if len(columns) == 2 else TRIPLET
        layouts = [{part: [plain_name(column)] for part, column in zip(parts, columns, strict=True)}]

    def fit(cells: Sequence[str]) -> int:
        return max(len(layout) - _lacking(cells, layout) for layout in layouts)

    records = ((line, cells) for line, cells in read_records(path, encoding, fit) if any(map(str.strip, cells)))
    top = list(islice(records, HEADER_WITHIN))
    if not top:
        raise ConeSepError(f"{path.name} has no rows. It needs a header, and a row for each triplet or pair.")
    at = max(range(len(top)), key=lambda row: (fit(top[row][1]), -row))
    line, header = top[at]
    layout = min(layouts, key=lambda each: _lacking(header, each))
    if _lacking(header, layout) and any(are_images([cell], path.parent) for cell in top[0][1]):
        remedy = "Add a first line that names the columns, such as image and text, and separate them as the rows do."
        raise fault(path.name, top[0][0], f"this row names an image, so the table has no header. {remedy}")
    if layout is TRIPLET and not _lacking(header, PAIR):  # image_name, caption, source could be either
        column = _places(path.name, line, header, TRIPLET)["reference"]
        if not are_images([cells[column] for _, cells in top[at + 1 :] if column < len(cells)], path.parent):
            layout = PAIR

    places = _places(path.name, line, header, layout)
    text_places = sorted({places["text"], *(_named(header, NUMBERED) if layout is PAIR else [])})
    sheet = Sheet(path.name, header, [], [], places, text_places)
    for line, cells in chain(top[at + 1 :], records):
        cells = _fitted(sheet, line, cells)
        if any(cell.strip() and not isinstance(cell, Unusable) for cell in cells):  # not just a formula, filled down
            sheet.lines.append(line)
            sheet.cells.append(cells)
    if not sheet.cells:
        raise ConeSepError(f"{path.name} has no rows under its header.")
    taken = header[places["text"]]
    if not (columns or _named([taken], f"text|captions?|{NUMBERED}")) and len(header) > len(places):
        notice(f"{path.name}: the column {taken!r} is taken for the text. To choose another: {NAME_THEM}.")
    return sheet


def our_column(header: Sequence[str], name: str) -> int | None:
    """Find one of the columns that an audit adds. Those of the latest audit come last."""
    return max((at for at, column in enumerate(header) if column.replace(OUR_PREFIX, "") == name), default=None)


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _named(header: Sequence[str], pattern: str) -> list[int]:
    return [at for at, column in enumerate(header) if re.fullmatch(pattern, plain_name(column))]


def _lacking(header: Sequence[str], layout: Layout) -> int:
    return sum(not _named(header, "|".join(patterns)) for patterns in layout.values())


def _places(name: str, line: int, header: list[str], layout: Layout) -> dict[str, int]:
    places = {}
    for part, patterns in (layout | {"split": ["split"]}).items():
        best = next((pattern for pattern in patterns if _named(header, pattern)), patterns[0])
        found = [at for at, column in enumerate(header) if column.strip().lower() == best] or _named(header, best)
        if len(found) > 1 and best != NUMBERED:
            rivals = " and ".join(repr(header[at]) for at in found)
            remedy = f"Rename the others, or name those to use: {NAME_THEM}"
            raise fault(name, line, f"more than one column is named {part}, or means it: {rivals}. {remedy}")
        if found:
            places["target" if part == "image" else part] = found[0]
        elif part != "split":
            shown = ", ".join(repr(column[:40]) for column in header[:8])
            rule = f"The header must lie in the first {HEADER_WITHIN} rows, and use commas, semicolons, tabs or pipes."
            remedy = f"{rule} If its columns have other names, give them: {NAME_THEM}"
            raise fault(name, line, f"there is no column named {best} among {shown}. {remedy}")
    return places


def _fitted(sheet: Sheet, line: int, cells: list[str]) -> list[str]:
    """Check a row. Spreadsheets add or omit empty cells at its end, which is allowed where it can hide no shift."""
    width = len(sheet.columns)
    used = dict.fromkeys(sheet.text_places, "text") | {at: part for part, at in sheet.places.items()}
    shift_would_show = used[max(used)] != "text"  # as an image or a split that does not exist
    if len(cells) != width and not (shift_would_show and len(cells) > max(used) and not "".join(cells[width:]).strip()):
        remedy = "Give every column a cell, even an empty one, and quote a text that holds a separator or a line break."
        raise fault(sheet.name, line, f"the header has {width} fields, and this row has {len(cells)}. {remedy}")
    for at, part in used.items():
        if isinstance(cell := cells[at], Unusable):
            raise fault(sheet.name, line, f"the {part} {cell.problem}")
    return (cells + [""] * width)[:width]
