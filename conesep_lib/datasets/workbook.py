"""The rows of an Excel workbook's table. pandas would hide its errors, its formulas and its merged cells."""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser

from conesep_lib.datasets.cells import unusable
from conesep_lib.errors import ConeSepError

ESCAPED_SPACE = re.compile(r"_x000[9A-Da-d]_")  # such as a carriage return; openpyxl leaves these as they are stored
NO_RESULT = "is a formula with no stored result, or with 0. Open the file in a spreadsheet, and save it again."


def read_rows(
    name: str, file: IO[bytes], fit: Callable[[list[str]], int], header_within: int, max_cells: int
) -> Iterator[tuple[int, list[str]]]:
    """Of the sheet whose header fits best. A hidden sheet loses a tie."""
    ranks = {}
    for sheet in load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets:
        sheet.reset_dimensions()  # some programs state them wrongly
        top = ([_text(cell) for cell in row] for row in sheet.iter_rows(max_row=header_within))
        ranks[sheet] = (max(map(fit, top), default=0), sheet.sheet_state == "visible")
    sheet, *rivals = (sheet for sheet in ranks if ranks[sheet] == max(ranks.values()))
    if rivals and ranks[sheet][0]:
        titles = ", ".join(each.title for each in (sheet, *rivals))
        raise ConeSepError(f"{name} has triplets on several sheets: {titles}. Save one as a file of its own.")

    # Only the parser itself gives formulas and merged cells without building every cell of the sheet.
    parser = WorkSheetParser(sheet._get_source(), sheet._shared_strings)
    rows: dict[int, dict[int, str]] = {}  # by row and column, both from 1, without the empty cells
    formulas = {(c["row"], c["column"]): c["value"] for _, row in parser.parse() for c in row if c["data_type"] == "f"}
    width = 0
    for cell in (cell for row in sheet.iter_rows() for cell in row if hasattr(cell, "row")):
        if text := _text(cell, formulas.get((cell.row, cell.column))):
            rows.setdefault(cell.row, {})[cell.column], width = text, max(width, cell.column)
            if cell.row * width > max_cells:
                raise ConeSepError(
                    f"{name} reaches to the cell {get_column_letter(width)}{cell.row}, which is over the limit of "
                    f"{max_cells:,} cells. Delete any stray cell far from the table, or split the table."
                )
    for merged in parser.merged_cells.mergeCell if parser.merged_cells else []:
        _spread(merged, rows, width)
    return ((number, [row.get(column + 1, "") for column in range(width)]) for number, row in rows.items())


def _text(cell: Any, formula: Any = None) -> str:
    if cell.data_type == "e":
        return unusable(str(cell.value), f"is the error {cell.value}. Correct the cell, or delete the row.")
    if formula and cell.data_type == "n" and not cell.value:  # programs that cannot compute store nothing, or 0
        return unusable(str(getattr(formula, "text", formula) if cell.value is None else 0), NO_RESULT)
    if isinstance(cell.value, float) and cell.value.is_integer():
        return str(int(cell.value))
    text = ESCAPED_SPACE.sub(lambda found: unescape(found[0]), "" if cell.value is None else str(cell.value))
    return re.sub(r"\r\n?", "\n", text)


def _spread(merged: Any, rows: dict[int, dict[int, str]], width: int) -> None:
    """A merged cell counts for every row that it spans, but only for its first column."""
    if text := rows.get(merged.min_row, {}).get(merged.min_col):
        beside = unusable("", f"is merged with the cell to its left, in {merged.coord}. Unmerge them.")
        spread = dict.fromkeys(range(merged.min_col, min(merged.max_col, width) + 1), beside) | {merged.min_col: text}
        for number in filter(rows.__contains__, range(merged.min_row, merged.max_row + 1)):
            rows[number] |= spread
