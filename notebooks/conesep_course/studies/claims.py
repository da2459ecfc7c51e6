"""The paper's claims, each as a difference that the published tables should show to be above 0."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from conesep_course.studies.plans import ABLATIONS
from conesep_course.studies.published import best_of, by_seed
from conesep_lib.comparing import FAILS, HOLDS, Gap, gap
from conesep_lib.studies.plans import SEEDS
from conesep_lib.studies.tables import rows

RIVALS = ["tme", "habit", "intent", "sprc"]
SETTINGS = {
    ("shoes", "siglip"): "Shoes, SigLIP",
    ("shoes", "small"): "Shoes, small",
    ("wardrobe", "small"): "wardrobe",
}
NEARLY_ORTHOGONAL = 0.1  # our reading of "concentrated around 0", as a mean |cosine|

Claim = tuple[str, str, Gap]  # what is claimed, what is measured, and the result


def by_setting(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Split a table by dataset and backbone."""
    parts = {name: rows(table, dataset=dataset, backbone=backbone) for (dataset, backbone), name in SETTINGS.items()}
    return {name: part for name, part in parts.items() if len(part)}


def claims(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Judge each claim in each setting that can test it."""
    found = []
    for (dataset, backbone), setting in SETTINGS.items():
        main = rows(tables["main"], dataset=dataset, backbone=backbone)
        ablations = rows(tables["ablations"], dataset=dataset, backbone=backbone)
        for claim, measured, result in [*_on_the_main_table(main), *_on_the_parts(ablations)]:
            if pd.notna(result.margin):  # which takes two seeds
                found.append((claim, measured, setting, str(result), result.verdict))
    return pd.DataFrame(found, columns=["the paper's claim", "what we measure", "setting", "95% interval", "verdict"])


def count(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Count the verdicts of `claims` in each setting. A trivial gap is one more that we cannot tell from none."""
    outcomes = verdicts["verdict"].map({HOLDS: "hold", FAILS: "fail"}).fillna("cannot be told")
    counts = pd.crosstab(verdicts["setting"], outcomes, rownames=["setting"])
    return counts.reindex(columns=["hold", "fail", "cannot be told"], fill_value=0).reset_index()


def side_by_side(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Lay out the result of `claims` with a column for each setting."""
    claim = list(verdicts.columns[:2])
    marks = verdicts["verdict"].replace({HOLDS: "**holds**", FAILS: "**fails**"})
    cells = verdicts.assign(cell=marks + ", " + verdicts["95% interval"])
    wide = cells.pivot_table("cell", claim, "setting", aggfunc="first", sort=False)
    order = pd.MultiIndex.from_frame(verdicts[claim].drop_duplicates())
    return wide.reindex(order).fillna("not run").rename_axis(columns=None).reset_index()


def _differences(table: pd.DataFrame, first: str, second: str, measure: str = "score", **wanted: Any) -> pd.Series:
    return by_seed(table, first, measure, **wanted) - by_seed(table, second, measure, **wanted)


def _lead(table: pd.DataFrame, first: str, second: str, measure: str = "score", **wanted: Any) -> Gap:
    return gap(_differences(table, first, second, measure, **wanted), measure)


def _on_the_main_table(main: pd.DataFrame) -> Iterator[Claim]:
    mixed, hard = rows(main, noise="mixed"), rows(main, noise="hard")
    noisy, light, heavy = (rows(mixed, sigma=sigma) for sigma in ((0.2, 0.5, 0.8), 0.2, 0.8))
    yield "ConeSep beats ordinary training under noise", "gap to infonce, σ > 0", _lead(noisy, "conesep", "infonce")
    lead = _lead(mixed, "conesep", best_of(rows(mixed, seed=SEEDS), RIVALS))
    yield "ConeSep beats SPRC, TME, HABIT and INTENT", "gap to the best of them, all σ", lead
    yield "ConeSep beats TME under heavy noise", "gap to tme, σ = 0.8", _lead(heavy, "conesep", "tme")
    yield "ConeSep beats TME under hard noise", "gap to tme, hard noise", _lead(hard, "conesep", "tme")
    widening = gap(_differences(heavy, "conesep", "habit") - _differences(light, "conesep", "habit"))
    yield "ConeSep's gap to HABIT widens with noise", "the gap at σ = 0.8 minus that at σ = 0.2", widening
    drop = gap(by_seed(mixed, "small_loss", "auroc", sigma=0.5) - by_seed(hard, "small_loss", "auroc"), "auroc")
    yield "A small loss misses hard noise", "small_loss's AUROC on mixed noise minus that on hard noise", drop
    drop = gap(by_seed(noisy, "robust", "auroc") - by_seed(noisy, "robust", "hard_auroc"), "auroc")
    yield "The images hide a wrong text", "robust's AUROC on all wrong triplets minus that on wrong texts", drop
    for noise, runs in (("mixed", noisy), ("hard", hard)):
        above_chance = gap(by_seed(runs, "conesep", "auroc") - 0.5, "auroc")
        yield f"Fidelity finds {noise} noise", "its AUROC minus the 0.5 of guessing", above_chance
    yield "GFQ's partition helps", "gap to conesep_random, σ = 0.8", _lead(heavy, "conesep", "conesep_random")
    purer = _lead(heavy, "conesep", "tme", "purity")
    yield "ConeSep's clean set is purer than TME's", "gap in purity, σ = 0.8", purer
    room = gap(NEARLY_ORTHOGONAL - by_seed(light, "conesep", "anchor_cosine"), "anchor_cosine")
    measured = f"{NEARLY_ORTHOGONAL} minus their mean absolute cosine, σ = 0.2"
    yield "The anchor is at a right angle to the query", measured, room
    finer = _lead(light, "conesep", "tme", "Rsubset@1")
    yield "ConeSep follows fine changes better than TME", "gap in Rsubset@1, σ = 0.2", finer


def _on_the_parts(ablations: pd.DataFrame) -> Iterator[Claim]:
    for part in list(ABLATIONS)[1:]:
        yield f"ConeSep needs {part}", "points lost without it, σ = 0.8", _lead(ablations, "conesep", part)
