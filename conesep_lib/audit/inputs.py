"""The ways into an audit: a file, or plain arrays and data frames."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.devices import choose_device
from conesep_lib.audit.folds import FOLDS, audit, check_settings, image_pairs, plain_torch
from conesep_lib.config import Config
from conesep_lib.datasets import embeddings, load_dataset
from conesep_lib.datasets.base import RowDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment, encode
from conesep_lib.methods import chosen_method
from conesep_lib.runs.folder import RunFolder

LABEL_WIDTH = 256  # of the vector that stands for a class
FEWEST_EPOCHS = 5
MOST_EPOCHS = 12
PAIRS_SEEN = 50_000  # over all its epochs; a network needs fewer to rank pairs than to search with


def prepare_table(*, folds: int = FOLDS, **settings: Any) -> Experiment:
    """Do what `prepare` does, but refuse whatever cannot be audited before any image is encoded.

    `data_root` is a table of triplets or pairs, or the .npz file of the dataset `embeddings`.
    """
    kind = "embeddings" if str(settings.get("data_root")).lower().endswith(".npz") else "table"
    config = Config(**{"dataset": kind} | settings | {"compare_with": "none"})
    check_settings(config, folds)
    choose_device(config.device)
    dataset = load_dataset(config)
    assert isinstance(dataset, RowDataset)
    image_pairs(dataset)
    config = config.for_rows(len(dataset.train))
    RunFolder.of(config).check_available(config)
    chosen_method(config, dataset.task)
    return Experiment(config, encode(dataset, config))


@plain_torch()
def find_wrong(images: Any, texts: Any, references: Any = None, shared_space: bool = False) -> pd.DataFrame:
    """Audit plain vectors [N, D]: arrays, tensors, data frames or Series of arrays. No file is read or written.

    Row i pairs `images[i]` with `texts[i]`, which may be a class label instead of a vector. With `references` it is a
    triplet, and `images` are the targets. Set `shared_space` if a model such as CLIP made both kinds of vector.
    The result has each row's `doubt` and `problem`, in the same order and with the index of any data frame or Series.
    """
    given = {"images": images, "texts": texts} | ({} if references is None else {"references": references})
    index = _shared_index(given)
    arrays = {name: _as_array(name, values) for name, values in given.items()}
    if arrays["texts"].shape[1:] in ((), (1,)):
        if shared_space:
            raise ConeSepError("find_wrong: class labels share no space with the images. Leave shared_space out.")
        arrays["texts"] = _label_vectors(arrays["texts"].ravel())
    if arrays["images"].shape[1:] == (1,):
        raise ConeSepError("find_wrong: images has one number a row, and needs vectors. Class labels go in texts.")
    dataset = embeddings.from_arrays("find_wrong", arrays, shared_space)
    image_pairs(dataset)
    config = Config(dataset="embeddings", data_root="arrays", epochs=MOST_EPOCHS)
    if dataset.of_pairs:  # InfoNCE learns fastest, and so short a training leaves it little time to memorise
        epochs = min(max(PAIRS_SEEN // len(dataset.rows), FEWEST_EPOCHS), MOST_EPOCHS)
        config = config.replace(method="infonce", epochs=epochs)
    with torch.random.fork_rng(devices=[]):
        found = audit(Experiment(config, encode(dataset, config))).to_frame()
    return found if index is None else found.set_axis(index)


def _shared_index(given: dict[str, Any]) -> pd.Index | None:
    """Return the index of those arguments that have one. Rows are paired by position, so two indexes must agree."""
    indexes = {name: each.index for name, each in given.items() if isinstance(each, pd.DataFrame | pd.Series)}
    first: Any = next(iter(indexes.values()), None)
    if any(len(index) == len(first) and not index.equals(first) for index in indexes.values()):
        raise ConeSepError(
            f"find_wrong: the indexes of {' and '.join(indexes)} differ. Align them with reindex, or pass .to_numpy() "
            "for all but one to pair the rows by position."
        )
    return first


def _as_array(name: str, values: Any) -> np.ndarray:
    try:
        if isinstance(values, Tensor):
            return values.detach().cpu().to(torch.float32 if values.is_floating_point() else torch.int64).numpy()
        array = np.asarray(values)
        if array.dtype == object and (array.ndim > 1 or np.ndim(array.flat[0])):  # mixed columns, or a vector a cell
            array = np.array(array.tolist())
        return array.reshape(len(array), -1) if array.shape[1:-1] == (1,) else array
    except (ValueError, TypeError, RuntimeError) as error:
        raise ConeSepError(f"find_wrong: {name} must be one array of shape [N, D] ({error}).") from None


def _label_vectors(labels: np.ndarray) -> np.ndarray:
    """Give each class a vector unrelated to the others', so that no order is read into labels: [N] gives [N, D]."""
    codes, classes = pd.factorize(labels)
    if (codes < 0).any():
        raise ConeSepError(f"find_wrong: texts has no label in row {codes.argmin()}. Leave out the rows that lack one.")
    if 2 * len(classes) > len(labels):
        raise ConeSepError(
            f"find_wrong: texts has {len(classes):,} different values in {len(labels):,} rows, which is too many for "
            "class labels. Pass captions as vectors from a text encoder, or audit a table with prepare_table."
        )
    vectors = torch.empty(len(classes), LABEL_WIDTH)
    return torch.nn.init.orthogonal_(vectors, generator=torch.Generator().manual_seed(0)).numpy()[codes]
