"""A user's own table: triplets of reference, text and target, or pairs of image and text, and perhaps a split."""

import ast
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import torch

from conesep_lib._support.csv_files import as_written
from conesep_lib._support.digests import digest
from conesep_lib._support.progress import notice
from conesep_lib.datasets.assemble import Row, Split, assemble, check_text_length, images_of, joined
from conesep_lib.datasets.base import ABSENT, PAIR_PROTOCOL, RECALL_PROTOCOL, RowDataset
from conesep_lib.datasets.files import are_images, digest_if_readable, locate
from conesep_lib.datasets.formats import QUOTE_REMEDY, SEPARATORS, class_names, fault
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.datasets.sheet import NAME_THEM, Sheet, our_column, plain_name, read_sheet
from conesep_lib.errors import ConeSepError

HELD_OUT = 0.2  # of the image pairs, where the table has no split
SAMPLE = 50  # rows, which show what a column holds
ROWS_PER_LABEL = 10  # pairs whose texts each have so many rows on average hold class labels
SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "test1"), "test"),
}
QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
CAPTION_LIST = re.compile(rf"\[\s*(?:(?:{QUOTED}|null|None|nan)[\s,]*)*\]")  # as JSON, Python and numpy print one


@dataclass(frozen=True, kw_only=True)
class TableDataset(RowDataset):
    """A dataset that remembers the table it came from."""

    sheet: Sheet
    folders: list[Path]  # where each row's paths start
    spellings: dict[str, str]  # for each class label that is not read as it was written, what it is read as
    written_texts: list[str]  # each row's text before that. The audit's row_id is made from it, so it must not change.


def read(config: DataSettings) -> TableDataset:
    """Read the table that `data_root` names. Its header says whether it holds triplets or pairs."""
    path = Path(config.data_root)
    sheet = _one_text_a_row(read_sheet(path, config.encoding, config.columns))
    folders = _folders(sheet, path.parent, config.image_folder)
    _refuse_swallowed_rows(sheet, folders)
    if sheet.of_pairs and not config.columns:
        _refuse_second_images(sheet, folders[0])
    written, paths = _rows(sheet, folders)
    column = sheet.columns[sheet.places["text"]]
    spellings = class_names(path, column) or _merged_labels(sheet, column, written)
    rows = [row._replace(text=spellings.get(row.text, row.text)) for row in written]
    for cells, row in zip(sheet.cells, written, strict=True):
        cells[sheet.places["text"]] = spellings.get(row.text, cells[sheet.places["text"]])
    if not any(row.text for row in rows):
        raise ConeSepError(f"{sheet.name}: every text in the column {column!r} is empty. Is it the right column?")

    if "split" in sheet.places:
        splits = [_marked_split(sheet, row) for row in range(len(rows))]
        note = "on the table's test rows" if {"val", "test"} <= set(splits) else "on the table's val rows"
        remedy = "Mark some rows train and some val, or remove the column split."
    else:
        splits = _fixed_share(rows, paths)
        note = f"on a held-out {HELD_OUT:.0%} of the table, the same for every seed"
        remedy = "Add rows with other images."
    parts = {name: [row for row, split in zip(rows, splits, strict=True) if split == name] for name in set(splits)}
    scored = [Split(parts[name], images_of(parts[name])) for name in ("test", "val") if name in parts]
    if not (scored and "train" in parts):
        raise ConeSepError(f"{sheet.name} has no row to {'train' if scored else 'score'} on. {remedy}")

    protocol = replace(PAIR_PROTOCOL if sheet.of_pairs else RECALL_PROTOCOL, note=note)
    dataset = assemble(config, parts["train"], scored, protocol, paths)
    if len(scored) == 2:
        dataset = replace(dataset, evaluation=dataset.evaluation[:1], validation=dataset.evaluation[1])
    images: dict[str | None, int] = {name: index for index, name in enumerate(dataset.images.names)}
    texts = {text: index for index, text in enumerate(dataset.texts)}
    indexed = [(images.get(r.reference, ABSENT), texts.get(r.text, ABSENT), images.get(r.target, ABSENT)) for r in rows]
    return TableDataset(
        **vars(dataset),
        rows=torch.tensor(indexed),
        held_out=torch.tensor([split != "train" for split in splits]),
        sheet=sheet,
        folders=folders,
        spellings=spellings,
        written_texts=[row.text for row in written],
    )


def _one_text_a_row(sheet: Sheet) -> Sheet:
    """Give an image a pair with each of its captions, whether listed in a cell or in numbered columns."""
    lines = []
    rows = []
    padding = 0
    for line, cells in zip(sheet.lines, sheet.cells, strict=True):
        captions = []
        for at in sheet.text_places:
            text = as_written(cells[at]).strip()
            check_text_length(text, f"{sheet.name}, line {line}: the text")
            captions += (sheet.of_pairs and _captions(text)) or [cells[at]]
        filled = [caption for caption in captions if caption.strip()] or [""]  # an image with none keeps its row
        padding += len(captions) - len(filled)
        for caption in filled:
            texts = dict.fromkeys(sheet.text_places, "") | {sheet.places["text"]: caption}
            lines.append(line)
            rows.append([texts.get(at, cell) for at, cell in enumerate(cells)])
    if padding:
        notice(f"{sheet.name}: {padding:,} entries of its lists of captions are left out, since they are empty.")
    return replace(sheet, lines=lines, cells=rows)


