"""What an audit tells its user: audit.csv, and a summary of it."""

import os

import pandas as pd

from conesep_lib._support.csv_files import write_keeping
from conesep_lib._support.progress import notice
from conesep_lib.audit.doubt import PARTS, Audit
from conesep_lib.audit.review import Review, row_ids
from conesep_lib.datasets.base import ABSENT
from conesep_lib.datasets.files import ImageFiles
from conesep_lib.datasets.sheet import OUR_PREFIX
from conesep_lib.datasets.table import TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment
from conesep_lib.runs import claimed_folder

FIRST_COLUMNS = ("line", "doubt", "suspect")
LAST_COLUMNS = (
    *("problem", "proposal", "odd_picture", "other_decisions"),
    *("decision", "row_id", "written_from", "paths_from"),
)
ODD = 3.0  # the robust deviations by which an odd picture is unlike the others


def findings(result: Audit) -> pd.DataFrame:
    """Return the audit's columns, worst row first, indexed by place in the table. A row that lacks an image is last."""
    dataset = result.table
    scored = dataset.usable.nonzero()[:, 0].tolist()
    no_reference = (dataset.rows[:, 0] == ABSENT) & (not dataset.of_pairs)
    lost = ["reference" if lacking else "target" for lacking in no_reference.tolist()]
    ours = pd.DataFrame({"line": dataset.sheet.lines, "doubt": float("nan"), "suspect": lost})
    ours = ours.assign(problem="missing image", proposal="", odd_picture="")
    ours.loc[scored, "doubt"] = result.doubt.double().round(decimals=4).numpy()
    ours.loc[scored, "problem"] = result.problems
    ours.loc[scored, "suspect"] = [PARTS[part] for part in result.suspect.tolist()]
    ours.loc[ours["problem"] == "", "suspect"] = ""
    repairs = zip(scored, ours["problem"][scored], result.repairs.tolist(), strict=True)
    ours.loc[scored, "proposal"] = [_proposal(dataset, row, problem, *better) for row, problem, better in repairs]
    odd = (result.oddness[result.triplets[:, [0, 2]]] > ODD).tolist()
    names = ("", "reference", "target", "image" if dataset.of_pairs else "both")
    ours.loc[scored, "odd_picture"] = [names[first + 2 * last] for first, last in odd]
    order = [scored[row] for row in result.worst_first.tolist()] + (~dataset.usable).nonzero()[:, 0].tolist()
    return ours.iloc[order]


def _proposal(dataset: TableDataset, row: int, problem: str, text: int, target: int) -> str:
    """Word a repair as the decision that would carry it out."""
    assert isinstance(dataset.images, ImageFiles)
    if problem == "reversed":
        return "exchange"
    if problem in ("says nothing", "text does not fit") and text != ABSENT and dataset.texts[text]:
        return f"text: {dataset.texts[text]}"
    if problem == "wrong target" and target != ABSENT:
        path = dataset.images.paths[target]
        folder = dataset.folders[row]
        return f"target: {os.path.relpath(path, folder) if path.is_relative_to(folder) else path}"
    return ""


def ranked_rows(result: Audit, review: Review | None = None) -> pd.DataFrame:
    """Return the rows of audit.csv."""
    dataset = result.table
    sheet = dataset.sheet
    by_row = {"row_id": row_ids(dataset), "paths_from": list(map(str, dataset.folders))}
    ours = findings(result).join(pd.DataFrame(by_row | (review.sheet_columns() if review else {})))
    theirs = pd.DataFrame(sheet.cells, columns=[_not_ours(column, sheet.columns) for column in sheet.columns])
    last = ours.reindex(columns=LAST_COLUMNS, fill_value="")
    while set(last) & set(sheet.columns):
        last = last.add_prefix(OUR_PREFIX)
    return pd.concat([ours[list(FIRST_COLUMNS)], theirs.loc[ours.index], last], axis=1).reset_index(drop=True)


def _not_ours(column: str, columns: list[str]) -> str:
    if column not in FIRST_COLUMNS:
        return column
    while column in columns:
        column = f"your_{column}"
    return column


def write_audit(experiment: Experiment, result: Audit, review: Review | None = None) -> pd.DataFrame:
    """Write audit.csv in the run folder, and return its rows. An earlier one that differs is kept."""
    if result.dataset.vectors:  # there is nothing to review
        ranked = result.to_frame().iloc[result.worst_first].reset_index()
        with claimed_folder(experiment) as folder:
            write_keeping(folder.path / "audit.csv", ranked)
        return ranked
    review = review or Review(experiment)
    review.refresh()
    ranked = ranked_rows(result, review)
    with claimed_folder(experiment) as folder:
        write_keeping(folder.path / "audit.csv", ranked)
    skipped = int(ranked["doubt"].isna().sum())
    if skipped:
        notice(f"Rows not scored for want of an image: {skipped}. They are at the end of audit.csv, with no doubt.")
    return ranked


def by_column(result: Audit, column: str) -> pd.DataFrame:
    """Group the rows by one of the table's own columns, such as who wrote the text. The worst group is first."""
    sheet = result.table.sheet
    names = [name.strip().lower() for name in sheet.columns]
    if str(column).strip().lower() not in names:
        raise ConeSepError(f"group_by: {sheet.name} has no column {column!r}. It has {', '.join(sheet.columns)}.")
    at = names.index(str(column).strip().lower())
    groups = pd.Series([cells[at].strip() for cells in sheet.cells])[result.dataset.usable.numpy()]
    table = pd.DataFrame({"group": groups, "doubted": result.flagged.numpy(), "problem": result.problems})
    summary = table.groupby("group")["doubted"].agg(rows="size", doubted="sum", share="mean")
    counts = table[table["doubted"]].value_counts(["group", "problem"], sort=True).reset_index()
    summary["usual problem"] = counts.drop_duplicates("group").set_index("group")["problem"]
    # A group's excess over the table's rate is counted in standard errors, so that a tiny group cannot lead by chance.
    excess = (summary["share"] - table["doubted"].mean()) * summary["rows"] ** 0.5
    worst_first = excess.sort_values(ascending=False, kind="stable").index
    return summary.loc[worst_first].fillna("").round(2).rename_axis(sheet.columns[at])
