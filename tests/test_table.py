"""A user's table reads the same however it was saved, or is refused with its cause and line."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path
from unicodedata import normalize
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from colour_table import chain, prepared  # noqa: F401
from PIL import Image

from conesep_lib import ConeSepError, Config, train
from conesep_lib.audit import Review, audit, prepare_table, write_audit, write_cleaned
from conesep_lib.datasets import formats, load_dataset
from conesep_lib.datasets.corruption import held_out_rows

ROWS = [
    ("img/a.png", "is red; très chic", "img/b.png", "train"),
    ("img/b.png", "NA", "img/café.png", "train"),
    ("img/café.png", "null", "img/a.png", "val"),
    ("img/a.png", 'has a 3" heel, $5 or $9', "img/café.png", "train"),
    ("img/b.png", "007", "img/a.png", "val"),
]
HEADER = ("reference", "text", "target", "split")
PLAIN = "reference,text,target\nimg/a.png,is red,img/b.png\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "img").mkdir()
    for shade, name in enumerate(["a", "b", "café", *range(10)]):
        Image.new("L", (4, 4), shade).save(tmp_path / "img" / f"{name}.png")

    def read(content, name="table.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(Config(dataset="table", data_root=tmp_path / name, **settings))

    return read


def written(rows, separator=",", end="\n"):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if set(cell) & {separator[0], '"', "\n"} else cell

    return "".join(separator.join(map(quoted, row)) + end for row in rows)


def named(dataset, triplets):
    return [(dataset.images.names[r], dataset.texts[t], dataset.images.names[y]) for r, t, y in triplets.tolist()]


def saved(how, **options):
    getattr(pd.DataFrame(ROWS, columns=HEADER), how)(file := io.BytesIO(), index=False, **options)
    return file.getvalue()


def workbook(change=lambda sheet: None, **cells):
    book = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        book.active.append(row)
    for place, value in cells.items():
        book.active[place] = value
    change(book.active)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_result(content, attribute, result):
    """openpyxl stores no result for a formula, so this writes one into the cell B2, as a spreadsheet does."""
    with ZipFile(io.BytesIO(content)) as old, ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            part = old.read(name).decode().replace('<c r="B2">', f'<c r="B2" {attribute}>')
            new.writestr(name, part.replace("<v />", "<v></v>").replace("<v></v>", f"<v>{result}</v>"))
    return file.getvalue()


def with_copy(state):
    def change(sheet):
        copy = sheet.parent.copy_worksheet(sheet)
        copy.sheet_state, copy["B2"] = state, "an older text"
        sheet.parent.move_sheet(copy, -1)
        sheet.parent.active = 1

    return workbook(change)


def parquet(**changes):
    """A change is a function from the usual cell to the stored one."""
    columns = {name: [changes.get(name, str)(row[at]) for row in ROWS] for at, name in enumerate(HEADER)}
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


CLEAN = written([HEADER, *ROWS])
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": written([HEADER, *ROWS], ";"),
    "tabs.tsv": written([HEADER, *ROWS], "\t"),
    "pipes.csv": written([HEADER, *ROWS], "| "),
    "tabs.txt": written([HEADER, *ROWS], "\t"),
    "spaces.csv": written([HEADER, *ROWS], ", "),
    "excel.csv": "\ufeff" + written([HEADER, *ROWS, ("",) * 4], ";", "\r\n"),
    "old_mac.csv": written([HEADER, *ROWS], end="\r"),
    "quoted_header.csv": '"reference";"text";"target";"split"\n' + written(ROWS, ";"),
    "case.csv": written([("Reference", "TEXT ", "Target", "Split"), *ROWS]).replace("train", "Train"),
    "order.csv": written(row[::-1] for row in [HEADER, *ROWS]),
    "extra.csv": written([("", *HEADER, "note"), *(("1", *row, "x") for row in ROWS)]),
    "omitted_last_cells.csv": written([(*HEADER, "note"), *ROWS]),
    "added_last_cells.csv": written([HEADER, *((*row, "") for row in ROWS)]),
    "empty_rows.csv": "\n,,,\n" + CLEAN.replace("\n", "\n\n , ,,\n"),
    "windows_paths.csv": CLEAN.replace("img/", ".\\img\\"),
    "separate_accents.csv": normalize("NFD", CLEAN),
    "no_break_space.csv": CLEAN.replace("is red", "is\xa0red"),
    "sheet.xlsx": saved("to_excel", startrow=2),
    "columns.parquet": saved("to_parquet"),
    "error_elsewhere.xlsx": workbook(E1="ratio", E2="#DIV/0!", E3="=1/2", E9="#DIV/0!", E10="=1/2"),
    "formula.xlsx": with_result(workbook(B2="=LOWER(F1)"), 't="str"', ROWS[0][1]),
    "merged_rows.xlsx": workbook(lambda sheet: [sheet.merge_cells(cells) for cells in ("D2:D3", "A6:A9", "F1:H9")]),
    "hidden_copy.xlsx": with_copy("hidden"),
    "binary.parquet": parquet(text=str.encode, reference=str.encode),
    "binary_captions.parquet": parquet(text=lambda text: [text.encode(), None]),
    "paths_only.parquet": parquet(target=lambda path: {"bytes": None, "path": path}),
    "codec.parquet.gzip": saved("to_parquet", compression="gzip"),
    "packed.parquet.gz": gzip.compress(saved("to_parquet")),
    "packed.csv.gzip": gzip.compress(CLEAN.encode()),
    "records.json": saved("to_json", orient="records"),
    "long_note.csv": written([(*HEADER, "note"), *((*row, "x" * 140_000) for row in ROWS)]),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "array.json": json.dumps(OBJECTS, indent=2),
    "one_line.json": json.dumps(OBJECTS),
    "lines.json": saved("to_json", orient="records", lines=True),
    "array.jsonl": json.dumps(OBJECTS),
    "formatted_far_down.xlsx": workbook(lambda sheet: setattr(sheet["ZZ50000"], "number_format", "0.0")),
    "title.csv": "My shoes, by text and target\n\n" + CLEAN,
    "separator.csv": "sep=;\n" + written([HEADER, *ROWS], ";"),
    "fashioniq.csv": written([("candidate", "caption", "target_image", "split"), *ROWS]).replace(",val", ",validation"),
    "cirr.csv": written([("reference", "caption", "target_hard", "split"), *ROWS]).replace(",val", ",dev"),
    "text_wins.csv": written([("caption", *HEADER), *(("x", *row) for row in ROWS)]),
    "comma_in_header.tsv": "\n".join(
        "\t".join(row) for row in [("price, EUR", *HEADER), *(('"9" ', *r) for r in ROWS)]
    ),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_the_same(read, name):
    dataset = read(FORMS[name], name)
    assert named(dataset, dataset.train) == [row[:3] for row in ROWS if row[3] == "train"]
    assert named(dataset, dataset.evaluation[0].triplets) == [row[:3] for row in ROWS if row[3] == "val"]
    assert named(dataset, dataset.rows) == [row[:3] for row in ROWS]
    assert len(dataset.evaluation[0].gallery) == 3


def test_reading_leaves_the_limit_of_the_csv_module_alone(read):
    usual = csv.field_size_limit(20_000)
    try:
        read(FORMS["long_note.csv"])
        with pytest.raises(ConeSepError, match="no column named"):
            read("a,b\n" * 100)
        assert csv.field_size_limit() == 20_000
    finally:
        csv.field_size_limit(usual)


def test_a_scored_row_is_never_trained_on_even_as_a_copy(read, tmp_path, capsys):
    shutil.copy(tmp_path / "img/a.png", tmp_path / "img/copy.png")
    dataset = read(written([HEADER, *ROWS, ("img/b.png", "007", "img/copy.png", "train")]))
    assert named(dataset, dataset.train) == [row[:3] for row in ROWS if row[3] == "train"]
    assert len(dataset.rows) == 6 and "1 training triplets are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("scored", "problem"),
    [
        ([(0, "x", 1), (2, "x", 3)], "the same text, 'x'"),
        ([(0, "x", 1), (2, "y", 1)], "the same image, 'img/1.png'"),
        ([(0, "x", 1), (1, "y", 0)], "every image that they rank is a right answer"),
        ([(0, "x", 0), (1, "y", 1), (2, "z", 2)], "their own reference"),
    ],
)
def test_triplets_that_cannot_tell_models_apart_are_read_but_not_scored(read, scored, problem):
    rows = [(f"img/{reference}.png", text, f"img/{target}.png", "val") for reference, text, target in scored]
    dataset = read(written([HEADER, ROWS[0], *rows]))
    with pytest.raises(ConeSepError, match=f"cannot tell one model from another.*{problem}"):
        dataset.check_evaluation()


def test_a_merge_of_a_whole_sheet_costs_no_memory(read):
    content = workbook(lambda sheet: sheet.merged_cells.add("A9:XFD1048576"))
    assert read(content, "table.xlsx").fingerprint == read(CLEAN).fingerprint


def test_absolute_paths_name_the_same_images(read, tmp_path):
    assert read(CLEAN.replace("img/a", f"{tmp_path}/img/a", 1)).fingerprint == read(CLEAN).fingerprint


def test_lines_are_those_of_the_file(read):
    dataset = read("\n" + PLAIN + '\n,,\nimg/b.png,"one, two\r\n\r\nthree",img/0.png\nimg/1.png,,img/2.png')
    assert dataset.sheet.lines == [3, 6, 9]
    assert dataset.sheet.column("text") == ["is red", "one, two\n\nthree", ""]


def test_a_row_is_numbered_as_its_user_sees_it(read):
    first = {
        "sheet.xlsx": [4, 5],
        "columns.parquet": [1, 2],
        "array.json": [1, 2],
        "lines.jsonl": [1, 3],
        "one_line.json": [1, 2],
        "title.csv": [4, 5],
    }
    assert {name: read(FORMS[name], name).sheet.lines[:2] for name in first} == first


def test_an_encoding_and_other_column_names_can_be_given(read):
    for encoding in ("cp1252", "utf-16"):
        assert read(CLEAN.encode(encoding), encoding=encoding).fingerprint == read(CLEAN).fingerprint
    renamed = written([("von", "Änderung", "nach", "split"), *ROWS])
    assert read(renamed, columns="von, Änderung, nach").fingerprint == read(CLEAN).fingerprint
    for settings, message in (
        ({"encoding": "ansi-x"}, "not one that Python knows"),
        ({"columns": "a,b,c,d"}, "three names"),
    ):
        with pytest.raises(ConeSepError, match=message):
            read(CLEAN, **settings)


CAPTIONS = ["is red.", "it's long 👗"]


@pytest.mark.parametrize("form", [list, repr, json.dumps, lambda captions: str(np.array(captions))])
@pytest.mark.parametrize("absent", [[], [None]])
def test_a_list_of_captions_is_joined(read, form, absent):
    objects = [OBJECTS[0] | {"text": form(CAPTIONS + absent)}, OBJECTS[2] | {"text": "[sic] a text"}]
    assert read(json.dumps(objects), "table.json").texts == ["is red and it's long 👗", "[sic] a text"]


@pytest.mark.parametrize("name", ["sheet.xlsx", "columns.parquet", "packed.csv.gz", "array.json"])
def test_a_file_cut_short_is_refused(read, name):
    with pytest.raises(ConeSepError, match="could not read|cut short"):
        read(FORMS[name][:-9], name)


@pytest.mark.parametrize("name", ["big.csv.gz", "big.parquet", "big.xlsx"])
def test_the_limit_holds_for_the_unpacked_content(read, name, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 50_000)
    table = pd.DataFrame([("a", "x" * 300, "b")] * 700, columns=HEADER[:3])
    getattr(table, {"gz": "to_csv", "xlsx": "to_excel"}.get(name.split(".")[-1], "to_parquet"))(tmp_path / name)
    assert (tmp_path / name).stat().st_size < 50_000
    with pytest.raises(ConeSepError, match="over the limit"):
        read((tmp_path / name).read_bytes(), name)


def test_copies_of_a_pair_fall_on_one_side(read, tmp_path):
    shutil.copytree(tmp_path / "img", tmp_path / "again")
    rows = [
        (f"{at}/{a}.png", f"{a} to {b}", f"{at}/{b}.png")
        for at in ("img", "again")
        for a in range(10)
        for b in range(a)
    ]
    first, second = read(written([HEADER[:3], *rows])).held_out.chunk(2)
    assert first.equal(second) and first.sum() == 9


def test_a_repeated_row_is_never_both_tuned_on_and_trained_on(read, tmp_path):
    shutil.copytree(tmp_path / "img", tmp_path / "again")
    changes = [(a, b) for a in range(10) for b in range(a)]
    rows = [(f"{at}/{a}.png", "x", f"{at}/{b}.png", "train") for at in ("img", "again") for a, b in changes]
    first, second = held_out_rows(read(written([HEADER, *rows, ROWS[2]])), 0.2).chunk(2)
    assert first.equal(second) and first.sum() == 9


def test_json_values_become_text(read):
    first = {"reference": "img/a.png", "text": None, "target": "img/b.png", "tags": ["é"]}
    second = {"Target": "img/0.png", "Text": 12, "Reference": "img/a.png"}
    table = read(f"{json.dumps(first)}\n\n{json.dumps(second)}\n", "table.jsonl").sheet
    assert (table.columns, table.lines) == (["reference", "text", "target", "tags"], [1, 3])
    assert table.cells == [["img/a.png", "", "img/b.png", '["é"]'], ["img/a.png", "12", "img/0.png", ""]]


REFUSED = {
    "two names": ("reference,caption,instruction,target\na,b,c,d\n", "'caption' and 'instruction'.*-p columns"),
    "no header": ("img/a.png,is red,img/b.png\n", "line 1: .*has no header"),
    "colons": (PLAIN.replace(",", ":"), "line 1: .*commas, semicolons, tabs or pipes"),
    "absent column": ("reference,change,target\na,b,c\n", "line 1: there is no column named text among"),
    "repeated column": ("reference,text,Text,target\na,b,c,d\n", "line 1: more than one column is named text"),
    "latin-1": (
        (PLAIN + "\nimg/a.png,très,img/b.png").encode("cp1252"),
        "line 4: this is not UTF-8.*-p encoding cp1252",
    ),
    "utf-16": (PLAIN.encode("utf-16"), "line 1: this is not UTF-8"),
    "unmarked utf-16": (PLAIN.encode("utf-16-le"), "line 1: .*not UTF-8"),
    "too many": (PLAIN + "img/a.png,red, not blue,img/b.png\n", "line 3: .*3 fields, and this row has 4"),
    "too many in all": ("reference,text,target\n1,img/a.png,red,img/b.png\n", "line 2: .*this row has 4"),
    "too few": (PLAIN + "img/a.png,img/b.png\n", "line 3: .*this row has 2"),
    "text lost to a note": ("reference,target,text,note\nimg/a.png,img/b.png,seen\n", "line 2: .*this row has 3"),
    "text cut short": ("reference,target,text,note\nimg/a.png,img/b.png,red, not blue,\n", "line 2: .*row has 5"),
    "open quote": (PLAIN + 'img/a.png,"is red,img/b.png\nimg/b.png,x,img/a.png\n', "line 3: a quotation mark"),
    "swallowed row": (PLAIN + 'img/a.png,"red,img/b.png\nimg/b.png,is 3",img/a.png\n', "line 3: .*swallowed"),
    "long text": (PLAIN + f"img/a.png,{'x' * 10_001},img/b.png\n", "line 3: the text has 10,001 characters"),
    "huge text": (PLAIN + f"img/a.png,{'x' * 200_000},img/b.png\n", "line 3: the text has 200,000 characters"),
    "late latin-1": ((PLAIN + ",,\n" * 9000 + "très").encode("cp1252"), "line 9003: this is not UTF-8"),
    "no texts": (written([HEADER, *((r, " ", y, split) for r, _, y, split in ROWS)]), "every text .* 'text' is empty"),
    "long path": (CLEAN + f"{'x' * 30_000},x,img/a.png,val\n", r"^.{,200}x on line 7 .{,200}$"),
    "other split": (CLEAN.replace("val", "spare"), "line 4: split is 'spare'"),
    "no val": (CLEAN.replace("val", "train"), "no row to score on"),
    "no change": (written([HEADER, *((r, t, r, split) for r, t, _, split in ROWS)]), "no change to learn"),
    "one row": (PLAIN, "no row to train on"),
    "missing image": (CLEAN + "img/a.png,x,img/z.png,val\n", r"img/z.png on line 7 \(missing\).*missing_images skip"),
    "empty path": (CLEAN + ",x,img/a.png,val\n", r"an empty path on line 7 \(missing\)"),
    "header alone": ("reference,text,target\n", "has no rows"),
    "empty": ("", "has no rows"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_doubtful_table_is_refused_with_its_cause(read, case):
    content, message = REFUSED[case]
    with pytest.raises(ConeSepError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"reference": "a", "text": "b", "target": "c",}', "not valid JSON"),
        ('{"reference": "a", "text": "\\ud83d", "target": "c"}', "half an escaped character"),
        ('"a"', "not a JSON object"),
        ('{"reference": "a", "target": "c"}', "no column named text"),
        ('{"reference": "a", "text": "b", "text": "d", "target": "c"}', "more than one column"),
    ],
)
def test_a_doubtful_json_line_is_refused(read, line, message):
    with pytest.raises(ConeSepError, match=f"line 2: .*{message}"):
        read("\n" + line, "table.jsonl")


def test_a_folder_or_a_vast_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ConeSepError, match="Name the table itself"):
        load_dataset(Config(dataset="table", data_root=tmp_path))
    monkeypatch.setattr(formats, "MAX_BYTES", 10)
    with pytest.raises(ConeSepError, match="over the limit"):
        read(CLEAN)


def test_skipped_rows_keep_their_place(read):
    dataset = read(written([HEADER, ("img/z.png", "lost", "img/a.png", "train"), *ROWS]), missing_images="skip")
    assert dataset.usable.tolist() == [False] + [True] * len(ROWS)
    assert dataset.dropped == {"img/z.png on line 2": "missing"}
    assert "not comparable" in str(dataset.protocol)


def test_the_held_out_share_ignores_seed_and_order_and_keeps_a_pair_together(read):
    rows = [(f"img/{a}.png", f"{a} to {b}", f"img/{b}.png") for a in range(10) for b in range(10) if a != b]
    datasets = [read(written([HEADER[:3], *rows])), read(written([HEADER[:3], *rows[::-1]]), seed=5)]
    first, second = (set(named(dataset, dataset.evaluation[0].triplets)) for dataset in datasets)
    assert first == second
    assert len(first) == 18 and len(datasets[0].train) == 72
    assert {(r, y) for r, _, y in first} == {(y, r) for r, _, y in first}


REFUSED_FILES = {
    "error.xlsx": (workbook(B3="#N/A"), "line 3: the text is the error #N/A"),
    "formula.xlsx": (workbook(C4="=A2"), "line 4: the target is a formula with no stored result"),
    "placeholder.xlsx": (with_result(workbook(B2="=LOWER(F1)"), "", 0), "line 2: the text is a formula"),
    "merged.xlsx": (workbook(lambda sheet: sheet.merge_cells("A3:B3")), "line 3: the text is merged .* A3:B3"),
    "stray.xlsx": (workbook(XFD1048576="x"), "reaches to the cell XFD1048576"),
    "copy.xlsx": (with_copy("visible"), "several sheets"),
    "latin.parquet": (parquet(text=lambda text: text.encode("cp1252")), "line 1: the text holds .*stray bytes"),
    "nul.parquet": (parquet(text=lambda text: text.encode("utf-16-le")[:4]), "line 1: the text holds a NUL"),
    "nul_listed.parquet": (parquet(text=lambda text: [text + "\0"]), "line 1: the text holds a NUL"),
    "first_lacks.json": (json.dumps([{"reference": "a", "target": "b"}, *OBJECTS]), "line 1: this object lacks"),
    "last_lacks.json": (json.dumps([*OBJECTS, {"reference": "a", "target": "b"}]), "line 6: this object lacks"),
    "broken.json": (json.dumps(OBJECTS, indent=2).replace('"NA"', "NA"), "line 10: this is not valid JSON"),
    "half_emoji.json": (json.dumps([*OBJECTS, OBJECTS[0] | {"text": "\ud83d"}]), "line 6: .*half an escaped"),
    "arrays.json": (json.dumps([HEADER, *ROWS]), 'line 1: this is not a JSON object.*"records"'),
    "nested.parquet": (parquet(text=lambda text: [{"raw": text}]), "line 1: the text holds nested values"),
    "damaged.parquet": (parquet(target=lambda _: {"bytes": b"x" * 9000, "path": None}), r"^.{,200}\(not an image\)"),
    "misnamed.parquet.gz": (saved("to_parquet", compression="gzip"), "Not a gzipped file.*its name fits its format"),
    "table.feather": (b"ARROW1\0\0", ".feather files are not read"),
    "table.csv.zst": (b"\0", ".zst files are not read"),
    **{
        f"{orient}.json": (pd.DataFrame(ROWS, columns=HEADER).to_json(orient=orient), 'whole columns.*"records"')
        for orient in ("columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_a_doubtful_file_of_another_format_is_refused_with_its_cause(read, name):
    content, message = REFUSED_FILES[name]
    with pytest.raises(ConeSepError, match=message):
        read(content, name)


def test_a_workbooks_cells_read_as_a_spreadsheet_shows_them(read):
    cells = {"B2": "is red_x000D_\nand long", "E1": "note", "E2": "#DIV/0!", "E3": 2.0, "E4": "a_x1200_b", "E5": "=1/2"}
    sheet = read(workbook(lambda sheet: sheet.merge_cells("B2:B3"), **cells), "table.xlsx").sheet
    assert sheet.column("text")[:3] == ["is red\nand long", "is red\nand long", "null"]
    assert [row[4] for row in sheet.cells] == ["#DIV/0!", "2", "a_x1200_b", "=1/2", ""]


def test_pandas_row_labels_are_no_column_unless_they_have_a_name(read):
    table = pd.DataFrame(ROWS, columns=HEADER, index=[7, 3, 9, 4, 0])
    assert read(table.to_parquet(), "table.parquet").sheet.columns == list(HEADER)
    assert read(table.set_index("target").to_parquet(), "table.parquet").fingerprint == read(CLEAN).fingerprint


@pytest.mark.parametrize("name", ["clean.csv", "tabs.tsv", "array.json", "columns.parquet", "sheet.xlsx"])
@pytest.mark.parametrize(("limit", "enough"), [("MAX_ROWS", 5), ("MAX_CELLS", 32)])
def test_too_many_rows_or_cells_are_refused(read, name, limit, enough, monkeypatch):
    monkeypatch.setattr(formats, limit, enough)
    assert len(read(FORMS[name], name).rows) == 5
    monkeypatch.setattr(formats, limit, enough // 2)
    with pytest.raises(ConeSepError, match="over the limit"):
        read(FORMS[name], name)


def inside(folder, name=str):
    return lambda path: {"bytes": (folder / path).read_bytes(), "path": name(path)}


@pytest.mark.parametrize("name", [str, lambda path: None, lambda path: "same.png", lambda path: f"../../{path}"])
def test_images_inside_parquet_read_as_their_files_do(read, name, tmp_path, monkeypatch):
    expected, content = (
        read(CLEAN).fingerprint,
        parquet(reference=inside(tmp_path, name), target=inside(tmp_path, name)),
    )
    monkeypatch.setattr(formats, "MAX_BYTES", len(content) - 1)  # which does not count images
    paths = [path.resolve() for path in read(content, "table.parquet").images.paths]
    assert {(path.parent, path.suffix) for path in paths} == {(tmp_path / "runs/images/table", ".png")}
    paths[0].unlink()
    paths[1].write_bytes(paths[2].read_bytes())
    assert read(content, "table.parquet").fingerprint == expected


def test_images_inside_parquet_are_audited_cleaned_and_moved(prepared, tmp_path, monkeypatch):
    (project := tmp_path / "project/data").mkdir(parents=True)
    monkeypatch.delenv("CONESEP_RUNS")
    monkeypatch.chdir(project.parent)
    image = inside(tmp_path)
    rows = [{"reference": image(first), "text": text, "target": image(last)} for first, text, last in chain(24)]
    pq.write_table(pa.Table.from_pylist(rows), "data/train.parquet")
    experiment = prepare_table(data_root="data/train.parquet", backbone="small", epochs=1, run_dir="runs/mine")
    review, sheet = Review(experiment), experiment.dataset.sheet
    ranked = write_audit(experiment, audit(experiment, folds=2), review)
    assert ranked["target"].str.fullmatch(r"\.\./runs/images/train/\d+-\w{16}\.png").all()
    assert train(experiment).finished and list(project.iterdir()) == [project / "train.parquet"]
    review.decide({1: "drop", 2: f"target: {sheet.cell(9, 'target')}"})
    write_cleaned(review, "cleaned.csv")

    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "deeper").mkdir()
    cleaned = load_dataset(Config(dataset="table", data_root=Path("project").rename("deeper/moved") / "cleaned.csv"))
    targets = [cleaned.images.paths[target].read_bytes() for target in cleaned.rows[:, 2]]
    assert targets == [row["target"]["bytes"] for row in [rows[9], *rows[2:]]]