def _captions(text: str) -> list[str] | None:
    """Return the captions that a text lists, or None if it is no list."""
    if not CAPTION_LIST.fullmatch(text):
        return None
    try:
        captions = [ast.literal_eval(caption) for caption in re.findall(QUOTED, text)]
        return [each.encode("utf-16", "surrogatepass").decode("utf-16") for each in captions]  # JSON halves an emoji
    except (SyntaxError, ValueError):  # it only looked like a list
        return None


def _folders(sheet: Sheet, home: Path, image_folder: str) -> list[Path]:
    """Find where each row's paths start: in the table's folder, or else in the one subfolder that has the images."""
    at = our_column(sheet.columns, "paths_from")  # audit.csv has it, and is thus a table wherever it is saved
    if at is not None and any(cells[at].strip() for cells in sheet.cells):
        return [home / cells[at].strip() for cells in sheet.cells]
    folder = home / Path(image_folder).expanduser()
    names = sheet.column("target")
    if not any(locate(name, folder)[1] for name in names):
        found = [each for each in sorted(folder.glob("*/")) if any(locate(name, each)[1] for name in names[:SAMPLE])]
        if len(found) != 1:
            choices = " or ".join(Path(image_folder, each.name).as_posix() for each in found[:3]) or "FOLDER"
            remedy = f"Name their folder, as seen from the table's: -p image_folder {choices}"
            raise ConeSepError(f"{sheet.name}: none of its images, such as {names[0][:80]!r}, is in {folder}. {remedy}")
        folder = found[0]
        notice(f"{sheet.name}: its images are taken from {folder}.")
    return [folder] * len(names)


def _refuse_swallowed_rows(sheet: Sheet, folders: list[Path]) -> None:
    """Two stray quotation marks make one cell of all the rows between them, whose images are then found inside it."""
    for line, cells, folder in zip(sheet.lines, sheet.cells, folders, strict=True):
        for cell in (cell for cell in cells if "\n" in cell and set(cell) & set(SEPARATORS)):
            if any(locate(piece.strip(), folder)[1] for piece in re.split(f"[\n{SEPARATORS}]", cell)):
                raise fault(sheet.name, line, f"a stray quotation mark has swallowed the next rows. {QUOTE_REMEDY}")


def _refuse_second_images(sheet: Sheet, folder: Path) -> None:
    """Triplets whose columns have unusual names must never be taken for pairs. A `filename` only describes an image."""
    for at, column in enumerate(sheet.columns):
        is_spare = at not in sheet.places.values() and plain_name(column) != "filename"
        if is_spare and are_images([cells[at] for cells in sheet.cells[:SAMPLE]], folder):
            both = f"{sheet.columns[sheet.places['target']]!r} and {column!r}"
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
            if not found:  # the name of a lost file carries its line into the message and into dropped.csv
                name = f"{name if cell else 'an empty path'} on line {sheet.lines[row]}"
            names[folder, cell] = name
            paths[name] = path
        return names[folder, cell]

    rows = []
    for row, cell in enumerate(sheet.column("text")):
        captions = _captions(cell)
        text = cell if captions is None else joined(captions)
        text = normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")  # texts that look the same are the same
        rows.append(Row(image(row, "target" if sheet.of_pairs else "reference"), text, image(row, "target")))
    return rows, paths


def _merged_labels(sheet: Sheet, column: str, rows: list[Row]) -> dict[str, str]:
    """Give Dog and DOG, or 1 and 1.0, their class's commonest spelling. Single letters may differ by case alone."""
    commonest: dict[str, str] = {}
    spellings = {}
    for text, _ in Counter(row.text for row in rows).most_common():
        plain = re.sub(r"^(-?\d+)\.0+$", r"\1", text.casefold()) if len(text) > 1 else text
        if commonest.setdefault(plain, text) != text:
            spellings[text] = commonest[plain]
    are_labels = plain_name(column) in ("label", "class") or ROWS_PER_LABEL * len(commonest) <= len(rows)
    return spellings if sheet.of_pairs and are_labels else {}


def _marked_split(sheet: Sheet, row: int) -> str:
    split = sheet.cell(row, "split").lower()
    if split not in SPLITS:
        raise fault(sheet.name, sheet.lines[row], f"split is {split[:40]!r}. Write train or val, or remove the column.")
    return SPLITS[split]


def _fixed_share(rows: list[Row], paths: dict[str, Path]) -> list[str]:
    """Hold rows out by a digest of their images, which neither `seed`, their order nor a file's name can move.

    Rows about the same two images go together, or a repeated row would be both trained and scored on.
    """
    content = {name: digest_if_readable(path) or name for name, path in paths.items()}
    pairs = [digest(*sorted([content[row.reference], content[row.target or ""]])) for row in rows]
    different = sorted(set(pairs))
    held = set(different[: math.ceil(HELD_OUT * len(different))])
    return ["val" if pair in held else "train" for pair in pairs]
