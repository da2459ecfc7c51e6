"""Refresh the stored results that the README, the docs and the lessons quote. `make results` calls this.

A quoted gap is followed by an invisible comment, with the expression that gives that gap for each seed:

    ConeSep scores higher than InfoNCE (+10.8 ± 1.2<!-- lead("conesep", "infonce", "wardrobe", sigma=0.8) -->).

A plain mean is marked in the same way, without the ±. Only the numbers are rewritten. When one changes, read its
sentence again.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from conesep_course.studies.published import by_seed, published
from conesep_lib.comparing import Gap, gap

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.py"))]
SETTINGS = {"wardrobe": ("wardrobe", "small"), "shoes": ("shoes", "small"), "siglip": ("shoes", "siglip")}
OF_PAIRS = {"products": ("table", "small"), "ucm": ("karpathy", "siglip"), "ucm small": ("karpathy", "small")}
MARKED = re.compile(r"(?P<number>[+−-]?\d+(?:\.(?P<digits>\d+))?)(?P<margin> ± [\d.]+)?<!-- (?P<expression>.*?) -->")


@cache
def stored(study: str) -> pd.DataFrame:
    return published(study, None)


def runs(
    label: str, setting: str, study: str = "main", measure: str = "score", seeds: int = 3, **columns: Any
) -> pd.Series:
    """Return a value for each of the first `seeds` seeds, averaged over the rows that `columns` allows.

    The number of seeds is always asked for, so that two numbers in one sentence subtract.
    """
    dataset, backbone = (SETTINGS | OF_PAIRS)[setting]
    table = stored(f"pairs/{study}" if setting in OF_PAIRS else study)
    values = by_seed(table, label, measure, dataset=dataset, backbone=backbone, **{"noise": "mixed"} | columns)
    if values.count() < seeds:
        raise ValueError(f"data/results/ has fewer than {seeds} seeds of {label} on {setting} with {columns}")
    return values.iloc[:seeds]


def lead(first: str, second: str, setting: str, **which: Any) -> pd.Series:
    return runs(first, setting, **which) - runs(second, setting, **which)


def gap_of(expression: str) -> Gap:
    values = eval(expression, {"runs": runs, "lead": lead})  # from the project's own pages only
    measure = re.search(r'measure="(.*?)"', expression)
    return gap(values, measure[1] if measure else "score")


def with_fresh_numbers(text: str) -> str:
    def fresh(marked: re.Match[str]) -> str:
        found = gap_of(marked["expression"])
        mean = f"{found.mean:z.{len(marked['digits'] or '')}f}".replace("-", "−")
        return f"{found if marked['margin'] else mean}<!-- {marked['expression']} -->"

    return MARKED.sub(fresh, text)


def refresh(page: Path) -> None:
    """A lesson's saved notebook gets the same numbers, and keeps its outputs."""
    if page.suffix == ".py" and (saved := page.with_suffix(".ipynb")).exists():
        notebook = nbformat.read(saved, 4)
        for cell in notebook.cells:
            cell.source = with_fresh_numbers(cell.source)
        nbformat.write(notebook, saved)
    page.write_text(with_fresh_numbers(page.read_text(encoding="utf-8")), encoding="utf-8")
