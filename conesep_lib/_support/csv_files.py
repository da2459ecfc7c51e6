"""The project's own CSV files, which people also open, sort and save in spreadsheets."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from conesep_lib._support.digests import file_digest
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import replacing
from conesep_lib.errors import ConeSepError

FORMULA_START = re.compile(r"\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")


def as_spreadsheet_text(cell: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and FORMULA_START.match(cell) and not PLAIN_NUMBER.fullmatch(cell)
    return f"'{cell}" if risky else cell


def as_written(cell: str) -> str:
    """Remove the apostrophe of `as_spreadsheet_text`."""
    return cell[1:] if cell[:1] == "'" and as_spreadsheet_text(cell[1:]) == cell else cell


def write_csv(path: Path, table: pd.DataFrame, encoding: str = "utf-8") -> None:
    safe = table.map(as_spreadsheet_text).rename(columns=as_spreadsheet_text)
    with replacing(path) as scratch:
        safe.to_csv(scratch, index=False, encoding=encoding)


def write_keeping(path: Path, table: pd.DataFrame) -> None:
    """Write a file that people type into. If one is there already, and differs, it moves to superseded/."""
    with replacing(path) as scratch:
        write_csv(scratch, table, encoding="utf-8-sig")  # without the mark, Excel garbles accents
        if path.exists() and file_digest(path) != file_digest(scratch):
            number = len(list(path.parent.glob(f"superseded/{glob.escape(path.stem)}-????-*.csv"))) + 1
            kept = path.parent / "superseded" / f"{path.stem}-{number:04}-{file_digest(path)[:8]}.csv"
            kept.parent.mkdir(exist_ok=True)
            path.replace(kept)
            notice(f"The earlier {path.name} differs from this one, and is kept as {kept}.")


def read_by_triplet(path: Path, numbers: Sequence[str], count: int | None = None) -> pd.DataFrame:
    """Read a table with a row for each of `count` triplets and a number in each cell of `numbers`, and sort it."""
    remedy = "Restore it, or train again with retrain."
    try:
        content = path.read_bytes()
        table = pd.read_csv(path).dropna(how="all")
    except (OSError, ValueError) as error:
        raise ConeSepError(f"Could not read {path}: {error}. {remedy}") from None
    for name in ("triplet", *numbers):
        if name not in table or pd.to_numeric(table[name], errors="coerce").isna().any():
            rule = "It must stay separated by commas, with its header first."
            raise ConeSepError(f"{path} lacks a number in each cell of a column {name}. {rule} {remedy}")
    table = table.astype({"triplet": int}).sort_values("triplet")
    count = len(table) if count is None else count
    if not count or table["triplet"].tolist() != list(range(count)) or not content.endswith((b"\n", b"\r")):
        counts = f"it has {len(table):,} rows, and must have a whole line for each of {count:,} triplets"
        raise ConeSepError(f"{path} is cut short, or is another run's: {counts}. {remedy}")
    return table.reset_index(drop=True)
