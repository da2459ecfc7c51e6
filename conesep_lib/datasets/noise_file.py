"""Files from which the same noise can be applied again: a run's noise.csv, and the field's .npy of image indices."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.csv_files import read_by_triplet, write_csv
from conesep_lib.datasets.base import Dataset, first_equal, is_among
from conesep_lib.errors import ConeSepError
from conesep_lib.noise import ALL_KINDS, KINDS, NoiseRecord

PARTS = list(KINDS[1:])


def write(path: Path, record: NoiseRecord, triplets: Tensor, new_texts: dict[int, str]) -> None:
    """Write the file. A text that the noise wrote is stored as a JSON string, which no spreadsheet runs or alters."""
    kinds = [ALL_KINDS[kind] for kind in record.kind.tolist()]
    table = pd.DataFrame({"triplet": range(len(kinds)), "kind": kinds, "donor": record.donor.tolist()})
    table[PARTS] = triplets.numpy()
    table["new_text"] = [json.dumps(new_texts[text]) if text in new_texts else "" for text in table["text"]]
    write_csv(path, table)


def read_record(path: Path, count: int | None = None) -> NoiseRecord:
    return _record(path, read_by_triplet(path, ["donor"], count))


def replay(path: Path, triplets: Tensor, texts: list[str], of_pairs: bool) -> tuple[Tensor, NoiseRecord]:
    """Apply the noise of `path` to the clean triplets [N, 3] that it was drawn for. Its new texts join `texts`."""
    table = read_by_triplet(path, ["donor"], len(triplets))
    record = _record(path, table)
    changed = record.kind[:, None] == torch.arange(1, 4)  # [N, 3], for the kinds that name a part
    if "new_text" in table:
        table = read_by_triplet(path, PARTS)
        noisy = torch.tensor(table[PARTS].to_numpy()).long()
        index = {text: at for at, text in enumerate(texts)}
        for row, text in table["new_text"].dropna().items():
            try:
                noisy[row, 1] = index.setdefault(str(json.loads(text)), len(index))
            except (TypeError, ValueError):
                raise ConeSepError(f"{path} has a damaged new_text for triplet {row}. Restore the file.") from None
        texts[:] = index
    else:  # the first release stored only the donors
        noisy = torch.where(changed, triplets[record.donor], triplets)
    parts = slice(1 if of_pairs else 0, 3)  # a pair's first column only repeats its image
    if ((noisy != triplets) != changed)[record.kind < len(KINDS), parts].any():
        raise ConeSepError(f"noise: {path} was drawn for other triplets. Use the dataset that its run used.")
    return noisy, record


def holds_indices(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def wrong_share(path: Path) -> float:
    """Return the file's σ. Indices are a shuffle, so sorting them gives the clean ones."""
    wrong = _indices(path) != _indices(path).sort().values if holds_indices(path) else ~read_record(path).is_clean
    return float(wrong.double().mean())


def with_images_exchanged(path: Path, dataset: Dataset) -> Tensor:
    """Return the training pairs [N, 3], each caption with the image that the file names for it or for its image."""
    if not dataset.of_pairs:
        raise ConeSepError(f"noise: {path} shuffles the images of pairs, and this data holds triplets.")
    given = _indices(path)
    listed = dataset.train if dataset.listed_train is None else dataset.listed_train
    firsts, image = first_equal(listed[:, 2].tolist()).unique(return_inverse=True)  # images count in the file's order
    caption = torch.arange(len(listed))
    of_five = 5 * image + (caption - firsts[image]).clamp(max=4)  # the field ignores COCO's few sixth captions
    forms = [(image, caption), (torch.arange(len(firsts)), image), (torch.arange(5 * len(firsts)) // 5, of_five)]
    entry = next((entry for clean, entry in forms if given.sort().values.equal(clean.sort().values)), None)
    if entry is None:
        raise ConeSepError(
            f"noise: {path} holds {given.numel():,} indices, and must hold a shuffle of the images' numbers from 0, "
            f"with one for each of the {len(firsts):,} training images or of their {len(listed):,} captions."
        )
    moved = torch.cat([listed[:, :2], listed[firsts[given[entry]], 2:]], dim=1)
    moved = dataset.by_content(moved)[is_among(dataset.by_content(listed), dataset.train)]
    return torch.where(torch.isin(moved[:, 2:], dataset.train[:, 2]), moved, dataset.train)  # no scored image returns


def _indices(path: Path) -> Tensor:
    try:
        return torch.from_numpy(np.load(path, allow_pickle=False).astype(np.int64, casting="same_kind"))
    except Exception:  # numpy raises many types, and its message for a pickle advises unpickling
        raise ConeSepError(f"noise: {path} is no plain array of whole numbers, or is cut short.") from None


def _record(path: Path, table: pd.DataFrame) -> NoiseRecord:
    knows_kinds = "kind" in table and table["kind"].isin(ALL_KINDS).all()
    if not (knows_kinds and table["donor"].isin(table["triplet"]).all()):
        raise ConeSepError(f"{path} is no noise record: each triplet needs a known kind and a donor. Restore the file.")
    return NoiseRecord(torch.tensor(table["kind"].map(ALL_KINDS.index).tolist()), torch.tensor(table["donor"].tolist()))
