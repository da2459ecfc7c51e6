"""Tables with known noise, on which an audit can be marked."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.progress import notice
from conesep_lib._support.storage import replacing, runs_root
from conesep_lib.audit import Audit, Review, write_cleaned
from conesep_lib.config import Config
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.base import Images
from conesep_lib.datasets.corruption import realistic_noise
from conesep_lib.evaluation import auroc
from conesep_lib.experiment import Experiment
from conesep_lib.noise import ALL_KINDS, mixed_noise

SIGMA = 0.2
WARDROBE_ROWS = 1800
REPEATED_ROWS = 12
RIGHT_ANSWERS = {  # for each kind of planted noise, the suspect and the problem that an audit should name
    "reference": ("reference", "wrong reference"),
    "text": ("text", "text does not fit"),
    "target": ("target", "wrong target"),
    "reversed": ("reference", "reversed"),
    "wrong_word": ("text", "text does not fit"),
    "near_target": ("target", "wrong target"),
    "vague_text": ("text", "says nothing"),
}


def noisy_table(
    triplets: Tensor, names: Sequence[str], texts: Sequence[str], seed: int = 0, images: Images | None = None
) -> pd.DataFrame:
    """Name the triplets [N, 3], with SIGMA of them shuffled or, given the `images`, with realistic mistakes.

    No model reads `planted`, which holds each row's kind.
    """
    texts = list(texts)  # realistic noise adds to them
    generator = torch.Generator().manual_seed(seed)
    if images:
        noisy, record = realistic_noise(triplets, SIGMA, generator, images, texts)
    else:
        noisy, record = mixed_noise(triplets, SIGMA, generator)
    rows = [
        (names[reference], texts[text], names[target], ALL_KINDS[kind])
        for (reference, text, target), kind in zip(noisy.tolist(), record.kind.tolist(), strict=True)
    ]
    return pd.DataFrame(rows, columns=["reference", "text", "target", "planted"])


def write_table(path: Path, table: pd.DataFrame) -> Path:
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False)
    return path


def write_wardrobe_table(realistic: bool = False) -> Path:
    """Write part of wardrobe as a user would bring it: images, and a CSV file in which a few rows repeat."""
    folder = runs_root() / "wardrobe-table"
    wardrobe = load_dataset(Config())
    triplets = wardrobe.train[:WARDROBE_ROWS]
    names = [f"images/{name}.png" for name in wardrobe.images.names]
    for image in triplets[:, [0, 2]].unique().tolist():
        if not (folder / names[image]).exists():
            with replacing(folder / names[image]) as scratch:
                wardrobe.images.open(image).save(scratch, "PNG")
    table = noisy_table(triplets, names, wardrobe.texts, images=wardrobe.images if realistic else None)
    if realistic:  # all the texts that say nothing are put down to one of three captioning models
        table["captioner"] = ["C" if kind == "vague_text" else "ABC"[n % 3] for n, kind in enumerate(table["planted"])]
    return write_table(folder / "triplets.csv", pd.concat([table, table.head(REPEATED_ROWS)]))


def clean_by_answer_key(experiment: Experiment, result: Audit, path: Path) -> Path:
    """Write the table as it would be if a person read the flagged rows, and put each wrong one right."""
    wardrobe = load_dataset(Config())
    sheet = result.table.sheet
    decisions = {}
    for line in result.lines[result.flagged].tolist():
        row = line - 2
        _, text, target = wardrobe.train[row % WARDROBE_ROWS].tolist()
        repairs = {
            "clean": "keep",
            "reversed": "exchange",
            "near_target": f"target: images/{wardrobe.images.names[target]}.png",
        }
        decisions[line] = repairs.get(sheet.cells[row][sheet.columns.index("planted")], f"text: {wardrobe.texts[text]}")
    notice(f"The answer key decides the {len(decisions):,} flagged rows.")
    with TemporaryDirectory() as folder:  # so that these decisions never mix with the reader's own
        review = Review(experiment, Path(folder, "decisions.json"))
        review.decide(decisions)
        return write_cleaned(review, path)


def marks(ranked: pd.DataFrame) -> pd.DataFrame:
    """From the rows of audit.csv, give each kind of planted noise its AUROC, and how often it is named rightly."""
    planted = ranked["planted"]
    trust = -torch.tensor(ranked["doubt"].tolist())
    clean = torch.tensor((planted == "clean").tolist())
    suspect_right = ranked["suspect"] == planted.map({kind: part for kind, (part, _) in RIGHT_ANSWERS.items()})
    problem_right = ranked["problem"] == planted.map({kind: problem for kind, (_, problem) in RIGHT_ANSWERS.items()})
    rows = {}
    for kind in ("any", *(kind for kind in RIGHT_ANSWERS if kind in set(planted))):
        wrong = planted != "clean" if kind == "any" else planted == kind
        found = auroc(trust, clean, torch.tensor(wrong.tolist()))
        rows[kind] = (int(wrong.sum()), found, suspect_right[wrong].mean(), problem_right[wrong].mean())
    return pd.DataFrame.from_dict(rows, orient="index", columns=["rows", "AUROC", "suspect right", "problem right"])
