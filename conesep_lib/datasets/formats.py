"""The file formats of a user's table. Each gives rows of text cells, numbered as their user sees them."""

import csv
import gzip
import io
import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from conesep_lib._support.digests import digest
from conesep_lib._support.storage import replacing, runs_root
from conesep_lib.datasets.pixels import usual_suffix
from conesep_lib.errors import ConeSepError

MAX_BYTES = 500_000_000  # unpacked, and without images
MAX_ROWS = 2_000_000
MAX_CELLS = 30_000_000
HEADER_WITHIN = 20  # rows
PARQUET = re.compile(r"\.(parquet|pq)(\.(gzip|snappy|zstd?|brotli|lz4))?$")  # a codec that pyarrow undoes itself
NOT_READ = re.compile(r"\.(xlsb?|ods|numbers|zip|tar|bz2|xz|zstd?|7z|arrow|feather|pkl|pickle|np[yz]|h5|db|sqlite)$")
ESCAPED_SPACE = re.compile(r"_x000([9A-Da-d])_")  # such as a carriage return, which openpyxl leaves as Excel stores it
SURROGATE = re.compile(r"[\ud800-\udfff]")  # JSON can spell one alone, but no file can store it
JSON_REMEDY = (
    'Each row must be one JSON object, such as {"reference": "a.jpg", "text": "is red", "target": "b.jpg"}, in an '
    'array or on a line of its own. pandas writes that with to_json(orient="records").'
)

Records = Iterator[tuple[int, list[str]]]  # a row's number, and its cells
Fit = Callable[[list[str]], int]  # how many of the wanted columns a row names


class Unusable(str):
    """A cell that can be carried along, but that is refused as part of a triplet."""

    problem: str


def _unusable(shown: str, problem: str) -> Unusable:
    cell = Unusable(shown)
    cell.problem = problem
    return cell


def fault(name: str, line: int, problem: str) -> ConeSepError:
    return ConeSepError(f"{name}, line {line}: {problem}")


def _too_large(path: Path) -> ConeSepError:
    return ConeSepError(
        f"{path.name} is over the limit for a table: {MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes, "
        "unpacked. Split it."
    )


def read_records(path: Path, encoding: str, fit: Fit) -> list[tuple[int, list[str]]]:
    return list(stream_records(path, encoding, fit))


