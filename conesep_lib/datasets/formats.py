"""The file formats of a user's table. Each gives rows of text cells, numbered as their user sees them."""

import csv
import gzip
import io
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self
from xml.etree.ElementTree import iterparse

from pyarrow.parquet import ParquetFile, read_schema

from conesep_lib._support.digests import digest
from conesep_lib._support.places import relative
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import replacing, runs_root
from conesep_lib.datasets.pixels import usual_suffix
from conesep_lib.errors import ConeSepError

MAX_BYTES = 500_000_000  # unpacked, and without images
MAX_ROWS = 2_000_000
MAX_CELLS = 30_000_000
HEADER_WITHIN = 20  # rows
SEPARATORS = ",;\t|"
PARQUET = re.compile(r"\.(parquet|pq)(\.(gzip|snappy|zstd?|brotli|lz4))?$")  # a codec that pyarrow undoes itself
NOT_READ = re.compile(r"\.(xlsb?|ods|numbers|zip|tar|bz2|xz|zstd?|7z|arrow|feather|pkl|pickle|np[yz]|h5|db|sqlite)$")
ESCAPED_SPACE = re.compile(r"_x000([9A-Da-d])_")  # such as a carriage return, which openpyxl leaves as Excel stores it
NOT_TEXT = re.compile(r"[\0\ud800-\udfff]|\\u0000")  # JSON and Parquet can hold these, but audit.csv could not
QUOTE_REMEDY = 'Put a cell that holds quotation marks between two more, and double those inside: "a 3"" heel".'
JSON_REMEDY = (
    'Each row must be one JSON object, such as {"image": "a.jpg", "text": "a red bag"}, in an array or on a line of '
    'its own. pandas writes that with to_json(orient="records").'
)

Records = Iterator[tuple[int, list[str]]]  # a row's number, and its cells
Fit = Callable[[Sequence[str]], int]  # how many of the wanted columns a row names


class Unusable(str):
    """A cell that can be carried along, but that is refused as part of a triplet or a pair."""

    problem: str

    def __new__(cls, shown: str, problem: str = "") -> Self:
        cell = super().__new__(cls, shown)
        cell.problem = problem
        return cell


def fault(name: str, line: int, problem: str) -> ConeSepError:
    return ConeSepError(f"{name}, line {line}: {problem}")


