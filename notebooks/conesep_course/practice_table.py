"""Tables with known noise, on which an audit can be marked."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.progress import notice
from conesep_lib._support.storage import replacing, runs_root
from conesep_lib.audit import Audit, Review
from conesep_lib.config import Config
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.base import Images
from conesep_lib.datasets.corruption import realistic_noise
from conesep_lib.evaluation import auroc
from conesep_lib.noise import ALL_KINDS, mixed_noise

SIGMA = 0.2
WARDROBE_ROWS, REPEATED_ROWS = 1800, 12
PROBLEM_OF = {"reference": "wrong reference", "text": "text does not fit", "target": "wrong target"}
PROBLEM_OF |= {"reversed": "reversed", "wrong_word": "text does not fit", "near_target": "wrong target"}
PROBLEM_OF |= {"vague_text": "says nothing"}


def noisy_table(
    triplets: Tensor, names: Sequence[str], texts: Sequence[str], seed: int = 0, images: Images | None = None
) -> pd.DataFrame:
    """The triplets [N, 3] by name, SIGMA of them shuffled or, given the `images`, with realistic mistakes.

    No model reads `planted`, which holds each row's kind.
    """
    texts, generator = list(texts), torch.Generator().manual_seed(seed)
    noisy, record = (
        realistic_noise(triplets, SIGMA, generator, images, texts)
        if images
        else mixed_noise(triplets, SIGMA, generator)
    )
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
    """Part of wardrobe as a user would bring it: a folder of images, and a CSV file in which a few rows repeat."""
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


def review_by_answer_key(review: Review, result: Audit, count: int) -> None:
    """Stand in for a person who reads the practice table's worst `count` rows, and puts each wrong one right."""
    wardrobe, sheet = load_dataset(Config()), result.table.sheet
    decisions = {}
    for line in result.lines[result.worst_first[:count]].tolist():
        _, text, target = wardrobe.train[(line - 2) % WARDROBE_ROWS].tolist()
        repairs = {"clean": "keep", "reversed": "exchange"}
        repairs |= {"near_target": f"target: images/{wardrobe.images.names[target]}.png"}
        kind = sheet.cells[line - 2][sheet.columns.index("planted")]
        decisions[line] = repairs.get(kind, f"text: {wardrobe.texts[text]}")
    review.decide(decisions)
    notice(f"The answer key decided the worst {count:,} rows. Its decisions are in {review.path}, apart from yours.")


def marks(ranked: pd.DataFrame) -> pd.DataFrame:
    """From the rows of audit.csv: for each kind of planted noise, the AUROC and how often it is named rightly."""
    trust, planted = -torch.tensor(ranked["doubt"].tolist()), ranked["planted"]
    problem = planted.map(PROBLEM_OF)
    right = ranked["problem"] == problem
    part = planted.replace(
        {"reversed": "reference", "wrong_word": "text", "vague_text": "text", "near_target": "target"}
    )
    rows = {}
    for kind in ("any", *(kind for kind in PROBLEM_OF if kind in set(planted))):
        wrong = planted != "clean" if kind == "any" else planted == kind
        found = auroc(trust, torch.tensor((planted == "clean").tolist()), torch.tensor(wrong.tolist()))
        rows[kind] = (int(wrong.sum()), found, (ranked["suspect"] == part)[wrong].mean(), right[wrong].mean())
    return pd.DataFrame.from_dict(rows, orient="index", columns=["rows", "AUROC", "suspect right", "problem right"])
