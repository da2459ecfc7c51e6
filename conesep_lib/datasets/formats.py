"""The file formats of a user's table. Each gives rows of text cells, numbered as their user sees them."""

import csv
import gzip
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

from conesep_lib.datasets.cells import as_text
from conesep_lib.errors import ConeSepError

MAX_BYTES, MAX_ROWS, MAX_CELLS = 500_000_000, 2_000_000, 30_000_000  # unpacked, and without images
HEADER_WITHIN = 20  # rows
PARQUET = re.compile(r"\.(parquet|pq)(\.(gzip|snappy|zstd?|brotli|lz4))?$")  # a codec that pyarrow undoes itself
NOT_READ = re.compile(r"\.(xlsb?|ods|numbers|zip|tar|bz2|xz|zstd?|7z|arrow|feather|pkl|pickle|np[yz]|h5|db|sqlite)$")

Records = Iterator[tuple[int, list[str]]]  # a row's number, and its cells
Fit = Callable[[list[str]], int]  # how many of the wanted columns a row names

csv.field_size_limit(MAX_BYTES)  # by default, 131,072 characters


def fault(name: str, line: int, problem: str) -> ConeSepError:
    return ConeSepError(f"{name}, line {line}: {problem}")


def read_records(path: Path, encoding: str, fit: Fit) -> list[tuple[int, list[str]]]:
    return list(stream_records(path, encoding, fit))


def stream_records(path: Path, encoding: str, fit: Fit) -> Records:
    """The file's name decides its format. The keys of JSON and the columns of Parquet come first, as a header."""
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ConeSepError(f"data_root: {path} {problem}. Name the table itself, such as a CSV or .xlsx file.")
    cell_count = characters = 0
    try:
        for row_count, (line, cells) in enumerate(_records(path, encoding, fit)):
            cell_count, characters = cell_count + len(cells), characters + sum(map(len, cells))
            if row_count > MAX_ROWS or cell_count > MAX_CELLS or characters > MAX_BYTES:
                raise _too_large(path)
            yield line, cells
    except (ConeSepError, MemoryError):
        raise
    except Exception as error:  # gzip, zipfile, openpyxl and pyarrow raise many types
        problem = f"could not read {path} as a {path.suffix} file ({error})"
        raise ConeSepError(
            f"data_root: {problem}. Check that it is whole, and that its name fits its format."
        ) from None


def _too_large(path: Path) -> ConeSepError:
    return ConeSepError(
        f"{path.name} is over the limit for a table: {MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes, "
        "unpacked. Split it."
    )


