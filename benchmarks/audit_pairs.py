"""How well the audit finds wrong image-text pairs. It prints the tables of docs/pairs.md.

python -m benchmarks.audit_pairs cifar10n FOLDER    people's wrong labels, beside cleanlab (pip install -e ".[bench]")
python -m benchmarks.audit_pairs products FOLDER    a fifth of the titles shuffled

For cifar10n, FOLDER holds images/INDEX.jpg, and labels.csv with the columns index, clean_label and the sets of labels.
For products it is as in benchmarks/products.py.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.preprocessing import scale
from torch import Tensor

from benchmarks import products
from benchmarks.timing import print_header, print_row
from conesep_lib import Method
from conesep_lib.audit import Audit, audit, prepare_table
from conesep_lib.audit.clues import kernel_features
from conesep_lib.comparing import GapOfShares
from conesep_lib.composers.features import TrainingSet
from conesep_lib.methods import links

LABEL_SETS = ("aggre_label", "random_label1", "worse_label")
PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3)  # the values of scikit-learn's C from which cleanlab's classifier is chosen
SHUFFLED, RESAMPLES = 0.2, 300
MARKS, ADVICE = ("AUROC", "wrong in the worst 100"), ("estimated share", "wrong rows given their true label")


def audited(images: list[Path], texts: list[str], seed: int) -> tuple[Audit, Tensor, Tensor]:
    """The audit of these pairs, and each row's image features [N, D]: raw, and as the audit standardises them."""
    with TemporaryDirectory() as folder:
        pd.DataFrame({"image": images, "text": texts}).to_csv(path := Path(folder, "pairs.csv"), index=False)
        experiment = prepare_table(data_root=path, backbone="small", run_dir=Path(folder, "run"), seed=seed)
        result = audit(experiment)
    data = TrainingSet(experiment.features, result.triplets)
    standardised = links.pooled(experiment.trainer(data, Method).composer, data)[-1]
    return result, experiment.features.images[result.triplets[:, 2]].cpu(), standardised


def cleanlab_doubt(features: np.ndarray, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
    """cleanlab's default ranking, from a logistic regression on the audit's folds that is tuned on the given labels."""
    from cleanlab.rank import get_label_quality_scores

    model, first = LogisticRegression(max_iter=500), PredefinedSplit(np.where(fold == 0, 0, -1))
    search = GridSearchCV(model, {"C": PENALTIES}, scoring="neg_log_loss", cv=first, refit=False).fit(features, labels)
    model.set_params(**search.best_params_)
    chances = cross_val_predict(model, features, labels, cv=PredefinedSplit(fold), method="predict_proba")
    return -get_label_quality_scores(labels, chances)


def gap(ours: np.ndarray, theirs: np.ndarray, wrong: np.ndarray) -> str:
    """Our AUROC less theirs, with a 95% interval from drawing the rows again."""
    drawn = np.random.default_rng(0).integers(len(wrong), size=(RESAMPLES, len(wrong)))
    gaps = [roc_auc_score(wrong[rows], ours[rows]) - roc_auc_score(wrong[rows], theirs[rows]) for rows in drawn]
    return str(GapOfShares(roc_auc_score(wrong, ours) - roc_auc_score(wrong, theirs), 1.96 * float(np.std(gaps))))


def marks(doubt: np.ndarray, wrong: np.ndarray) -> tuple[str, int]:
    return f"{roc_auc_score(wrong, doubt):.3f}", int(wrong[np.argsort(-doubt, kind="stable")[:100]].sum())


def advised(result: Audit, truth: list[str], wrong: np.ndarray) -> tuple[str, str]:
    """The estimated share of wrong rows, and how many wrong rows have their true text as the proposal."""
    proposed = np.array([result.dataset.texts[text] if text >= 0 else "" for text in result.repairs[:, 0].tolist()])
    share = "none" if result.wrong_share is None else f"{result.wrong_share:.0%}"
    return share, f"{(proposed == np.array(truth))[wrong].mean():.0%}"


def on_cifar10n(folder: Path, seed: int, label_sets: list[str]) -> None:
    table = pd.read_csv(folder / "labels.csv")
    images, truth = [folder / "images" / f"{index}.jpg" for index in table["index"]], table["clean_label"].tolist()
    print_header("labels", "ranking", *MARKS, "the audit's lead in AUROC", *ADVICE)
    for name in label_sets:
        wrong, labels = (table[name] != table["clean_label"]).to_numpy(), pd.factorize(table[name])[0]
        result, frozen, standardised = audited(images, table[name].tolist(), seed)
        ours, title = result.doubt.numpy(), f"`{name}`, {wrong.mean():.0%} wrong"
        print_row(title, "the audit", *marks(ours, wrong), "", *advised(result, truth, wrong))
        kernel = kernel_features(standardised).numpy()
        # Each has a mean variance of 1, so that the same penalties suit both.
        rivals = {"cleanlab": scale(frozen.double()).astype("float32"), "cleanlab, with our kernel": kernel}
        for rival, features in rivals.items():
            theirs = cleanlab_doubt(features / features.var(0).mean() ** 0.5, labels, result.fold.numpy())
            print_row("", rival, *marks(theirs, wrong), gap(ours, theirs, wrong), "", "")


def on_products(folder: Path, seed: int) -> None:
    table = products.pairs(folder)
    images, truth = [folder / image for image in table["image"]], table["text"].tolist()
    chosen = torch.randperm(len(truth), generator=torch.Generator().manual_seed(seed))[: int(SHUFFLED * len(truth))]
    texts = np.array(truth)
    texts[chosen] = texts[chosen.roll(1)]
    result, wrong = audited(images, texts.tolist(), seed)[0], texts != np.array(truth)
    print_header("wrong", *MARKS, *ADVICE)
    print_row(f"{wrong.mean():.0%}", *marks(result.doubt.numpy(), wrong), *advised(result, truth, wrong))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["cifar10n", "products"])
    parser.add_argument("folder", type=lambda path: Path(path).absolute())
    parser.add_argument("--seed", type=int, default=0, help="of the folds, and of any shuffle")
    parser.add_argument("--labels", nargs="+", default=LABEL_SETS, choices=LABEL_SETS)
    given = parser.parse_args()
    if given.dataset == "cifar10n":
        on_cifar10n(given.folder, given.seed, given.labels)
    else:
        on_products(given.folder, given.seed)