def stream_records(path: Path, encoding: str, fit: Fit) -> Records:
    """Yield the rows of a file, whose name decides its format. JSON's keys and Parquet's columns come as a header."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ConeSepError(f"data_root: {path} {problem}. Name the table itself, such as a CSV or .xlsx file.")
    cell_count = 0
    characters = 0
    try:
        for row_count, (line, cells) in enumerate(_records(path, encoding, fit)):
            cell_count += len(cells)
            characters += sum(map(len, cells))
            if row_count > MAX_ROWS or cell_count > MAX_CELLS or characters > MAX_BYTES:
                raise _too_large(path)
            yield line, cells
    except (ConeSepError, MemoryError):
        raise
    except Exception as error:  # gzip, zipfile, openpyxl and pyarrow raise many types
        raise ConeSepError(
            f"data_root: could not read {path} as a {path.suffix} file ({error}). Check that it is whole, and that "
            "its name fits its format."
        ) from None


def _records(path: Path, encoding: str, fit: Fit) -> Records:
    name = path.name.lower()
    if PARQUET.search(name):  # the images inside may make it far larger than the limit
        return _parquet(path, path)
    packed = name.endswith((".gz", ".gzip"))
    name = Path(name).stem if packed else name
    if NOT_READ.search(name) and not PARQUET.search(name):
        ending = name.rpartition(".")[2]
        raise ConeSepError(f"{path.name}: .{ending} files are not read. Save the table as CSV, .xlsx or Parquet.")
    with gzip.open(path) if packed else path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise _too_large(path)
    if PARQUET.search(name):
        return _parquet(path, io.BytesIO(content))
    if name.endswith((".xlsx", ".xlsm")):
        return _workbook(path, content, fit)
    text = _decoded(path.name, content, encoding)
    if not name.endswith(".json") and text.count("\n") > MAX_ROWS + 1:  # far quicker than counting rows
        raise _too_large(path)
    if name.endswith((".json", ".jsonl", ".ndjson")):
        return _json(path, text, fit)
    return _separated(path.name, text.removesuffix("\n").split("\n"), fit)


def _decoded(name: str, content: bytes, encoding: str) -> str:
    remedy = (
        f"this is not {encoding.upper()} text. Pass its encoding: -p encoding cp1252 for Excel's CSV in Western "
        'Europe, or -p encoding utf-16 for its "Unicode text". Or save it as "CSV UTF-8" or .xlsx.'
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except LookupError:
        raise ConeSepError(f"encoding: {encoding!r} is not one that Python knows, such as utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise fault(name, len(content[: getattr(error, "start", 0) + 1].splitlines()), remedy) from None
    if "\0" in text:  # UTF-16 without its mark passes for UTF-8
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(name, line, f"it holds a NUL character. Remove that, or else {remedy}")
    return text.removeprefix("\ufeff")


def _separated(name: str, lines: list[str], fit: Fit) -> Records:
    """Rows are split by `csv`, since pandas would pad short rows and lose count of lines."""

    def best_fit(separator: str) -> int:
        top = (
            csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True) for line in lines[:HEADER_WITHIN]
        )
        return max(fit(next(reader)) for reader in top)

    separator = max(",;\t", key=best_fit)
    if separator == "\t":
        try:
            deque(_split(name, lines, delimiter=separator), maxlen=0)  # a trial, which keeps nothing
        except ConeSepError:  # plain TSV quotes nothing
            return _split(name, lines, delimiter=separator, quoting=csv.QUOTE_NONE)
    return _split(name, lines, delimiter=separator)


def _split(name: str, lines: list[str], **dialect: Any) -> Records:
    reader = csv.reader((line + "\n" for line in lines), skipinitialspace=True, strict=True, **dialect)
    while reader.line_num < len(lines):
        line = reader.line_num + 1
        usual_limit = csv.field_size_limit(MAX_BYTES)  # it is the whole process's, so it is put back after each row
        try:
            cells = next(reader)
        except csv.Error as error:
            remedy = 'Put a cell that holds quotation marks between two more, and double those inside: "a 3"" heel".'
            raise fault(name, line, f"a quotation mark is out of place ({error}). {remedy}") from None
        finally:
            csv.field_size_limit(usual_limit)
        yield line, cells


def _json(path: Path, text: str, fit: Fit) -> Records:
    """In an array a row's number is its position. With one object on each line, it is that line."""
    if text.lstrip().startswith("["):
        values = list(enumerate(_parsed(path.name, text, 1), 1))
    else:
        lines = enumerate(text.split("\n"), 1)
        values = [(number, _parsed(path.name, line, number)) for number, line in lines if line.strip()]

    @cache
    def column_of(key: str) -> str:
        """Objects may differ in the letter case of the keys that we read."""
        plain = key.strip().lower()
        return plain if fit([key]) or plain == "split" else key

    header: dict[str, str] = {}  # each column, and how its key was first spelt
    for number, value in values:
        if not isinstance(value, dict):
            raise fault(path.name, number, f"this is not a JSON object. {JSON_REMEDY}")
        if value and all(isinstance(part, list | dict) and "bytes" not in part for part in value.values()):
            raise fault(path.name, number, f"this object holds whole columns or a whole table. {JSON_REMEDY}")
        for key in value:
            header.setdefault(column_of(key), key)
    if values:
        yield values[0][0], list(header.values())
    wanted = fit(list(header))
    for number, value in values:
        row = {column_of(key): part for key, part in value.items()}
        if len(row) < len(value):
            raise fault(path.name, number, "more than one column has the same name, but for its case.")
        if len(row) < len(header) and fit(list(row)) < wanted:
            raise fault(path.name, number, f"this object lacks a column that others have: it has {list(row)}.")
        cells = [_as_text(row.get(column), path) for column in header]
        if SURROGATE.search("".join([*row, *cells])):
            raise fault(path.name, number, "this is not valid JSON: it holds half of an escaped character.")
        yield number, cells


def _parsed(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unrepeated, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        problem = f"this is not valid JSON, or is cut short ({getattr(error, 'msg', error)})."
        raise fault(name, line, f"{problem} {JSON_REMEDY}") from None


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"more than one column has the same name, among {[key for key, _ in pairs][:8]}")
    return dict(pairs)


def _parquet(path: Path, source: Path | IO[bytes]) -> Records:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(source, pre_buffer=False) as table:
        if table.metadata.num_rows > MAX_ROWS:
            raise _too_large(path)
        names = table.schema_arrow.names
        kept = [at for at, name in enumerate(names) if not name.startswith("__index_level_")]  # pandas' row labels
        yield 0, [names[at] for at in kept]
        batches = ([batch[at].to_pylist() for at in kept] for batch in table.iter_batches(128))
        for number, row in enumerate((row for columns in batches for row in zip(*columns, strict=True)), 1):
            yield number, [_as_text(value, path) for value in row]


