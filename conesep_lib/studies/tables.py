"""A folder of tables, one for each study with a row for each run, and the means, gaps and LaTeX drawn from them."""

from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from conesep_lib._support.csv_files import as_written, write_csv
from conesep_lib._support.storage import replacing
from conesep_lib.comparing import gap
from conesep_lib.errors import ConeSepError

FORMAT = 2  # rows of format 1 have no digest but `run`, so they are kept and never compared with new ones
CELL = ["label", "noise", "sigma"]  # the runs behind one mean share these
SLOT = ["dataset", "backbone", *CELL, "seed"]  # a published table has one row for each of these
NEEDED = ["format", *SLOT, "run", "score"]
TEXT = ("variant", "data", "setup", "method_code", "composer_code", "run")  # a digest can look like a number

IN_LATEX = {"σ": r"$\sigma$", "±": r"$\pm$", "\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", '"': ""}
IN_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"${sign}$" for sign in "<>|"} | {"[": "{[}", "*": "{*}"}


def read_table(folder: Path, study: str) -> pd.DataFrame:
    """Read every stored row of a study. The table is empty if the study has not been run."""
    path = folder / f"{study}.csv"
    if not path.exists():
        return pd.DataFrame(columns=NEEDED)
    remedy = "Restore it, or move it away to measure afresh."
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(TEXT, str)).dropna(how="all")
    except (OSError, ValueError) as error:
        raise ConeSepError(f"Could not read {path}: {error}. {remedy}") from None
    if missing := [name for name in NEEDED if name not in table]:
        raise ConeSepError(f"{path} lacks the columns {', '.join(missing)}. It must stay separated by commas. {remedy}")
    if not table["format"].isin((1, FORMAT)).all():
        raise ConeSepError(f"{path} has a row whose format is not 1 or {FORMAT}, which this version reads.")
    for name in ("sigma", "seed", "score"):
        if pd.to_numeric(table[name], errors="coerce").isna().any():
            raise ConeSepError(f"{path} has a {name} that is not a number. {remedy}")
    return table.map(lambda cell: as_written(cell) if isinstance(cell, str) else cell)


def add_rows(folder: Path, study: str, added: list[dict[str, Any]], publish: bool = False) -> None:
    """Put rows at the end of a study's table. Only published ones take the place of other runs in their slots."""
    with FileLock(folder / ".lock"):  # several commands may share the folder
        table = pd.DataFrame([*read_table(folder, study).to_dict("records"), *added])
        if publish:
            table = table.drop_duplicates(SLOT, keep="last").sort_values(SLOT)
        write_csv(folder / f"{study}.csv", table.drop_duplicates(["label", "run", "setup"], keep="last"))


