"""noise.csv: the truth about each training triplet, from which the same noise can be applied again."""

import json
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.csv_files import read_by_triplet, write_csv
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


def _record(path: Path, table: pd.DataFrame) -> NoiseRecord:
    knows_kinds = "kind" in table and table["kind"].isin(ALL_KINDS).all()
    if not (knows_kinds and table["donor"].isin(table["triplet"]).all()):
        raise ConeSepError(f"{path} is no noise record: each triplet needs a known kind and a donor. Restore the file.")
    return NoiseRecord(torch.tensor(table["kind"].map(ALL_KINDS.index).tolist()), torch.tensor(table["donor"].tolist()))
