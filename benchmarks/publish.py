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
from conesep_course.studies.claims import SETTINGS, by_setting
from conesep_course.studies.plans import STUDIES
from conesep_course.studies.published import markdown, published
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.studies.tables import rows, summary

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "pairs.md")
FIGURE = ROOT / "figures" / "headline.png"
BLOCK = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
EXAMPLE, OTHER_TEXT = 41, 4  # rows of wardrobe, for the first figure
ON_PAIRS = ["infonce", "ncr", *study_plots.ORDER[1:]]
BOUNDARY = {"boundary": "𝔹", "clean_similarity": "mean S_ii, clean", "wrong_similarity": "mean S_ii, wrong"}
BOUNDARY |= {"below_boundary": "share at or below 𝔹", "auroc": "AUROC of the fidelity"}


def labelled(cells: pd.DataFrame, heading: str) -> str:
    """As Markdown, with the rows' labels in a first column."""
    return markdown(cells.rename(index=study_plots.named).reset_index(names=heading))


def side_by_side(table: pd.DataFrame, labels: list[str], heading: str, untrained: bool = False) -> str:
    """Mean ± deviation of the score, with a column for each setting and noise that the table has."""
    if untrained:  # it does not depend on the method, and hardly on the noise
        start = rows(table, label="tme").assign(label="untrained", score=table["untrained"])
        table, labels = pd.concat([table, start]), ["untrained", *labels]
    parts = by_setting(table)
    cells = pd.concat(
        [summary(part).add_prefix(f"{name}, " * (len(parts) > 1)) for name, part in parts.items()], axis=1
    )
    cells = cells.reindex([label for label in labels if label in cells.index]).fillna("").replace("", "not run")
    return labelled(cells, heading)


def detection(main: pd.DataFrame) -> str:
    means = {
        name: part.groupby("label")["auroc"].mean()
        for name, part in by_setting(rows(main, noise="mixed", sigma=0.5)).items()
    }
    table = pd.DataFrame(means).reindex(["infonce", "tme", "conesep", "conesep_plus"]).map("{:.3f}".format)
    return labelled(table, "method")


def boundary(main: pd.DataFrame) -> str:
    runs = rows(main, backbone="siglip", label="conesep", noise="mixed")
    means = runs.groupby("sigma")[list(BOUNDARY)].mean().map("{:.2f}".format).replace("nan", "")
    return markdown(means.rename(columns=BOUNDARY).reset_index(names="σ").astype(str))


def on_pairs(dataset: str) -> str:
    cells = summary(rows(published("pairs/main", None), dataset=dataset), "rsum")
    return labelled(cells.reindex([label for label in ON_PAIRS if label in cells.index]), "method")


def tables() -> dict[str, str]:
    every = {study: published(study, None) for study in STUDIES}
    main, newcomers = (
        every["main"].reset_index(drop=True),
        ["infonce", "tme", "conesep", "conesep_random", "conesep_plus"],
    )
    shown = pd.concat([rows(main, backbone="siglip"), rows(main, dataset="wardrobe")])
    voted = rows(every["aligned"], label=("conesep_plus", "the untrained model's vote"), sigma=(0.3, 0.5))
    headings = {"sweeps": "setting, value, rule", "btu": "conesep_random with", "dropout": "method", "start": "method"}
    return {
        "headline": side_by_side(rows(shown, noise="mixed", sigma=0.8), newcomers, "method", untrained=True),
        **{
            f"{dataset}_{backbone}": side_by_side(
                rows(main, dataset=dataset, backbone=backbone), study_plots.ORDER, "method", True
            )
            for dataset, backbone in SETTINGS
        },
        **{
            name: side_by_side(every[name], list(study.arms), headings.get(name, "without"))
            for name, study in STUDIES.items()
            if name != "main" and len(every[name])
        },
        **{name: on_pairs(dataset) for name, (dataset, _) in statements.OF_PAIRS.items()},
        "vote": labelled(summary(voted, "auroc", 3), "without"),
        "detection": detection(main),
        "boundary": boundary(main),
    }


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