def rows(table: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """Return the rows with these values. A tuple allows any of its own."""
    for column, value in wanted.items():
        table = table[table[column].isin(value if isinstance(value, tuple) else (value,))]
    return table


def comparable(stored: pd.DataFrame, latest: pd.DataFrame) -> pd.DataFrame:
    """Return a command's rows, with the stored ones that have the same setup and any of the same seeds.

    Where a user's method or network has had several versions, only the one that was run last is taken.
    """
    table = pd.DataFrame([*stored.to_dict("records"), *latest.to_dict("records")])
    table = rows(table, setup=tuple(latest["setup"]))
    names = table.reindex(columns=["method", "variant", "composer"]).astype(object).fillna("")
    last_method = table["method_code"].groupby([names["method"], names["variant"]]).transform("last")
    last_composer = table["composer_code"].groupby(names["composer"]).transform("last")
    table = table[(table["method_code"] == last_method) & (table["composer_code"] == last_composer)]
    return rows(table, seed=tuple(latest["seed"])).drop_duplicates(SLOT, keep="last")


def summary(table: pd.DataFrame, measure: str = "score", digits: int = 1) -> pd.DataFrame:
    """Give the mean ± standard deviation for each label and noise, over the seeds that all of a column's rows share."""

    def spread(values: pd.Series) -> str:
        deviation = f" ± {values.std():.{digits}f}" if values.count() > 1 else ""
        return f"{values.mean():.{digits}f}{deviation}" if values.count() else ""

    columns = {}
    for name, runs in _by_noise(table).items():
        by_seed = runs.pivot(index="seed", columns="label", values=measure)
        measured = by_seed.dropna(axis="columns", how="all")  # a label may lack a measure, such as purity
        shared = by_seed.loc[measured.dropna().index]
        columns[name] = {label: spread(values) for label, values in shared.items()}
    return pd.DataFrame(columns).fillna("").sort_index()


def gaps_to(table: pd.DataFrame, baseline: str, measure: str = "score") -> pd.DataFrame:
    """Give each label's lead over the baseline on the seeds that the two share, laid out as `summary` is."""
    columns: dict[str, dict[str, str]] = {}
    for name, runs in _by_noise(table).items():
        theirs = rows(runs, label=baseline).set_index("seed")[measure]
        for label, ours in runs[runs["label"] != baseline].groupby("label"):
            found = gap(ours.set_index("seed")[measure] - theirs, measure)
            cell = f"{found}, {found.conclusion}" if pd.notna(found.margin) else "needs two shared seeds"
            columns.setdefault(name, {})[label] = cell
    return pd.DataFrame(columns).fillna("")


def noise_name(noise: str, sigma: float) -> str:
    return f"σ = {sigma:g}" if noise == "mixed" else f"{noise}, σ = {sigma:g}"


def _by_noise(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split a table into the columns of a summary, with mixed noise first."""
    if table.duplicated([*CELL, "seed"]).any() or ("data" in table and table["data"].nunique() > 1):
        raise ConeSepError("These rows were measured on different data, settings or code. Choose those of one setup.")
    groups = sorted(table.groupby(["noise", "sigma"]), key=lambda group: group[0][0] != "mixed")
    return {noise_name(noise, sigma): runs for (noise, sigma), runs in groups}


def write_latex(path: Path, table: pd.DataFrame) -> None:
    """Write the field's layout: a block of rows for each noise, every recall, and each column's best mean in bold."""
    table = table.dropna(axis="columns", how="all")
    recalls = [name for name in table if "@" in name]
    total = "rsum" if "rsum" in table else "score"
    lines = [_line(["noise", "method", *recalls, total.replace("rsum", "rSum")])]
    for noise, runs in _by_noise(table).items():
        by_label = runs.groupby("label")
        means = by_label[[*recalls, total]].mean().round(1)
        deviations = by_label[total].std()
        competing = ~by_label["is_told_the_truth"].any()
        lines.append(r"\hline")
        for place, (label, row) in enumerate(means.iterrows()):
            bold = (row == means[competing].max()) & competing[label]
            cells = [rf"\textbf{{{mean:.1f}}}" if bold[name] else f"{mean:.1f}" for name, mean in row.items()]
            if pd.notna(deviations[label]):
                cells[-1] += rf" $\pm$ {deviations[label]:.1f}"
            lines.append(_line([_escaped(noise if place == 0 else ""), _escaped(label), *cells]))
    dataset, backbone = table.iloc[0][["dataset", "backbone"]]
    seeds = ", ".join(map(str, sorted(table["seed"].unique())))
    caption = f"Recall on {dataset} with the backbone {backbone}: means over seeds {seeds}, ± deviation."
    document = [r"\documentclass{article}", r"\begin{document}", r"\begin{table}", r"\centering\scriptsize"]
    document += [rf"\caption{{{_escaped(caption)}}}", rf"\begin{{tabular}}{{ll{'c' * (len(recalls) + 1)}}}"]
    document += [r"\hline", *lines, r"\hline", r"\end{tabular}", r"\end{table}", r"\end{document}"]
    with replacing(path) as scratch:
        scratch.write_text("\n".join(document) + "\n", encoding="utf-8")


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    """pdfLaTeX stops at letters beyond Latin, so those are written as their code points."""
    return "".join(IN_LATEX.get(sign, sign if sign.isascii() else f"U+{ord(sign):04X}") for sign in text)