def _records(path: Path, encoding: str, fit: Fit) -> Records:
    name = path.name.lower()
    packed = name.endswith((".gz", ".gzip")) and not PARQUET.search(name)
    name = Path(name).stem if packed else name
    if (other := NOT_READ.search(name)) and not PARQUET.search(name):
        raise ConeSepError(f"{path.name}: {other[0]} files are not read. Save the table as CSV, .xlsx or Parquet.")
    with gzip.open(path) if packed else path.open("rb") as file:
        if PARQUET.search(name) and not packed:  # the images inside may make it far larger than the limit
            yield from _parquet(path, file)
            return
        if path.stat().st_size > MAX_BYTES or len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise _too_large(path)
    lines = partial(_lines, path.name, content, encoding)
    if PARQUET.search(name):
        yield from _parquet(path, io.BytesIO(content))
    elif name.endswith((".xlsx", ".xlsm")):
        from conesep_lib.datasets.workbook import read_rows

        if sum(entry.file_size for entry in ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
            raise _too_large(path)
        yield from read_rows(path.name, io.BytesIO(content), fit, HEADER_WITHIN, MAX_CELLS)
    elif not name.endswith(".json") and content.count(b"\n") > MAX_ROWS + 1:  # far quicker than counting rows
        raise _too_large(path)
    elif name.endswith((".json", ".jsonl", ".ndjson")):
        yield from _json(path, "".join(lines()).rstrip(), fit)
    else:
        yield from _separated(path.name, lines, fit)


def _lines(name: str, content: bytes, encoding: str) -> Iterator[str]:
    remedy = (
        f"this is not {encoding.upper()} text. Pass its encoding: -p encoding cp1252 for Excel's CSV in Western "
        'Europe, or -p encoding utf-16 for its "Unicode text". Or save it as "CSV UTF-8" or .xlsx.'
    )
    try:
        text = io.TextIOWrapper(file := io.BytesIO(content), encoding)
        for number, line in enumerate(text, 1):
            if "\0" in line:  # UTF-16 without its mark passes for UTF-8
                raise fault(name, number, f"it holds a NUL character. Remove that, or else {remedy}")
            yield line.removeprefix("\ufeff") if number == 1 else line
    except LookupError:
        raise ConeSepError(f"encoding: {encoding!r} is not one that Python knows, such as utf-8 or cp1252.") from None
    except UnicodeError as error:  # which counts from the start of the last block that was read
        at = file.tell() - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
        raise fault(name, len(content[: at + 1].splitlines()), remedy) from None


def _separated(name: str, lines: Callable[[], Iterator[str]], fit: Fit) -> Records:
    """Rows are split by `csv`, as in pandas, which itself would pad short rows and lose count of lines."""
    top = [line[:10_000] for line in islice(lines(), HEADER_WITHIN)]

    def fit_under(separator: str) -> int:
        return max(
            (fit(next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for line in top), default=0
        )

    separator = max(",;\t", key=fit_under)
    if separator == "\t":
        try:
            deque(_split(name, lines(), delimiter=separator), maxlen=0)  # a trial, which keeps nothing
        except ConeSepError:  # plain TSV quotes nothing
            return _split(name, lines(), delimiter=separator, quoting=csv.QUOTE_NONE)
    return _split(name, lines(), delimiter=separator)


def _split(name: str, lines: Iterator[str], **dialect: Any) -> Records:
    reader, line = csv.reader(lines, skipinitialspace=True, strict=True, **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = (
            f"a quotation mark is out of place ({error}). "
            'Put a cell that holds quotation marks between two more, and double those inside: "a 3"" heel".'
        )
        raise fault(name, line, problem) from None


def _parquet(path: Path, file: IO[bytes] | gzip.GzipFile) -> Records:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    if table.metadata.num_rows > MAX_ROWS:
        raise _too_large(path)
    names = table.schema_arrow.names
    kept = [at for at, name in enumerate(names) if not name.startswith("__index_level_")]  # pandas' row labels
    yield 0, [names[at] for at in kept]
    batches = ([batch[at].to_pylist() for at in kept] for batch in table.iter_batches(128))
    for number, row in enumerate((row for columns in batches for row in zip(*columns, strict=True)), 1):
        yield number, [as_text(value, path) for value in row]


def _json(path: Path, text: str, fit: Fit) -> Records:
    """An array of objects, or one object a line. A row's number is the line on which its object opens."""
    name, at, line, between = path.name, 0, 1, " \t\n"
    if text.lstrip().startswith("[") and text.lstrip("[ \t\n")[:1] in ("{", "]"):
        if not text.endswith("]"):
            raise fault(name, text.count("\n") + 1, "the array is not closed. Is the file cut short?")
        text, between = text[:-1].replace("[", " ", 1), " \t\n,"
    rows: list[tuple[int, dict[str, str]]] = []
    spelling: dict[str, str] = {}  # each column, under the name that it first had
    while at < len(text):
        if len(rows) > MAX_ROWS:
            raise _too_large(path)
        start = at
        if text[at] in between:
            at += 1
        else:
            row, at = _object(path, text, at, line)
            keys = [key.strip().lower() if fit([key]) or key.strip().lower() == "split" else key for key in row]
            if len(set(keys)) < len(keys):
                raise fault(name, line, "more than one column has the same name, but for its case.")
            spelling |= {key: column for key, column in zip(keys, row, strict=True) if key not in spelling}
            rows.append((line, dict(zip(keys, row.values(), strict=True))))
        line += text.count("\n", start, at)
    if len(rows) > 1 and rows[0][0] == rows[-1][0]:  # all on one line, so count the objects
        rows = [(number, row) for number, (_, row) in enumerate(rows, 1)]
    if rows:
        yield rows[0][0], list(spelling.values())
    wanted = fit(list(spelling))
    for number, row in rows:
        if len(row) < len(spelling) and fit(list(row)) < wanted:
            raise fault(name, number, f"this object lacks a column that others have: it has {list(row)}.")
        yield number, [row.get(key, "") for key in spelling]


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("more than one column has the same name")
    return dict(pairs)


DECODER = json.JSONDecoder(object_pairs_hook=_unrepeated, parse_constant=lambda _: None)


def _object(path: Path, text: str, at: int, line: int) -> tuple[dict[str, str], int]:
    remedy = (
        'Each triplet must be one JSON object, such as {"reference": "a.jpg", "text": "is red", "target": "b.jpg"}. '
        'pandas writes that with to_json(orient="records").'
    )
    try:
        parsed, end = DECODER.raw_decode(text, at)
        json.dumps(parsed, ensure_ascii=False).encode()  # half of an escaped surrogate pair parses, but is not text
    except (ValueError, RecursionError) as error:
        raise fault(path.name, line, f"this is not valid JSON ({getattr(error, 'msg', error)}). {remedy}") from None
    if not isinstance(parsed, dict):
        raise fault(path.name, line, f"this is not a JSON object. {remedy}")
    if parsed and all(isinstance(each, list | dict) and "bytes" not in each for each in parsed.values()):
        raise fault(path.name, line, f"this object holds whole columns or a whole table. {remedy}")
    return {key: as_text(value, path) for key, value in parsed.items()}, end
