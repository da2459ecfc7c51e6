"""Sheets, which are audit.csv and its copies: where a table's sheets lie, and what has been typed into them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from conesep_lib._support.csv_files import as_written
from conesep_lib._support.storage import runs_root
from conesep_lib.datasets.formats import HEADER_WITHIN, fault, read_records
from conesep_lib.datasets.sheet import our_column
from conesep_lib.errors import ConeSepError
from conesep_lib.runs.folder import RunFolder

COLUMNS = ("row_id", "decision", "written_from", "proposal")  # the first two are needed


class Cell(NamedTuple):
    """One cell of the column `decision`, with what stands beside it."""

    file: Path
    line: int
    row: str
    content: str
    stamp: str  # of what the cell showed when the sheet was written
    proposal: str


def audit_sheets(table: Path) -> list[Path]:
    """Find this table's audit.csv in each folder under runs/, since other settings give a run another folder."""
    found = []
    for sheet in sorted(runs_root().glob("*/audit.csv")):
        with suppress(ConeSepError):  # a folder that is damaged, or that holds no run
            if Path(RunFolder(sheet.parent).settings().data_root).resolve() == table.resolve():
                found.append(sheet.resolve())
    return found


def read_cells(file: Path, required: bool) -> list[Cell]:
    """Read the column `decision`. An audit.csv of the first release has none, which is an error only if `required`."""

    def places(header: Sequence[str]) -> list[int | None]:
        names = ["_".join(column.lower().split()) for column in header]
        return [our_column(names, name) for name in COLUMNS]

    def fit(header: Sequence[str]) -> int:
        return sum(at is not None for at in places(header))

    if not file.is_file():
        raise ConeSepError(f"There is no file {file} to read decisions from.")
    try:
        records = list(read_records(file, "utf-8", fit))
    except ConeSepError as error:
        problem = str(error).removeprefix("data_root: ").partition(" Pass its encoding")[0]  # those are the table's
        raise ConeSepError(f'{problem} A sheet of decisions must be saved as "CSV UTF-8" or .xlsx.') from None
    header = max((cells for _, cells in records[:HEADER_WITHIN]), key=fit, default=[])
    columns = places(header)
    if None in columns[:2]:
        if required or fit(header) > 1:
            raise ConeSepError(f"{file} needs audit.csv's header, with the columns decision and row_id.")
        return []

    top = [cells for _, cells in records[:HEADER_WITHIN]].index(header)
    found = []
    for line, cells in records[top + 1 :]:
        row, content, stamp, proposal = ("" if at is None or at >= len(cells) else cells[at].strip() for at in columns)
        if re.fullmatch("r[0-9a-f]{15}", row.lower()):
            found.append(Cell(file, line, row.lower(), content, stamp.lower(), proposal))
        elif row or content:
            problem = f"{row[:40]!r} is not a row_id. Put back the one that audit.csv gave this row."
            raise fault(str(file), line, problem)
    return found


def read_cleaned(path: Path | str) -> pd.DataFrame:
    """Read cleaned.csv or audit.csv with every cell as text, and without the apostrophes that guard a spreadsheet."""
    return pd.read_csv(path, dtype=str, keep_default_na=False).map(as_written).rename(columns=as_written)