def _as_text(value: Any, table: Path) -> str:
    """Turn a value of JSON or Parquet into a cell. An image inside the table becomes a file, and the cell its path."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # an image of Hugging Face datasets
        name = str(value["path"] or "")
        return _unpacked(value["bytes"], name, table) if isinstance(value["bytes"], bytes) else name
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeError:
            return _unusable(str(value), "holds bytes that are not UTF-8 text. Store an image as {bytes, path}.")
    if isinstance(value, str) and "\0" in value:  # audit.csv could not be read with it
        return _unusable(value.replace("\0", r"\x00"), "holds a NUL character. Remove that.")
    if not isinstance(value, list | dict | bool):
        return "" if value is None else str(value)
    shown = json.dumps(value, ensure_ascii=False, default=lambda part: _as_text(part, table))
    is_captions = isinstance(value, list) and all(isinstance(part, str | bytes | None) for part in value)
    if is_captions or isinstance(value, bool):
        return shown
    return _unusable(shown, "holds nested values. Give one path, one text or a list of texts.")


def _unpacked(image: bytes, name: str, table: Path) -> str:
    """The file lies under runs/, since the table's folder may be read-only, and the cache stays behind in a move."""
    given = PurePosixPath(re.sub(r"[^\w.\-/]", "_", name, flags=re.ASCII)[-80:] or "image")
    folder = runs_root().resolve() / "images" / table.name.partition(".")[0]
    path = folder / f"{given.stem}-{digest(image)[:16]}{given.suffix or usual_suffix(image)}"
    if not path.is_file() or path.read_bytes() != image:
        with replacing(path) as scratch:
            scratch.write_bytes(image)
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = Path(os.path.relpath(path, table.parent.resolve()))
    return path.as_posix()


def _workbook(path: Path, content: bytes, fit: Fit) -> Records:
    """Read the sheet that holds the table. pandas would hide its errors, its formulas and its merged cells."""
    from openpyxl.reader.excel import ExcelReader, load_workbook

    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    if sum(entry.file_size for entry in reader.archive.infolist()) > MAX_BYTES:
        raise _too_large(path)
    reader.read()
    results = _best_sheet(path.name, reader.wb, fit)
    formulas = load_workbook(io.BytesIO(content), read_only=True, keep_links=False)[results.title]
    formulas.reset_dimensions()

    rows: dict[int, dict[int, str]] = {}  # by row and column, both from 1, without the empty cells
    width = 0
    for stored, written in zip(results.iter_rows(), formulas.iter_rows(), strict=True):
        for cell, source in zip(stored, written, strict=True):
            text = _cell_text(cell, source.value if source.data_type == "f" else None)
            if not text:
                continue
            rows.setdefault(cell.row, {})[cell.column] = text
            width = max(width, cell.column)
            if cell.row * width > MAX_CELLS:
                raise ConeSepError(
                    f"{path.name} reaches to the cell {cell.coordinate}, which is over the limit of {MAX_CELLS:,} "
                    "cells. Delete any stray cell far from the table, or split the table."
                )
    for merged in _merged_ranges(reader, results.title):
        _spread(merged, rows, width)
    for number, row in rows.items():
        yield number, [row.get(column + 1, "") for column in range(width)]


def _best_sheet(name: str, book: Any, fit: Fit) -> Any:
    """Choose the sheet whose header fits best. A hidden sheet loses a tie."""
    ranks = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        top = ([_cell_text(cell) for cell in row] for row in sheet.iter_rows(max_row=HEADER_WITHIN))
        ranks[sheet] = (max(map(fit, top), default=0), sheet.sheet_state == "visible")
    best = [sheet for sheet in ranks if ranks[sheet] == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]][0]:
        titles = ", ".join(sheet.title for sheet in best)
        raise ConeSepError(f"{name} has a table on several sheets: {titles}. Save one as a file of its own.")
    return best[0]


def _cell_text(cell: Any, formula: Any = None) -> str:
    if cell.data_type == "e":
        return _unusable(str(cell.value), f"is the error {cell.value}. Correct the cell, or delete the row.")
    if formula and cell.data_type == "n" and not cell.value:  # programs that cannot compute store nothing, or 0
        problem = "is a formula with no stored result, or with 0. Open the file in a spreadsheet, and save it again."
        return _unusable(str(getattr(formula, "text", formula)) if cell.value is None else "0", problem)
    if cell.value is None:
        return ""
    if isinstance(cell.value, float) and cell.value.is_integer():
        return str(int(cell.value))
    text = ESCAPED_SPACE.sub(lambda found: chr(int(found[1], 16)), str(cell.value))
    return re.sub(r"\r\n?", "\n", text)


def _merged_ranges(reader: Any, title: str) -> Iterator[Any]:
    """openpyxl lists these only after it has built every cell that they cover, which may be billions."""
    from openpyxl.worksheet.cell_range import CellRange

    part = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == title)
    for _, element in iterparse(reader.archive.open(part)):
        if element.tag.endswith("}mergeCell"):
            yield CellRange(element.get("ref"))
        element.clear()


def _spread(merged: Any, rows: dict[int, dict[int, str]], width: int) -> None:
    """A merged cell counts for every row that it spans, but only for its first column."""
    text = rows.get(merged.min_row, {}).get(merged.min_col)
    if not text:
        return
    beside = _unusable("", f"is merged with the cell to its left, in {merged.coord}. Unmerge them.")
    cells = dict.fromkeys(range(merged.min_col, min(merged.max_col, width) + 1), beside) | {merged.min_col: text}
    for number in range(merged.min_row, merged.max_row + 1):
        if number in rows:
            rows[number] |= cells
