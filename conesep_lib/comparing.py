"""The one rule by which two results are compared.

Take the difference for each seed, and Student's 95% interval around the mean of those. If the interval includes 0, the
gap is within noise. If it does not, but the gap is under 0.5 points (0.02 of an AUROC or a share), the gap is trivial.
Only otherwise is one result higher or lower than the other.
"""

from typing import NamedTuple

import pandas as pd
from scipy import stats

CONFIDENCE = 0.95
SMALLEST_POINTS, SMALLEST_SHARE = 0.5, 0.02
HIGHER, LOWER, TRIVIAL, UNCLEAR = "higher", "lower", "trivial", "within noise"
HOLDS, FAILS = "holds", "does not hold here"


class Gap(NamedTuple):
    """A mean over seeds, and the half-width of its confidence interval."""

    mean: float
    margin: float

    @property
    def smallest(self) -> float:
        """The least gap that matters."""
        return SMALLEST_POINTS

    @property
    def conclusion(self) -> str:
        """One seed has no margin, and so settles nothing."""
        if not abs(self.mean) > self.margin:
            return UNCLEAR
        if abs(self.mean) < self.smallest:
            return TRIVIAL
        return HIGHER if self.mean > 0 else LOWER

    @property
    def verdict(self) -> str:
        """The conclusion on a claim that the gap is above 0."""
        return {HIGHER: HOLDS, LOWER: FAILS}.get(self.conclusion, self.conclusion)

    def __str__(self) -> str:
        digits = 3 if self.smallest == SMALLEST_SHARE else 1
        margin = f" ± {self.margin:.{digits}f}" if pd.notna(self.margin) else ""  # one seed has none
        return f"{self.mean:+z.{digits}f}{margin}".replace("-", "−")


class GapOfShares(Gap):
    smallest = SMALLEST_SHARE


def gap(differences: pd.Series, measure: str = "score") -> Gap:
    """Student's interval, from one difference for each seed. Scores and recalls are in points, and all else shares."""
    differences = differences.dropna()
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(differences) - 1)
    kind = Gap if measure in ("score", "untrained", "rsum") or "@" in measure else GapOfShares
    return kind(float(differences.mean()), float(quantile * differences.sem()))