def _check_size(path: Path, rows: int = 0, cells: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS or size > MAX_BYTES:
        limits = f"{MAX_ROWS:,} rows, {MAX_CELLS:,} cells or {MAX_BYTES:,} bytes, unpacked"
        raise ConeSepError(f"{path.name} is over the limit for a table: {limits}. Split it.")


def read_records(path: Path, encoding: str, fit: Fit) -> Records:
    """Yield the rows of a file, whose name decides its format. JSON's keys and Parquet's columns come as a header."""
    if not path.is_file():
        raise ConeSepError(f"data_root: {path} is not a file. Name the table itself, such as a CSV or .xlsx file.")
    cell_count = characters = 0
    try:
        for row_count, (line, cells) in enumerate(_records(path, encoding, fit)):
            cell_count += len(cells)
            characters += sum(map(len, cells))
            _check_size(path, row_count, cell_count, characters)
            yield line, cells
    except (ConeSepError, MemoryError):
        raise
    except Exception as error:  # gzip, zipfile, openpyxl and pyarrow raise many types
        remedy = "Check that it is whole, and that its name fits its format."
        raise ConeSepError(f"data_root: could not read {path} as a {path.suffix} file ({error}). {remedy}") from None


def _records(path: Path, encoding: str, fit: Fit) -> Records:
    name = path.name.lower()
    if PARQUET.search(name):  # the images inside may make it far larger than the limit
        return _parquet(path, path)
    packed = name.endswith((".gz", ".gzip"))
    name = Path(name).stem if packed else name
    if NOT_READ.search(name) and not PARQUET.search(name):
        raise ConeSepError(f"{path.name}: {Path(name).suffix} files are not read. Save it as CSV, .xlsx or Parquet.")
    with gzip.open(path) if packed else path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    _check_size(path, size=len(content))
    if PARQUET.search(name):
        return _parquet(path, io.BytesIO(content))
    if name.endswith((".xlsx", ".xlsm")):
        return _workbook(path, content, fit)
    text = _decoded(path.name, content, encoding)
    if not name.endswith(".json"):
        _check_size(path, rows=text.count("\n") - 1)  # far quicker than counting rows
    if name.endswith((".json", ".jsonl", ".ndjson")):
        return _json(path, _objects(path.name, text), cache(fit))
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
    """Split rows with `csv`, since pandas would pad short rows and lose count of lines."""
    top = [line[:10_000].replace('"', "") for line in lines[:HEADER_WITHIN]]
    separator = max(SEPARATORS, key=lambda each: max(fit(line.split(each)) for line in top))
    if separator in "\t|":
        try:
            deque(_split(name, lines, delimiter=separator), maxlen=0)  # a trial, which keeps nothing
        except ConeSepError:  # such files often quote nothing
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
            raise fault(name, line, f"a quotation mark is out of place ({error}). {QUOTE_REMEDY}") from None
        finally:
            csv.field_size_limit(usual_limit)
        yield line, cells


def _objects(name: str, text: str) -> list[tuple[int, Any]]:
    """Parse JSON. With one object on each line a row's number is that line, and otherwise its position."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and not re.fullmatch(r"\{.*\}", lines[0][1]):
        lines = [(lines[0][0], text.strip())]
    values = [(number, _parsed(name, line, number)) for number, line in lines]
    match values:
        case [(_, list(rows))]:
            return list(enumerate(rows, 1))
        case [(_, {"images": list()} as document)]:
            return list(enumerate(_captioned_images(name, document), 1))
    return values


def _parsed(name: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unrepeated, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        problem = f"this is not valid JSON, or is cut short ({getattr(error, 'msg', error)})."
        raise fault(name, first_line + getattr(error, "lineno", 1) - 1, f"{problem} {JSON_REMEDY}") from None


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"more than one column has the same name, among {[key for key, _ in pairs][:8]}")
    return dict(pairs)


def _captioned_images(name: str, document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a row for each caption of a file in COCO's layout or in Karpathy's."""
    try:
        if "annotations" in document:
            files = {image["id"]: image["file_name"] for image in document["images"]}
            yield from ({"image": files[each["image_id"]], "text": each["caption"]} for each in document["annotations"])
            return
        for image in document["images"]:
            file = str(PurePosixPath(image.get("filepath", ""), image["filename"]))
            for sentence in image["sentences"] or [{"raw": ""}]:
                yield {"image": file, "text": sentence["raw"], "split": image["split"]}
    except KeyError as key:
        raise ConeSepError(f"{name} looks like COCO's captions or Karpathy's splits, but it lacks {key}.") from None
    notice(f"{name} is read as a table. For scores to set beside published ones, train with -p dataset karpathy.")


def _json(path: Path, objects: list[tuple[int, Any]], fit: Fit) -> Records:
    def column_of(key: str) -> str:  # objects may differ in the letter case of the keys that we read
        plain = key.strip().lower()
        return plain if fit((key,)) or plain == "split" else key

    header: dict[str, str] = {}  # each column, and how its key was first spelt
    for number, value in objects:
        if not isinstance(value, dict):
            raise fault(path.name, number, f"this is not a JSON object. {JSON_REMEDY}")
        if value and all(isinstance(part, list | dict) and "bytes" not in part for part in value.values()):
            raise fault(path.name, number, f"this object holds whole columns or a whole table. {JSON_REMEDY}")
        for key in value:
            header.setdefault(column_of(key), key)
    if objects:
        yield objects[0][0], [_as_text(key, path) for key in header.values()]
    for number, value in objects:
        row = {column_of(key): part for key, part in value.items()}
        if len(row) < len(value):
            raise fault(path.name, number, "more than one column has the same name, but for its case.")
        if fit(tuple(row)) < fit(tuple(header)):
            raise fault(path.name, number, f"this object lacks a column that others have: it has {list(row)}.")
        yield number, [_as_text(row.get(column), path) for column in header]


def _parquet(path: Path, source: Path | IO[bytes]) -> Records:
    with ParquetFile(source, pre_buffer=False) as table:
        _check_size(path, rows=table.metadata.num_rows)
        names = table.schema_arrow.names
        kept = [at for at, name in enumerate(names) if not name.startswith("__index_level_")]  # pandas' row labels
        yield 0, [names[at] for at in kept]
        batches = ([batch[at].to_pylist() for at in kept] for batch in table.iter_batches(128))
        for number, row in enumerate((row for columns in batches for row in zip(*columns, strict=True)), 1):
            yield number, [_as_text(value, path) for value in row]


def class_names(path: Path, column: str) -> dict[str, str]:
    """Return the name of each number, if Hugging Face wrote this column as a ClassLabel. Its -1 means no label."""
    if PARQUET.search(path.name.lower()):
        with suppress(KeyError, TypeError):
            names = json.loads(read_schema(path).metadata[b"huggingface"])["info"]["features"][column]["names"]
            return {str(number): name for number, name in enumerate(["", *names], -1)}
    return {}


def _as_text(value: Any, table: Path) -> str:
    """Turn a value of JSON or Parquet into a cell. An image inside the table becomes a file, and the cell its path."""
    match value:
        case {"bytes": image, "path": name}:  # as Hugging Face stores an image
            return _unpacked(image, name or "", table) if isinstance(image, bytes) else str(name or "")
        case bytes() if usual_suffix(value):  # as img2dataset does
            return _unpacked(value, "", table)
        case bytes():
            text = value.decode(errors="surrogateescape")
        case list() | dict() | bool():
            text = json.dumps(value, ensure_ascii=False, default=lambda part: _as_text(part, table))
        case _:
            text = "" if value is None else str(value)
    if NOT_TEXT.search(text):
        return Unusable(NOT_TEXT.sub("?", text), "holds a NUL, half an escaped character or stray bytes. Remove them.")
    parts = value if isinstance(value, list) else []
    if isinstance(value, dict) or not all(isinstance(part, str | bytes | None) for part in parts):
        return Unusable(text, "holds nested values. Give one path, one text or a list of texts.")
    return text


def _unpacked(image: bytes, name: str, table: Path) -> str:
    """Write an image under runs/, since the table's folder may be read-only, and the cache stays behind in a move."""
    given = PurePosixPath(re.sub(r"[^\w.\-/]", "_", name, flags=re.ASCII)[-80:] or "image")
    folder = runs_root().resolve() / "images" / table.name.partition(".")[0]
    path = folder / f"{given.stem}-{digest(image)[:16]}{given.suffix or usual_suffix(image)}"
    if not path.is_file() or path.read_bytes() != image:
        with replacing(path) as scratch:
            scratch.write_bytes(image)
    return relative(path, table.parent.resolve())


def _workbook(path: Path, content: bytes, fit: Fit) -> Records:
    """Read the sheet that holds the table. pandas would hide its errors, its formulas and its merged cells."""
    from openpyxl.reader.excel import ExcelReader, load_workbook
    from openpyxl.worksheet.cell_range import CellRange

    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    _check_size(path, size=sum(entry.file_size for entry in reader.archive.infolist()))
    reader.read()
    results = _best_sheet(path.name, reader.wb, fit)
    formulas = load_workbook(io.BytesIO(content), read_only=True, keep_links=False)[results.title]
    formulas.reset_dimensions()

    rows: dict[int, dict[int, str]] = {}  # by row and column, both from 1, without the empty cells
    width = 0
    for stored, written in zip(results.iter_rows(), formulas.iter_rows(), strict=True):
        for cell, source in zip(stored, written, strict=True):
            if text := _cell_text(cell, source.value if source.data_type == "f" else None):
                rows.setdefault(cell.row, {})[cell.column] = text
                width = max(width, cell.column)
                if cell.row * width > MAX_CELLS:
                    problem = f"reaches to the cell {cell.coordinate}, which is over the limit of {MAX_CELLS:,} cells"
                    raise ConeSepError(f"{path.name} {problem}. Delete any stray cell far from the table, or split it.")

    # openpyxl lists merged ranges only after it has built every cell that they cover, which may be billions.
    part = next(link.target for sheet, link in reader.parser.find_sheets() if sheet.name == results.title)
    for _, element in iterparse(reader.archive.open(part)):
        if element.tag.endswith("}mergeCell"):
            _spread(CellRange(element.get("ref")), rows, width)
        element.clear()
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
        return Unusable(str(cell.value), f"is the error {cell.value}. Correct the cell, or delete the row.")
    if formula and cell.data_type == "n" and not cell.value:  # programs that cannot compute store nothing, or 0
        problem = "is a formula with no stored result, or with 0. Open the file in a spreadsheet, and save it again."
        return Unusable(str(getattr(formula, "text", formula)) if cell.value is None else "0", problem)
    if isinstance(cell.value, float) and cell.value.is_integer():
        return str(int(cell.value))
    text = ESCAPED_SPACE.sub(lambda found: chr(int(found[1], 16)), "" if cell.value is None else str(cell.value))
    return re.sub(r"\r\n?", "\n", text)


def _spread(merged: Any, rows: dict[int, dict[int, str]], width: int) -> None:
    """Count a merged cell for every row that it spans, but only for its first column."""
    if text := rows.get(merged.min_row, {}).get(merged.min_col):
        beside = Unusable("", f"is merged with the cell to its left, in {merged.coord}. Unmerge them.")
        cells = dict.fromkeys(range(merged.min_col, min(merged.max_col, width) + 1), beside) | {merged.min_col: text}
        for number in range(merged.min_row, merged.max_row + 1):
            rows.get(number, {}).update(cells)
