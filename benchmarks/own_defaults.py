"""How the defaults for a user's own table score against InfoNCE, and how their batches and epochs were chosen.

python -m benchmarks.own_defaults target PRODUCTS/pairs.csv SHOES_FOLDER
python -m benchmarks.own_defaults choice PRODUCTS/pairs.csv SHOES_FOLDER

`target` gives nothing but `dataset`, `data_root` and `backbone`, and scores on each table's evaluation rows. `choice`
tries other batch sizes and epochs on part of the training rows, and scores on held-out training rows alone.
benchmarks/products.py writes pairs.csv.
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from benchmarks.timing import print_header, print_row
from conesep_lib import Config, prepare
from conesep_lib.composers.features import TrainingSet
from conesep_lib.datasets.benchmarks import SHOES_CAPTIONS
from conesep_lib.experiment import Experiment

FIXED = (128, 12)  # the batch size and the epochs of a large table
HELD_OUT = 0.12  # about 1,000 training rows of either table
CHOICES = {  # training rows → the batch sizes and epochs that are tried
    100: [(8, 12), (8, 32), (25, 96)],
    480: [(128, 12), (8, 12), (16, 12), (32, 24), (128, 128)],
    2400: [(128, 12), (32, 12), (64, 12), (128, 24)],
}


def products_table(pairs: Path, rows: int, folder: Path) -> Path:
    """Write the first rows of products with no split, as a user's table would come."""
    table = pd.read_csv(pairs).head(rows).drop(columns="split")
    table["image"] = [pairs.absolute().parent / image for image in table["image"]]
    path = folder / f"products-{rows}.csv"
    table.to_csv(path, index=False)
    return path


def shoes_table(root: Path, folder: Path) -> Path:
    """Write Shoes as a table of triplets, with the benchmark's own split."""
    captions = pd.read_json(root / SHOES_CAPTIONS)
    files = {path.name: path.absolute() for path in root.glob("womens_*/*/*")}
    scored = captions["ImageName"].isin((root / "eval_im_names.txt").read_text().split())
    columns = {
        "reference": captions["ReferenceImageName"].map(files),
        "text": captions["RelativeCaption"].str.strip(),
        "target": captions["ImageName"].map(files),
        "split": scored.map({False: "train", True: "val"}),
    }
    path = folder / "shoes.csv"
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def mean_score(experiment: Experiment, seeds: int, rows: int | None = None, **changes: Any) -> float:
    """Train on the first `rows` training rows. Return the mean rSum on pairs, and the mean score on triplets."""
    found = []
    for seed in range(seeds):
        trial = experiment.replace(seed=seed, **changes)
        data = TrainingSet(trial.features, trial.data.triplets[:rows])
        scores = trial.evaluate(trial.trainer(data).fit().composer)
        found.append(scores.rsum if trial.dataset.of_pairs else scores.score)
    return fmean(found)


def target(tables: dict[str, Path], seeds: int) -> None:
    """The share is of the better InfoNCE: with the same batch size and epochs, or with those of a large table."""
    print_header("table", "training rows", "batch × epochs", "the defaults", "`infonce`", "at 128 × 12", "share")
    for name, path in tables.items():
        experiment = prepare(Config(dataset="table", data_root=path, backbone="small"))
        suited = (experiment.config.batch_size, experiment.config.epochs)
        ours = mean_score(experiment, seeds)
        infonce = {
            (size, epochs): mean_score(experiment, seeds, method="infonce", batch_size=size, epochs=epochs)
            for size, epochs in {suited, FIXED}
        }
        scores = [f"{score:.1f}" for score in (ours, infonce[suited], infonce[FIXED])]
        share = f"{ours / max(infonce.values()):.1%}"
        print_row(name, f"{len(experiment.data):,}", " × ".join(map(str, suited)), *scores, share)


def choice(tables: dict[str, Path], seeds: int) -> None:
    methods = ("conesep_plus", "infonce")
    print_header("table", "training rows", "batch", "epochs", *(f"`{method}`" for method in methods))
    for name, path in tables.items():
        experiment = prepare(Config(dataset="table", data_root=path, backbone="small", holdout=HELD_OUT))
        for rows, tried in CHOICES.items():
            for batch_size, epochs in tried:
                recipe = {"batch_size": batch_size, "epochs": epochs}
                scores = [mean_score(experiment, seeds, rows, method=method, **recipe) for method in methods]
                print_row(name, f"{rows:,}", str(batch_size), str(epochs), *(f"{score:.1f}" for score in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["target", "choice"])
    parser.add_argument("products", type=Path)
    parser.add_argument("shoes", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        whole = {"products": arguments.products, "Shoes": shoes_table(arguments.shoes, folder)}
        if arguments.part == "choice":
            choice(whole, arguments.seeds)
        else:
            small = {f"products, {n:,} rows": products_table(arguments.products, n, folder) for n in (600, 3000)}
            target(small | whole, arguments.seeds)


if __name__ == "__main__":
    main()
