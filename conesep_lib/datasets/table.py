"""A user's own table: triplets of reference, text and target, or pairs of image and text, and perhaps a split."""

import ast
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import torch

from conesep_lib._support.digests import digest, file_digest
from conesep_lib._support.progress import notice
from conesep_lib.datasets.assemble import Row, Split, assemble, check_text_length, joined
from conesep_lib.datasets.base import ABSENT, PAIR_PROTOCOL, RECALL_PROTOCOL, RowDataset
from conesep_lib.datasets.formats import fault
from conesep_lib.datasets.pixels import SUFFIXES
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.datasets.sheet import NAME_THEM, Sheet, our_column, read_sheet
from conesep_lib.errors import ConeSepError

HELD_OUT = 0.2  # of the image pairs, where the table has no split
TRAIN = ("train", "training")
SCORED = ("val", "valid", "validation", "dev", "eval", "evaluation", "test", "test1")
QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
CAPTION_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED}|null|None|nan)[\s,]*)*\]")  # as JSON, Python and numpy print one
IMAGE_NAME = re.compile(rf"\w({'|'.join(map(re.escape, sorted(SUFFIXES)))})\b", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class TableDataset(RowDataset):
    """A dataset that remembers the table it came from."""

    sheet: Sheet
    folders: list[Path]  # where each row's paths start


def read(config: DataSettings) -> TableDataset:
    """Read the table that `data_root` names. Its header says whether it holds triplets or pairs."""
    path = Path(config.data_root)
    sheet = read_sheet(path, config.encoding, config.columns)
    for line, text in zip(sheet.lines, sheet.column("text"), strict=True):
        check_text_length(text, f"{sheet.name}, line {line}: the text")
    if sheet.of_pairs:
        sheet = _one_caption_a_row(sheet)
    folders = _folders(sheet, path.parent)
    if sheet.of_pairs and not config.columns:
        _refuse_second_images(sheet, folders[0])
    rows, paths = _rows(sheet, folders)
    if not any(row.text for row in rows):
        column = sheet.columns[sheet.places["text"]]
        raise ConeSepError(
            f"{sheet.name}: every text in the column {column!r} is empty. Check that it is the right one."
        )

    if "split" in sheet.places:
        held_out = _marked_val(sheet)
        note = "on the table's val rows"
        remedy = "Mark some rows train and some val, or remove the column split."
    else:
        held_out = _fixed_share(rows, paths)
        note = f"on a held-out {HELD_OUT:.0%} of the table, the same for every seed"
        remedy = "Add rows with other images."
    train = [row for row, held in zip(rows, held_out, strict=True) if not held]
    queries = [row for row, held in zip(rows, held_out, strict=True) if held]
    if not (train and queries):
        problem = f"the table ends with no row to {'score' if train else 'train'} on."
        raise fault(sheet.name, sheet.lines[-1], f"{problem} {remedy}")

    gallery = [image for row in queries for image in (row.reference, row.target) if image is not None]
    protocol = replace(PAIR_PROTOCOL if sheet.of_pairs else RECALL_PROTOCOL, note=note)
    dataset = assemble(config, train, [Split(queries, gallery)], protocol, paths)
    images: dict[str | None, int] = {name: index for index, name in enumerate(dataset.images.names)}
    texts = {text: index for index, text in enumerate(dataset.texts)}
    indexed = [(images.get(r.reference, ABSENT), texts.get(r.text, ABSENT), images.get(r.target, ABSENT)) for r in rows]
    return TableDataset(
        **vars(dataset), sheet=sheet, rows=torch.tensor(indexed), held_out=torch.tensor(held_out), folders=folders
    )


def _one_caption_a_row(sheet: Sheet) -> Sheet:
    """A cell that lists several captions gives its image a pair with each. An image with none keeps its row."""
    at = sheet.places["text"]
    lines = []
    rows = []
    padding = 0
    for line, cells, text in zip(sheet.lines, sheet.cells, sheet.column("text"), strict=True):
        listed = _captions(text) or []
        captions = [caption for caption in listed if caption.strip()]
        if captions:
            padding += len(listed) - len(captions)
        for caption in captions or [cells[at]]:
            lines.append(line)
            rows.append([*cells[:at], caption, *cells[at + 1 :]])
    if padding:
        notice(f"{sheet.name}: {padding:,} entries of its lists of captions are left out, since they are empty.")
    return replace(sheet, lines=lines, cells=rows)


def _folders(sheet: Sheet, home: Path) -> list[Path]:
    """Find where each row's paths start. audit.csv says so, and is thus a table wherever it is saved."""
    at = our_column(sheet.columns, "paths_from")
    starts = ["" if at is None else cells[at].strip() for cells in sheet.cells]
    known = {start: home / start for start in set(starts)}
    return [known[start] for start in starts]


def _refuse_second_images(sheet: Sheet, folder: Path) -> None:
    """Triplets whose columns have unusual names must never be taken for pairs."""
    for at in set(range(len(sheet.columns))) - set(sheet.places.values()):
        cells = [row[at].strip() for row in sheet.cells[:50] if row[at].strip()]
        images = [cell for cell in cells if IMAGE_NAME.search(cell) or locate(cell, folder)[1]]
        if len(images) > len(cells) / 2:
            both = f"{sheet.columns[sheet.places['target']]!r} and {sheet.columns[at]!r}"
            raise ConeSepError(f"{sheet.name}: the columns {both} both name images. Say which to use: {NAME_THEM}")


def _rows(sheet: Sheet, folders: list[Path]) -> tuple[list[Row], dict[str, Path]]:
    """Return the rows, with one name for each image however its path was written, and each name's file."""
    home = folders[0]
    names: dict[tuple[Path, str], str] = {}
    paths: dict[str, Path] = {}

    def image(row: int, part: str) -> str:
        folder = folders[row]
        cell = sheet.cell(row, part)
        if not cell or (folder, cell) not in names:
            path, found = locate(cell, folder)
            name = normalize("NFC", (path.relative_to(home) if path.is_relative_to(home) else path).as_posix())
            if not cell:
                name = "the image" if sheet.of_pairs else f"the {part}"
            if not found:  # the name of a lost file carries its line into the message and into dropped.csv
                name = f"{name} on line {sheet.lines[row]}"
            names[folder, cell] = name
            paths[name] = path
        return names[folder, cell]

    rows = []
    for row, text in enumerate(sheet.column("text")):
        captions = _captions(text)
        if captions is not None:
            text = joined(captions)
        if "\n" in text and IMAGE_NAME.search(text):
            problem = "the text runs over several lines and names an image, as if it had swallowed the next rows."
            raise fault(sheet.name, sheet.lines[row], f"{problem} Close its quotation mark, or write it on one line.")
        # Texts that look the same are the same. The audit's row_id is made from this text, so it must not change.
        text = normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
        rows.append(Row(image(row, "target" if sheet.of_pairs else "reference"), text, image(row, "target")))
    return rows, paths


def _captions(text: str) -> list[str] | None:
    """Return the captions that a text lists, or None if it is no list."""
    if not CAPTION_LIST.fullmatch(text):
        return None
    try:
        captions = [ast.literal_eval(caption) for caption in re.findall(QUOTED, text)]
        return [each.encode("utf-16", "surrogatepass").decode("utf-16") for each in captions]  # JSON halves an emoji
    except (SyntaxError, ValueError):  # it only looked like a list
        return None


def locate(cell: str, folder: Path) -> tuple[Path, bool]:
    """Return a cell's file, and whether it is there. Systems differ in their slashes and in how they store accents."""
    written = cell.replace("\\", "/")
    for spelling in (written, normalize("NFC", written), normalize("NFD", written)):
        try:
            if (folder / spelling).is_file():
                return folder / spelling, True
        except OSError:  # a name too long, or a folder closed to us: the check of the images says which
            break
    return folder / written, False


def _marked_val(sheet: Sheet) -> list[bool]:
    splits = [split.lower() for split in sheet.column("split")]
    scored = next((split for split in splits if split in SCORED), "")
    for line, split in zip(sheet.lines, splits, strict=True):
        if split not in TRAIN + SCORED:
            raise fault(sheet.name, line, f"split is {split[:40]!r}. Write train or val, or remove the column.")
        if split in SCORED and split.startswith("test") != scored.startswith("test"):
            problem = f"split is {split!r}, and earlier rows are {scored!r}. Only one of the two can be scored on"
            raise fault(sheet.name, line, f"{problem}: remove the other's rows, or mark them train or val.")
    return [split in SCORED for split in splits]


def _fixed_share(rows: list[Row], paths: dict[str, Path]) -> list[bool]:
    """Hold rows out by a digest of their images, which neither `seed`, their order nor a file's name can move.

    Rows about the same two images go together, or a repeated row would be both trained and scored on.
    """
    content = {name: _content(name, path) for name, path in paths.items()}
    pairs = [digest(*sorted([content[row.reference], content[row.target or ""]])) for row in rows]
    different = sorted(set(pairs))
    held = set(different[: math.ceil(HELD_OUT * len(different))])
    return [pair in held for pair in pairs]


def _content(name: str, path: Path) -> str:
    try:
        return file_digest(path) if path.is_file() else name
    except OSError:  # the check of the images says why
        return name
