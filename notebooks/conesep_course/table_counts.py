"""Lesson 06's first look at a table: the faults that can be counted without a model."""

import pandas as pd

from conesep_lib.audit.doubt import PARTS, as_table
from conesep_lib.experiment import Experiment, unreadable_texts

LINES_SHOWN = 5


def describe_table(experiment: Experiment) -> pd.DataFrame:
    """Count the rows of each sort that a user should know about, and give the first lines on which they stand."""
    dataset = as_table(experiment.dataset)
    lines = pd.Series(dataset.sheet.lines)
    rows = pd.DataFrame(dataset.rows.numpy(), columns=PARTS)[dataset.usable.numpy()]
    pictures = dataset.images.first_copies()
    used = dataset.rows[dataset.usable][:, [0, 2]]
    uses_copy = (pictures[used] != used).any(1).numpy()
    for part in ("reference", "target"):
        rows[part] = pictures.numpy()[rows[part]]
    over_long = experiment.source.cache.overflows(dataset.texts).numpy()
    unreadable = unreadable_texts(dataset.texts, experiment.features).numpy()
    counts = {
        "rows": len(lines),
        "rows to train on": len(dataset.train),
        "rows held out to score the model": dataset.counts["queries"],
        "different texts": len(dataset.texts),
        "images": len(dataset.images),
        "images that are a copy of another": len(dataset.images) - len(pictures.unique()),
        "images missing or damaged": len(dataset.dropped),
    }
    notable = {
        "rows skipped for such an image": lines.drop(rows.index),
        "rows that repeat an earlier row": lines[rows.index[rows.duplicated()]],
        "rows that use a copy of another image": lines[rows.index[uses_copy]],
        "rows whose target is their reference": lines[rows.index[rows["reference"] == rows["target"]]],
        "rows with an empty text": lines[rows.index[[not dataset.texts[text] for text in rows["text"]]]],
        "rows whose text is too long to be read whole": lines[rows.index[over_long[rows["text"]]]],
        "rows whose text the backbone cannot read": lines[rows.index[unreadable[rows["text"]]]],
    }
    if dataset.of_pairs:
        del notable["rows whose target is their reference"]
    report = {name: (count, "") for name, count in counts.items()}
    report |= {name: (len(found), ", ".join(map(str, found.head(LINES_SHOWN)))) for name, found in notable.items()}
    return pd.DataFrame.from_dict(report, orient="index", columns=["count", "first lines"])
