"""Remake, from data/results/, the README's figures, the tables in it and in the docs, and every quoted result.

python -m benchmarks.publish
"""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import statements
from conesep_course.plots import study_plots
from conesep_course.plots.overview import method_figure
from conesep_course.plots.pictures import triplet_figure
from conesep_course.plots.style import KIND_COLOURS, as_png
from conesep_course.studies.claims import by_setting
from conesep_course.studies.plans import STUDIES
from conesep_course.studies.published import markdown, published
from conesep_course.studies.ucm import ucm_table
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.studies.plans import SEEDS
from conesep_lib.studies.tables import rows, summary

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "pairs.md")
FIGURE = ROOT / "figures" / "headline.png"
BLOCK = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
EXAMPLE, OTHER_TEXT = 41, 4  # rows of wardrobe, for the first figure
HEADLINE = ["untrained", "infonce", "infonce_early", "robust", "tme", "conesep", "conesep_plus"]
ON_TRIPLETS = ["untrained", *study_plots.METHODS, "image_only", "text_only"]
ON_PAIRS = ["infonce", "infonce_early", "ncr", *study_plots.METHODS[2:]]
HEADINGS = {"choices": "change", "plus": "without"}
STARTS = {
    "": "aligned",
    ", from the plain sum": "combiner, from the plain sum",
    ", from scratch": "combiner, from scratch",
}


def labelled(cells: pd.DataFrame, labels: list[str], heading: str) -> str:
    """Write these rows as Markdown, with their labels in a first column."""
    cells = cells.reindex([label for label in labels if label in cells.index]).fillna("").replace("", "not run")
    return markdown(cells.rename(index=study_plots.named).reset_index(names=heading))


def with_untrained(main: pd.DataFrame) -> pd.DataFrame:
    start = rows(main, label="tme")  # the untrained score does not depend on the method, and hardly on the noise
    return pd.concat([main, start.assign(label="untrained", score=start["untrained"])])


def side_by_side(table: pd.DataFrame, labels: list[str], heading: str) -> str:
    """Write the score's mean ± deviation, with a column for each setting and noise that the table has."""
    parts = by_setting(rows(table, label=tuple(labels)))
    columns = [summary(part).add_prefix(f"{name}, " if len(parts) > 1 else "") for name, part in parts.items()]
    return labelled(pd.concat(columns, axis=1), labels, heading)


def headline_table(main: pd.DataFrame) -> str:
    parts = by_setting(rows(main, noise="mixed", sigma=0.8))
    means = pd.DataFrame({name: part.groupby("label")["score"].mean() for name, part in reversed(parts.items())})
    return labelled(means.map("{:.1f}".format), HEADLINE, "method")


def start_table() -> str:
    cells = summary(published("start", None)).iloc[:, 0]
    methods = ["infonce", "robust", "tme", "conesep"]
    by_composer = {name: {method: cells[method + end] for method in methods} for end, name in STARTS.items()}
    return labelled(pd.DataFrame(by_composer), methods, "method")


def products_table() -> str:
    return labelled(summary(rows(published("pairs/main"), dataset="table"), "rsum"), ON_PAIRS, "method")


def tables() -> dict[str, str]:
    main = with_untrained(rows(published("main", None), seed=SEEDS))
    found = {
        "headline": headline_table(main),
        "start": start_table(),
        "products": products_table(),
        "ucm": markdown(ucm_table()),
    }
    for name, heading in HEADINGS.items():
        found[name] = side_by_side(published(name, None), list(STUDIES[name].arms), heading)
    for name, (dataset, backbone) in statements.SETTINGS.items():
        found[name] = side_by_side(rows(main, dataset=dataset, backbone=backbone), ON_TRIPLETS, "method")
    return found


def refreshed(page: Path) -> str:
    fresh = tables()
    return BLOCK.sub(
        lambda block: f"<!-- table: {block[1]} -->\n{fresh[block[1]]}\n<!-- end -->", page.read_text("utf-8")
    )


def headline() -> tuple[Figure, str]:
    """The figure, and the numbers that it draws. They are kept in the PNG, since pixels differ between machines."""
    figure = study_plots.headline_figure(published("main", None))
    lines = [line for ax in figure.axes for line in ax.lines]
    return figure, "; ".join(f"{line.get_label()} {pd.Series(line.get_ydata()).round(2).tolist()}" for line in lines)


def problem_figure() -> Figure:
    """One of wardrobe's triplets, as it is and with the text of another."""
    wardrobe = load_dataset(DataSettings())
    triplets = wardrobe.train[[EXAMPLE, EXAMPLE]]
    triplets[1, 1] = wardrobe.train[OTHER_TEXT, 1]
    labels = ["clean: the text describes the change", "noisy: the text describes some other change"]
    title = "A triplet is a reference image, a text and a target image"
    return triplet_figure(wardrobe, triplets, title, labels, [KIND_COLOURS["clean"], KIND_COLOURS["text"]])


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page), encoding="utf-8")
    FIGURE.with_name("method.png").write_bytes(as_png(method_figure(), dpi=120))
    figure, numbers = headline()
    FIGURE.write_bytes(as_png(figure, dpi=120, description=numbers))
    FIGURE.with_name("problem.png").write_bytes(as_png(problem_figure(), dpi=120))
    for page in statements.PAGES:
        statements.refresh(page)
