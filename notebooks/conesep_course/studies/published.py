"""Read the project's own tables of runs, and pick numbers out of them."""

from typing import Any

import pandas as pd

from conesep_lib._support.storage import shipped
from conesep_lib.studies.tables import read_table, rows


def published(study: str, backbone: str | None = "small") -> pd.DataFrame:
    """The project's own runs with this backbone, or with None, with all."""
    table = read_table(shipped("data/results"), study)
    return table if backbone is None else table[table["backbone"] == backbone]


def by_seed(table: pd.DataFrame, label: str, measure: str = "score", **wanted: Any) -> pd.Series:
    """One number for each seed: the mean over the matching rows. A seed that was run in only some is left out."""
    seeds = rows(table, label=label, **wanted).groupby("seed")[measure]
    return seeds.mean()[seeds.size() == seeds.size().max()]


def best_of(table: pd.DataFrame, labels: list[str], **wanted: Any) -> str:
    """The label with the highest mean score."""
    return max(labels, key=lambda label: by_seed(table, label, **wanted).mean())


def markdown(table: pd.DataFrame) -> str:
    lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
