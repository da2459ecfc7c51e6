"""A user's own vectors, and triplets or pairs of them: in one .npz file, or as plain arrays.

docs/datasets.md lists the file's arrays.
"""

from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib._support.digests import digest
from conesep_lib._support.progress import notice
from conesep_lib.datasets.assemble import kept_apart
from conesep_lib.datasets.base import PAIR_PROTOCOL, RECALL_PROTOCOL, Images, Queries, RowDataset, Vectors, first_equal
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.errors import ConeSepError

REQUIRED = ("images", "texts", "train", "evaluation")
OPTIONAL = ("gallery", "noise", "shared_space")
MAX_BYTES = 8_000_000_000  # unpacked
LARGEST = 1e12  # sums of squares of larger values overflow float32, and those of values below 1 / LARGEST vanish


@dataclass
class _ImageVectors(Images):
    names: list[str]
    digests: list[str]
    vectors: Tensor
    has_pictures = False

    def open(self, index: int, size: int | None = None) -> Image:
        raise ConeSepError("The dataset embeddings has no images.")

    def thumbnails(self, indices: Tensor) -> Tensor:
        """The vectors' directions stand in, as bytes."""
        return (torch.nn.functional.normalize(self.vectors[indices], dim=1) * 127 + 128).round().to(torch.uint8)


def read(config: DataSettings) -> RowDataset:
    """Read the .npz file that `data_root` names. It holds pairs if `train` has two columns."""
    path = Path(config.data_root)
    arrays = _arrays(path)
    images = _vectors(path, "images", arrays["images"])
    texts = _vectors(path, "texts", arrays["texts"])
    noise = _vectors(path, "noise", arrays["noise"]) if "noise" in arrays else None
    shared = arrays.get("shared_space", np.array(False))
    if shared.size != 1 or shared.dtype.kind not in "biu":
        raise _fault(path, "shared_space", "must be True or False")
    for name, rows in (("noise", noise), ("texts", texts if shared.item() else None)):
        if rows is not None and rows.shape[1] != images.shape[1]:
            raise _fault(path, name, f"must share the images' width of {images.shape[1]}, and has {rows.shape[1]}")

    of_pairs = arrays["train"].shape[1:] == (2,)
    limits = [len(images), len(texts)] if of_pairs else [len(images), len(texts), len(images)]
    columns = [0, 1, 0] if of_pairs else [0, 1, 2]
    train = _indices(path, "train", arrays["train"], limits)[:, columns]
    evaluation = _indices(path, "evaluation", arrays["evaluation"], limits)[:, columns]
    gallery = evaluation[:, [0, 2]].unique()
    if "gallery" in arrays:
        gallery = _indices(path, "gallery", arrays["gallery"], limits[:1])
        if len(gallery.unique()) < len(gallery):
            raise _fault(path, "gallery", "names an image twice")
        lost = evaluation[~torch.isin(evaluation[:, 2], gallery), 2]
        if len(lost):
            raise _fault(path, "gallery", f"lacks {len(lost)} targets of evaluation, such as image {int(lost[0])}")

    first_text = first_equal(map(digest, texts))
    train[:, 1] = first_text[train[:, 1]]  # swapping equal texts is not noise
    if of_pairs:
        evaluation[:, 1] = first_text[evaluation[:, 1]]  # an equal text is an equally right answer
    vectors = Vectors(images, texts, noise, bool(shared.item()))
    return kept_apart(_dataset(vectors, train, Queries(evaluation, gallery), of_pairs))


def from_arrays(caller: str, arrays: dict[str, np.ndarray], shared_space: bool) -> RowDataset:
    """Make row i from `images[i]` and `texts[i]`, with `references[i]` if there are any. No row is held out."""
    path = Path(caller)
    found = {name: _vectors(path, name, array) for name, array in arrays.items()}
    images = found["images"]
    count = len(images)
    for name, rows in found.items():
        if len(rows) != count:
            raise _fault(path, name, f"has {len(rows):,} rows, and images has {count:,}. Give one for each image")
        if rows.shape[1] != images.shape[1] and (name == "references" or shared_space):
            raise _fault(path, name, f"must share the images' width of {images.shape[1]}, and has {rows.shape[1]}")
    of_pairs = "references" not in found
    if not of_pairs:
        images = torch.cat([found["references"], images])
    first_image = first_equal(map(digest, images))
    rows = torch.stack([first_image[:count], first_equal(map(digest, found["texts"])), first_image[-count:]], dim=1)
    if not of_pairs and rows[:, 0].equal(rows[:, 2]):
        raise _fault(path, "references", "equals images in every row. For image-text pairs, leave it out")
    return _dataset(Vectors(images, found["texts"], None, shared_space), rows, Queries(rows[:0], rows[:0, 2]), of_pairs)


