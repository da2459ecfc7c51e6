"""How well and how fast the audit finds wrong image-text pairs. It prints the tables of docs/pairs.md.

python -m benchmarks.audit_pairs cifar10n FOLDER    people's wrong labels, beside cleanlab (pip install -e ".[bench]")
python -m benchmarks.audit_pairs products FOLDER    a fifth of the titles shuffled
python -m benchmarks.audit_pairs speed              find_wrong on random vectors, beside cleanlab

For cifar10n, FOLDER holds images/INDEX.jpg, and labels.csv with the columns index, clean_label and the sets of labels.
For products it is as in benchmarks/products.py.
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
from benchmarks.timing import duration, print_header, print_row
from conesep_lib.audit import Audit, audit, find_wrong, prepare_table
from conesep_lib.audit.folds import FOLDS

LABEL_SETS = ("aggre_label", "random_label1", "worse_label")
PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3)  # the values of scikit-learn's C from which cleanlab's classifier is chosen
SHUFFLED = 0.2
MARKS = ("AUROC", "wrong in the worst 100")
FLAGS = ("rows flagged", "wrong among those", "true text is the model's first choice")
SIZES = ((10_000, 512, 10), (40, 4096, 2))  # rows, numbers in a vector, and classes


def audited(images: list[Path], texts: list[str], seed: int) -> tuple[Audit, np.ndarray]:
    """Return the audit of these pairs, and each row's image features [N, D]."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "pairs.csv")
        pd.DataFrame({"image": images, "text": texts}).to_csv(path, index=False)
        experiment = prepare_table(data_root=path, backbone="small", run_dir=Path(folder, "run"), seed=seed)
        result = audit(experiment)
    return result, experiment.features.images[result.triplets[:, 2]].cpu().numpy()


def cleanlab_doubt(features: np.ndarray, labels: np.ndarray, fold: np.ndarray, tuned: bool = True) -> np.ndarray:
    """Return cleanlab's default ranking, from a logistic regression that may be tuned on the given labels."""
    from cleanlab.rank import get_label_quality_scores

    features = scale(features.astype("float64")).astype("float32")
    model = LogisticRegression(C=PENALTIES[2], max_iter=500)
    if tuned:
        first = PredefinedSplit(np.where(fold == 0, 0, -1))
        search = GridSearchCV(model, {"C": PENALTIES}, scoring="neg_log_loss", cv=first, refit=False)
        model.set_params(**search.fit(features, labels).best_params_)
    chances = cross_val_predict(model, features, labels, cv=PredefinedSplit(fold), method="predict_proba")
    return -get_label_quality_scores(labels, chances)


def marks(doubt: np.ndarray, wrong: np.ndarray) -> tuple[str, int]:
    return f"{roc_auc_score(wrong, doubt):.3f}", int(wrong[np.argsort(-doubt, kind="stable")[:100]].sum())


def flags(result: Audit, truth: list[str], wrong: np.ndarray) -> tuple[str, str, str]:
    """Return the cells under FLAGS. The last is a share of all the wrong rows."""
    flagged = result.flagged.numpy()
    proposed = np.array([result.dataset.texts[text] if text >= 0 else "" for text in result.repairs[:, 0].tolist()])
    return f"{flagged.mean():.0%}", f"{wrong[flagged].mean():.0%}", f"{(proposed == np.array(truth))[wrong].mean():.0%}"


def on_cifar10n(folder: Path, seed: int, label_sets: list[str]) -> None:
    table = pd.read_csv(folder / "labels.csv")
    images = [folder / "images" / f"{index}.jpg" for index in table["index"]]
    print_header("labels", "ranking", *MARKS, *FLAGS)
    for name in label_sets:
        wrong = (table[name] != table["clean_label"]).to_numpy()
        result, features = audited(images, table[name].tolist(), seed)
        ours = *marks(result.doubt.numpy(), wrong), *flags(result, table["clean_label"].tolist(), wrong)
        print_row(f"`{name}`, {wrong.mean():.0%} wrong", "the audit", *ours)
        theirs = cleanlab_doubt(features, pd.factorize(table[name])[0], result.fold.numpy())
        print_row("", "cleanlab", *marks(theirs, wrong), "", "", "")


def on_products(folder: Path, seed: int) -> None:
    table = products.pairs(folder)
    truth = table["text"].tolist()
    chosen = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))[: int(SHUFFLED * len(truth))]
    texts = np.array(truth)
    texts[chosen] = texts[chosen.roll(1)]
    wrong = texts != np.array(truth)
    result, _ = audited([folder / image for image in table["image"]], texts.tolist(), seed)
    print_header("wrong", *MARKS, *FLAGS)
    print_row(f"{wrong.mean():.0%}", *marks(result.doubt.numpy(), wrong), *flags(result, truth, wrong))


def speed(seed: int) -> None:
    """Print the processor's time, summed over its cores. A fifth of the rows are wrong, and cleanlab takes only class labels."""

    def timed(job: Callable[..., object], *arguments: Any) -> str:
        started = time.process_time()
        job(*arguments)
        return duration(time.process_time() - started)

    random = np.random.default_rng(seed)
    print_header(
        "rows", "numbers in a vector", "`find_wrong`, text vectors", "`find_wrong`, labels", "cleanlab, labels"
    )
    for at, (rows, width, classes) in enumerate([(40, 8, 2), *SIZES]):  # the first pays for the imports
        labels = np.arange(rows) % classes
        images = random.normal(size=(rows, width)) + 0.2 * random.normal(size=(classes, width))[labels]
        texts = images + random.normal(size=(rows, width))
        for each in (labels, texts):
            each[::5] = np.roll(each[::5], 1, axis=0)
        ours = [timed(find_wrong, images, each) for each in (texts, labels)]
        theirs = timed(cleanlab_doubt, images, labels, random.permutation(rows) % FOLDS, False)
        if at:
            print_row(f"{rows:,}", f"{width:,}", *ours, theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["cifar10n", "products", "speed"])
    parser.add_argument("folder", type=lambda path: Path(path).absolute(), nargs="?", default=".")
    parser.add_argument("--seed", type=int, default=0, help="of the folds, and of any shuffle")
    parser.add_argument("--labels", nargs="+", default=LABEL_SETS, choices=LABEL_SETS)
    given = parser.parse_args()
    if given.dataset == "cifar10n":
        on_cifar10n(given.folder, given.seed, given.labels)
    elif given.dataset == "products":
        on_products(given.folder, given.seed)
    else:
        speed(given.seed)
