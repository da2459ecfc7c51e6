"""Hold what the README, the docs and the lessons say about the stored results to the rule of studies/comparing.py.

python -m benchmarks.statements [FILE ...]

A comparison quotes its gap, and then an invisible comment with the expression that gives the gap for each seed:

    ConeSep scores higher than InfoNCE (+10.8 ± 1.2<!-- lead("conesep", "infonce", "wardrobe", sigma=0.8) -->).

A plain mean is marked in the same way, without the ±. A gap that a benchmark prints, from runs that are not stored, is
given as Gap(MEAN, MARGIN). This command rewrites the numbers from data/results/. It then lists each clause whose words
disagree with its gap, and each comparison of methods that has no gap.
"""

import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jupytext
import nbformat
import pandas as pd

from conesep_course.studies.published import by_seed, published
from conesep_lib.comparing import HIGHER, LOWER, TRIVIAL, UNCLEAR, Gap, gap

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("notebooks/*.py"))]
SETTINGS = {"wardrobe": ("wardrobe", "small"), "shoes": ("shoes", "small"), "siglip": ("shoes", "siglip")}
OF_PAIRS = {"products": ("table", "small"), "wardrobe_pairs": ("wardrobe_pairs", "small")}
MARKED = re.compile(r"(?P<number>[+−-]?\d+(?:\.(?P<digits>\d+))?)(?P<margin> ± [\d.]+)?<!-- (?P<expression>.*?) -->")
WORDS = {
    HIGHER: r"higher|better|more|above|ahead|beats?|leads?|gains?|raises?|improves?|helps?",
    LOWER: r"lower|worse|less|fewer|below|behind|trails?|loses?|costs?|lowers|harms?|hurts?",
    UNCLEAR: UNCLEAR,
    TRIVIAL: TRIVIAL,
}
COMPARING = re.compile(
    r"\b((better|worse|higher|lower) than|beats|outperforms|ahead of|trails|as well as|as good as)\b"
)
METHOD = re.compile(r"\b(conesep\w*|infonce|tme|habit|sprc|small_loss|oracle)\b|`(robust|intent)`", re.IGNORECASE)
NOT_PROSE = re.compile(r"```.*?```|\$\$.*?\$\$|<!-- table: .*?<!-- end -->", re.DOTALL)
SENTENCE_END = re.compile(r"(?<=[.!?])[*”)]*\s+|\s\|\s|\n\s*(?:[-*]|\d+\.) ")


@cache
def stored(study: str) -> pd.DataFrame:
    return published(study, None)


def runs(label: str, setting: str, study: str = "main", measure: str = "score", **columns: Any) -> pd.Series:
    """One value for each seed, averaged over the rows that `columns` allows."""
    dataset, backbone = (SETTINGS | OF_PAIRS)[setting]
    study = f"pairs/{study}" if setting in OF_PAIRS else study
    return by_seed(stored(study), label, measure, dataset=dataset, backbone=backbone, **{"noise": "mixed"} | columns)


def lead(first: str, second: str, setting: str, **which: Any) -> pd.Series:
    return runs(first, setting, **which) - runs(second, setting, **which)


def gap_of(expression: str) -> Gap:
    values = eval(expression, {"runs": runs, "lead": lead, "Gap": Gap})  # from the project's own pages only
    if isinstance(values, Gap):
        return values
    if values.count() < 2:
        raise ValueError(f"data/results/ has fewer than two seeds for {expression}")
    measure = re.search(r'measure="(.*?)"', expression)
    return gap(values, measure[1] if measure else "score")


def with_fresh_numbers(text: str) -> str:
    def fresh(marked: re.Match[str]) -> str:
        found = gap_of(marked["expression"])
        mean = f"{found.mean:z.{len(marked['digits'] or '')}f}".replace("-", "−")
        return f"{found if marked['margin'] else mean}<!-- {marked['expression']} -->"

    return MARKED.sub(fresh, text)


def disagreements(prose: str) -> Iterator[str]:
    """What is wrong with each sentence that says more, or other, than its numbers."""
    for paragraph in NOT_PROSE.sub("", prose).split("\n\n"):
        gaps = iter([gap_of(each["expression"]) for each in MARKED.finditer(paragraph) if each["margin"]])
        plain = MARKED.sub(lambda each: "\0" if each["margin"] else each["number"], paragraph)
        for sentence in (" ".join(each.split()) for each in SENTENCE_END.split(plain)):
            *clauses, rest = sentence.split("\0")
            for clause, found in zip(clauses, gaps, strict=False):
                said = {kind for kind, words in WORDS.items() if re.search(rf"\b({words})\b", clause, re.IGNORECASE)}
                if said != {found.conclusion}:
                    yield f"{found} is {found.conclusion}, but the words say {sorted(said) or 'nothing'}: {clause}"
            excused = "one seed" in " ".join(plain.lower().split()) or "the paper" in sentence.lower()
            if COMPARING.search(rest) and METHOD.search(sentence) and not (excused or sentence.endswith("?")):
                yield f"a comparison with no gap: {sentence}"
            if re.search(r"[+−]\d[\d.]* ± \d", rest):
                yield f"a gap with no expression: {sentence}"


def prose_of(page: Path) -> str:
    if page.suffix == ".md":
        return page.read_text(encoding="utf-8")
    return "\n\n".join(cell.source for cell in jupytext.read(page).cells if cell.cell_type == "markdown")


def refresh(page: Path) -> None:
    """A lesson's saved notebook gets the same numbers, and keeps its outputs."""
    if page.suffix == ".py" and (saved := page.with_suffix(".ipynb")).exists():
        notebook = nbformat.read(saved, 4)
        for cell in notebook.cells:
            cell.source = with_fresh_numbers(cell.source)
        nbformat.write(notebook, saved)
    page.write_text(with_fresh_numbers(page.read_text(encoding="utf-8")), encoding="utf-8")


def main(pages: list[Path]) -> None:
    for page in pages:
        refresh(page)
    if found := [f"{page.name}: {each}" for page in pages for each in disagreements(prose_of(page))]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]] or PAGES)