def _dataset(vectors: Vectors, train: Tensor, queries: Queries, of_pairs: bool) -> RowDataset:
    digests = [digest(row) for row in vectors.images]
    rows = torch.cat([train, queries.triplets])
    return RowDataset(
        "embeddings",
        _ImageVectors([f"image {row}" for row in range(len(digests))], digests, vectors.images),
        [f"text {row}" for row in range(len(vectors.texts))],
        train,
        [queries],
        PAIR_PROTOCOL if of_pairs else RECALL_PROTOCOL,
        vectors=vectors,
        rows=rows,
        held_out=torch.arange(len(rows)) >= len(train),
    )


def _fault(path: Path, name: str, problem: str) -> ConeSepError:
    return ConeSepError(f"{path.name}: {name} {problem}.")


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if not is_zipfile(path):
        raise ConeSepError(f"data_root: {path} is not an .npz file, or is cut short. Write it with numpy.savez.")
    with ZipFile(path) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    absent = [name for name in REQUIRED if name not in sizes]
    if absent:
        raise _fault(path, absent[0], f"is missing. It holds {', '.join(sizes)}, and needs {', '.join(REQUIRED)}")
    unknown = sorted(sizes.keys() - {*REQUIRED, *OPTIONAL})
    if unknown:  # a misspelt gallery would move the score
        raise _fault(path, unknown[0], f"is no array that is read. Remove it, or name it {' or '.join(OPTIONAL)}")
    if sum(sizes.values()) > MAX_BYTES:
        raise ConeSepError(f"{path.name} is over the limit of {MAX_BYTES:,} bytes, unpacked. Use fewer vectors.")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in sizes:
            try:
                arrays[name] = file[name]
            except Exception as error:  # numpy, zipfile and zlib raise many types
                raise _fault(path, name, f"cannot be read as plain numbers ({error}). Save it again") from None
    return arrays


def _vectors(path: Path, name: str, array: np.ndarray) -> Tensor:
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise _fault(path, name, f"must be numbers with a row for each vector, not {array.dtype} {list(array.shape)}")
    peaks = np.maximum(array.max(1).astype(float), -array.min(1).astype(float))  # each row's largest size
    for bad, what in ((~np.isfinite(peaks), "NaN or infinity"), (peaks > LARGEST, f"values beyond ±{LARGEST:.0e}")):
        if bad.any():
            raise _fault(path, name, f"holds {what} in {bad.sum()} rows, the first of them row {bad.argmax()}")
    zero = peaks < 1 / LARGEST
    if zero.all():
        raise _fault(path, name, f"is all zeros, or within ±{1 / LARGEST:.0e} of zero. Check the code that made it")
    if zero.any():
        notice(f"{path.name}: {zero.sum():,} rows of {name} are all zeros, the first of them row {zero.argmax()}.")
    return torch.from_numpy(np.ascontiguousarray(array, np.float32))


def _indices(path: Path, name: str, array: np.ndarray, limits: list[int]) -> Tensor:
    """Check an array of indices. It has a column for each limit, or the shape [N] if there is only one."""
    wanted = ["[N]", "[N, 2]: image, text", "[N, 3]: reference, text, target"][len(limits) - 1]
    if name == "train":
        wanted += ", or [N, 2]: image, text"
    if not array.size or not array.ndim or list(array.shape[1:]) != ([len(limits)] if len(limits) > 1 else []):
        raise _fault(path, name, f"must have the shape {wanted}, not {list(array.shape)}")
    if array.dtype.kind not in "fiu" or not (array == array.round()).all():
        raise _fault(path, name, "must hold whole numbers, which count rows from 0, and no NaN")
    outside = np.argwhere((array < 0) | (array >= limits))
    if len(outside):
        place = tuple(outside[0].tolist())
        limit = limits[place[1] if len(place) > 1 else 0]
        raise _fault(path, name, f"holds {array[place]} at {list(place)}, where indices run from 0 to {limit - 1}")
    return torch.from_numpy(np.ascontiguousarray(array, np.int64))
