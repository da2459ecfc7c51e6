"""How well and how fast wrong image-text pairs are found. It prints the tables of docs/your-own-data.md.

python -m benchmarks.audit_pairs cifar10n FOLDER    people's wrong labels, beside cleanlab (pip install -e ".[bench]")
python -m benchmarks.audit_pairs products FOLDER    a fifth of the titles shuffled
python -m benchmarks.audit_pairs speed              find_wrong on random vectors, beside cleanlab

For cifar10n, FOLDER holds images/INDEX.jpg, and labels.csv with the columns index, clean_label and the sets of labels.
For products it is as in benchmarks/products.py. Every ranking is given the same features, from the backbone small.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale

from benchmarks import products
from benchmarks.timing import duration, print_header, print_row, processor
from conesep_lib.audit import audit, find_wrong, prepare_table
from conesep_lib.audit.doubt import as_table
from conesep_lib.audit.folds import FOLDS
from conesep_lib.experiment import Experiment

LABEL_SETS = ("aggre_label", "random_label1", "worse_label")
PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3)  # the values of scikit-learn's C from which cleanlab's classifier is chosen
SHUFFLED = 0.2
COLUMNS = ("data", "ranking", "AUROC", "wrong in the worst 100", "rows flagged", "wrong among those")
SIZES = ((10_000, 512, 10), (40, 4096, 2))  # rows, numbers in a vector, and classes


def prepared(images: list[Path], texts: list[str]) -> tuple[Experiment, np.ndarray, np.ndarray]:
    """Return these pairs as a table, and each row's image features and text features."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "pairs.csv")
        pd.DataFrame({"image": images, "text": texts}).to_csv(path, index=False)
        experiment = prepare_table(data_root=path, backbone="small", run_dir=Path(folder, "run"))
    _, text, image = as_table(experiment.dataset).rows.T
    return experiment, experiment.features.images[image].cpu().numpy(), experiment.features.texts[text].cpu().numpy()


def cleanlab_doubt(features: np.ndarray, labels: np.ndarray, tuned: bool = True) -> np.ndarray:
    """Return cleanlab's default ranking, from a logistic regression that may be tuned on the given labels."""
    from cleanlab.rank import get_label_quality_scores

    features = scale(features.astype("float64")).astype("float32")
    fold = np.random.default_rng(0).permutation(len(labels)) % FOLDS
    model = LogisticRegression(C=PENALTIES[2], max_iter=500)
    if tuned:
        first = PredefinedSplit(np.where(fold == 0, 0, -1))
        search = GridSearchCV(model, {"C": PENALTIES}, scoring="neg_log_loss", cv=first, refit=False)
        model.set_params(**search.fit(features, labels).best_params_)
    chances = cross_val_predict(model, features, labels, cv=PredefinedSplit(fold), method="predict_proba")
    return -get_label_quality_scores(labels, chances)


def marks(doubt: np.ndarray, wrong: np.ndarray) -> tuple[str, int]:
    return f"{roc_auc_score(wrong, doubt):.3f}", int(wrong[np.argsort(-doubt, kind="stable")[:100]].sum())


def print_found(data: str, ranking: str, found: pd.DataFrame, wrong: np.ndarray) -> None:
    flagged = (found["problem"] != "").to_numpy()
    flags = f"{flagged.mean():.0%}", f"{wrong[flagged].mean():.0%}"
    print_row(f"{data}, {wrong.mean():.0%} wrong", ranking, *marks(found["doubt"].to_numpy(), wrong), *flags)


def on_cifar10n(folder: Path, label_sets: list[str], from_table: bool) -> None:
    table = pd.read_csv(folder / "labels.csv")
    paths = [folder / "images" / f"{index}.jpg" for index in table["index"]]
    for name in label_sets:
        wrong = (table[name] != table["clean_label"]).to_numpy()
        experiment, images, _ = prepared(paths, table[name].tolist())
        if from_table:
            print_found(f"`{name}`", "lesson 06", audit(experiment).to_frame(), wrong)
        else:
            print_found(f"`{name}`", "`find_wrong`", find_wrong(images, table[name]), wrong)
            print_row("", "cleanlab", *marks(cleanlab_doubt(images, pd.factorize(table[name])[0]), wrong), "", "")


def on_products(folder: Path, from_table: bool) -> None:
    table = products.pairs(folder)
    truth = np.array(table["text"].tolist())
    chosen = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0))[: int(SHUFFLED * len(truth))]
    titles = truth.copy()
    titles[chosen] = truth[chosen.roll(1)]
    experiment, images, texts = prepared([folder / image for image in table["image"]], titles.tolist())
    found = audit(experiment).to_frame() if from_table else find_wrong(images, texts)
    print_found("products", "lesson 06" if from_table else "`find_wrong`", found, titles != truth)


def speed() -> None:
    """Print the processor's time, summed over its cores. A fifth of the rows are wrong."""

    def timed(job: Callable[..., object], *arguments: Any) -> str:
        started = time.process_time()
        job(*arguments)
        return duration(time.process_time() - started)

    random = np.random.default_rng(0)
    print(processor())
    print_header("rows", "numbers in a vector", "`find_wrong`, texts", "`find_wrong`, labels", "cleanlab, labels")
    for at, (rows, width, classes) in enumerate([(40, 8, 2), *SIZES]):  # the first pays for the imports
        labels = np.arange(rows) % classes
        images = random.normal(size=(rows, width)) + 0.2 * random.normal(size=(classes, width))[labels]
        texts = images + random.normal(size=(rows, width))
        for each in (labels, texts):
            each[::5] = np.roll(each[::5], 1, axis=0)
        ours = [timed(find_wrong, images, each) for each in (texts, labels)]
        theirs = timed(cleanlab_doubt, images, labels, False)  # it takes only class labels
        if at:
            print_row(f"{rows:,}", f"{width:,}", *ours, theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["cifar10n", "products", "speed"])
    parser.add_argument("folder", type=lambda path: Path(path).absolute(), nargs="?", default=".")
    parser.add_argument("--labels", nargs="+", default=LABEL_SETS, choices=LABEL_SETS)
    parser.add_argument("--table", action="store_true", help="audit a table, as lesson 06 does, and not vectors")
    given = parser.parse_args()
    if given.dataset == "speed":
        speed()
    else:
        print_header(*COLUMNS)
        if given.dataset == "cifar10n":
            on_cifar10n(given.folder, given.labels, given.table)
        else:
            on_products(given.folder, given.table)
