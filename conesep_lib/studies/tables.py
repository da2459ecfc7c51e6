"""A folder of tidy tables: one for each study, with a row for each run."""

from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from conesep_lib._support.csv_files import write_csv
from conesep_lib._support.storage import replacing
from conesep_lib.comparing import gap
from conesep_lib.errors import ConeSepError

FORMAT = 1
SLOT = ["dataset", "backbone", "label", "noise", "sigma", "seed"]  # a table has one row for each of these


def read_table(folder: Path, study: str) -> pd.DataFrame:
    """Empty if the study has not been run."""
    path = folder / f"{study}.csv"
    if not path.exists():
        return pd.DataFrame(columns=["format", *SLOT, "run", "score"])
    try:
        table = pd.read_csv(path, dtype={"run": str, "variant": str}).dropna(how="all")
    except (OSError, ValueError) as error:
        raise ConeSepError(f"Could not read {path}: {error}. Restore it, or move it away to measure afresh.") from None
    if missing := [name for name in ("format", *SLOT, "run", "score") if name not in table]:
        raise ConeSepError(
            f"{path} is not a study's table: it lacks the columns {', '.join(missing)}. It must stay separated by "
            "commas. Restore it, or choose another folder."
        )
    if not table["format"].eq(FORMAT).all():
        raise ConeSepError(f"{path} has a row whose format is not {FORMAT}, the one that this version reads.")
    for name in ("sigma", "seed", "score"):
        if pd.to_numeric(table[name], errors="coerce").isna().any():
            raise ConeSepError(f"{path} has a {name} that is not a number. Restore it, or move it away to start anew.")
    return table


def add_rows(folder: Path, study: str, rows: list[dict[str, Any]]) -> None:
    """Each takes the place of an older row in its slot. Several commands may share the folder."""
    with FileLock(folder / ".lock"):
        table = pd.DataFrame([*read_table(folder, study).to_dict("records"), *rows])
        table = table.drop_duplicates(SLOT, keep="last").sort_values(SLOT)
        write_csv(folder / f"{study}.csv", table)


def rows(table: pd.DataFrame, **wanted: Any) -> pd.DataFrame:
    """Those with these values. A tuple allows any of its own."""
    for column, value in wanted.items():
        table = table[table[column].isin(value if isinstance(value, tuple) else (value,))]
    return table


def summary(table: pd.DataFrame, measure: str = "score", digits: int = 1) -> pd.DataFrame:
    """Mean ± standard deviation over seeds, with a row for each label and a column for each noise."""

    def spread(values: pd.Series) -> str:
        deviation = f" ± {values.std():.{digits}f}" if values.count() > 1 else ""
        return f"{values.mean():.{digits}f}{deviation}" if values.count() else ""

    ordered = table.assign(other=table["noise"] != "mixed").sort_values(["other", "noise", "sigma"])
    noise = [noise_name(*pair) for pair in zip(ordered["noise"], ordered["sigma"], strict=True)]
    cells = ordered.assign(noise=noise).groupby(["label", "noise"])[measure].agg(spread).unstack(fill_value="")
    return cells[list(dict.fromkeys(noise))].rename_axis(index=None, columns=None)


def gaps_to(baseline: pd.DataFrame, table: pd.DataFrame, measure: str = "score") -> pd.DataFrame:
    """Each label's lead over the runs in `baseline`, with its conclusion, laid out as `summary` is."""
    cells: dict[str, dict[str, str]] = {}
    for (label, noise, sigma), runs in table.groupby(["label", "noise", "sigma"]):
        theirs = rows(baseline, noise=noise, sigma=sigma).set_index("seed")[measure]
        found = gap(runs.set_index("seed")[measure] - theirs, measure)
        cell = f"{found}, {found.conclusion}" if pd.notna(found.margin) else "needs two shared seeds"
        cells.setdefault(noise_name(noise, sigma), {})[label] = cell
    return pd.DataFrame(cells).fillna("")


def noise_name(noise: str, sigma: float) -> str:
    return f"{'' if noise == 'mixed' else f'{noise}, '}σ = {sigma:g}"


SPELT = {"σ": r"$\sigma$", "±": r"$\pm$", "\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", '"': "''"}
SPELT |= {sign: f"\\{sign}" for sign in "&%$#_{}"} | {sign: f"${sign}$" for sign in "<>|"} | {"[": "{[}", "*": "{*}"}


def write_latex(path: Path, runs: pd.DataFrame) -> None:
    """The field's layout: a block of rows for each noise, every recall, and each column's best mean in bold."""
    runs, first = runs.dropna(axis=1, how="all"), runs.iloc[0]
    recalls, total = [name for name in runs if "@" in name], "rsum" if "rsum" in runs else "score"
    header, body = _line(["noise", "method", *recalls, total.replace("rsum", "rSum")]), []
    for (noise, sigma), block in runs.groupby(["noise", "sigma"], sort=False):
        by_label = block.groupby("label", sort=False)
        means, deviations = by_label[[*recalls, total]].mean().round(1), by_label[total].std()
        told = by_label["method"].first() == "oracle"  # it is told the answers, so it is never the best
        best = means[~told].max()
        body.append(r"\hline")
        for place, (label, row) in enumerate(means.iterrows()):
            bold = (row == best) & (not told[label])
            cells = [rf"\textbf{{{mean:.1f}}}" if bold[name] else f"{mean:.1f}" for name, mean in row.items()]
            cells[-1] += rf" $\pm$ {deviations[label]:.1f}" if pd.notna(deviations[label]) else ""
            body.append(_line([_escaped("" if place else noise_name(noise, sigma)), _escaped(label), *cells]))
    seeds = ", ".join(map(str, sorted(runs["seed"].unique())))
    caption = (
        f"Recall on {first['dataset']} with the backbone {first['backbone']}: means over seeds {seeds}, ± deviation."
    )
    lines = [
        *(r"\documentclass{article}", r"\begin{document}", r"\begin{table}", r"\centering\scriptsize"),
        rf"\caption{{{_escaped(caption)}}}",
        *(rf"\begin{{tabular}}{{ll{'c' * (len(recalls) + 1)}}}", r"\hline", header, *body, r"\hline"),
        *(r"\end{tabular}", r"\end{table}", r"\end{document}"),
    ]
    with replacing(path) as scratch:
        scratch.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escaped(text: str) -> str:
    """pdfLaTeX stops at letters beyond Latin, so those are written as their code points."""
    return "".join(SPELT.get(sign, sign if sign.isascii() else f"U+{ord(sign):04X}") for sign in text)
