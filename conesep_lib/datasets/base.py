"""What every reader returns: named images, triplets that index them, and the protocol that scores them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib._support.digests import digest
from conesep_lib.datasets.pixels import square_pixels
from conesep_lib.errors import ConeSepError

ABSENT = -1  # in place of an image index: an unknown target, or a dropped member of a subset
THUMBNAIL = 16  # pixels a side


def first_equal(values: Iterable[Hashable]) -> Tensor:
    """Give each value the place of the first that equals it."""
    first: dict[Hashable, int] = {}
    return torch.tensor([first.setdefault(value, index) for index, value in enumerate(values)])


def is_among(triplets: Tensor, known: Tensor) -> Tensor:
    """Tell which of `triplets` [N, 3] are also in `known` [M, 3]: [N] bool."""
    codes = torch.cat([triplets, known]).unique(dim=0, return_inverse=True)[1]
    return torch.isin(codes[: len(triplets)], codes[len(triplets) :])


class Images(ABC):
    """Named images, each with a digest of its content."""

    names: list[str]
    digests: list[str]
    has_pictures = True

    @abstractmethod
    def open(self, index: int, size: int | None = None) -> Image:
        """Return the image in RGB. A large one may come reduced, though never below `size` pixels a side."""

    def __len__(self) -> int:
        return len(self.names)

    def first_copies(self) -> Tensor:
        """Give each image the index of the first that has the same content: [images]."""
        return first_equal(self.digests)

    def subjects(self) -> Tensor:
        """Give each image the index of the first that is known to answer the same queries: [images]."""
        return self.first_copies()

    def thumbnails(self, indices: Tensor) -> Tensor:
        """Return tiny copies of the images `indices` [n], as [n, values] uint8. Each image is read once."""
        for index in set(indices.tolist()) - self._thumbnails.keys():
            self._thumbnails[index] = square_pixels(self.open(index, THUMBNAIL), THUMBNAIL)
        return torch.from_numpy(np.stack([self._thumbnails[index] for index in indices.tolist()])).flatten(1)

    @cached_property
    def _thumbnails(self) -> dict[int, np.ndarray]:
        return {}


class Vectors(NamedTuple):
    """Features that come with a dataset, in place of a backbone's."""

    images: Tensor  # [I, D]
    texts: Tensor  # [T, E]
    noise: Tensor | None  # [K, D] of Gaussian noise images, which only conesep_release uses
    shared_space: bool


@dataclass(frozen=True)
class Queries:
    """Queries and the gallery that they are ranked in."""

    triplets: Tensor  # [Q, 3] reference, text, target
    gallery: Tensor  # [G] images, in the order that breaks ties
    subsets: Tensor | None = None  # [Q, 6] each query's look-alikes, for Rsubset
    name: str = ""  # the category, where a dataset has several
    ids: list[str] = field(default_factory=list)  # what a test server calls each query


@dataclass(frozen=True)
class Protocol:
    """Which recalls are reported, and which of them the score averages."""

    recall_at: tuple[int, ...]
    score_of: tuple[str, ...]
    subset_recall_at: tuple[int, ...] = ()
    exclude_reference: bool = True
    note: str = ""
    of_pairs: ClassVar[bool] = False
    keeps_copies: ClassVar[bool] = False

    @property
    def merges_texts(self) -> bool:
        return self.of_pairs and not self.keeps_copies

    def __str__(self) -> str:
        reference = "left out" if self.exclude_reference else "kept in"
        parts = [f"mean of {', '.join(self.score_of)}", f"reference {reference}", self.note]
        return "; ".join(filter(None, parts))


class PairProtocol(Protocol):
    """Pairs are scored in both directions. The repr of a protocol is part of stored fingerprints."""

    of_pairs = True
    rule = "equal texts are merged, and any image that is paired with a text is right"

    def __str__(self) -> str:
        recalls = "mean of R@1, R@5, R@10, from image to text and from text to image"
        return "; ".join(filter(None, [recalls, self.rule, self.note]))


class BenchmarkProtocol(PairProtocol):
    keeps_copies = True
    rule = "by the field's rule, every caption is kept, only its own image is right, and ties are broken at random"


PAIR_RECALLS = tuple(f"{way} R@{k}" for way in ("i2t", "t2i") for k in (1, 5, 10))
PAIR_PROTOCOL = PairProtocol((1, 5, 10), PAIR_RECALLS, exclude_reference=False)
BENCHMARK_PROTOCOL = BenchmarkProtocol((1, 5, 10), PAIR_RECALLS, exclude_reference=False, note="on the test split")
RECALL_PROTOCOL = Protocol((1, 10, 50), ("R@1", "R@10", "R@50"))
SUBSET_PROTOCOL = Protocol((1, 5, 10, 50), ("R@5", "Rsubset@1"), subset_recall_at=(1, 2, 3))


@dataclass(frozen=True)
class Dataset:
    """Training rows and the queries that score a model, as indices into `images` and `texts`.

    A pair is stored as the triplet (image, text, image), and no model is given its first column.
    """

    name: str
    images: Images
    texts: list[str]  # no two are equal
    train: Tensor  # [N, 3] reference, text, target
    evaluation: list[Queries]
    protocol: Protocol
    test: Queries | None = None  # queries whose targets only a server knows
    train_groups: Tensor | None = None  # [N] triplets of one group share images, so are held out together
    dropped: dict[str, str] = field(default_factory=dict)  # image name -> why it was skipped
    vectors: Vectors | None = None
    validation: Queries | None = None  # serves the curves and every choice, so that `evaluation` is scored once
    listed_train: Tensor | None = None  # training pairs before any was left out, as the field's noise files count them

    def on_validation(self) -> "Dataset":
        """Return the dataset with its val split, if it has one, in place of its evaluation set."""
        if not self.validation:
            return self
        return replace(self, evaluation=[self.validation], protocol=replace(self.protocol, note="on the val split"))

    @property
    def of_pairs(self) -> bool:
        return self.protocol.of_pairs

    @property
    def task(self) -> str:
        """Name the rows in a word, for messages and stored files."""
        return "pairs" if self.of_pairs else "triplets"

    @property
    def counts(self) -> dict[str, int]:
        return {
            "train": len(self.train),
            "queries": sum(len(queries.triplets) for queries in self.evaluation),
            "gallery": sum(len(queries.gallery) for queries in self.evaluation),
        }

    @property
    def fingerprint(self) -> str:
        rankings = [*self.evaluation, *filter(None, [self.test, self.validation])]
        parts = [part for queries in rankings for part in (queries.triplets, queries.gallery, queries.subsets)]
        tensors = [part for part in parts if part is not None]
        return digest(*self.images.digests, *self.texts, self.train, *tensors, repr(self.protocol))

    def by_content(self, triplets: Tensor) -> Tensor:
        """Replace each image and text of `triplets` [N, 3] by the first that has the same content."""
        images = self.images.first_copies()
        texts = self._first_equal_vectors[triplets[:, 1]] if self.vectors else triplets[:, 1]
        return torch.stack([images[triplets[:, 0]], texts, images[triplets[:, 2]]], dim=1)

    @cached_property
    def _first_equal_vectors(self) -> Tensor:
        assert self.vectors
        return first_equal(map(digest, self.vectors.texts))

    def check_evaluation(self) -> None:
        """Refuse an evaluation set that cannot tell models apart. An audit scores nothing, so reading does not ask."""
        for queries in self.evaluation:
            rows = self.by_content(queries.triplets).unique(dim=0)
            texts = len(rows[:, 1].unique())
            targets = len(rows[:, 2].unique())
            candidates = len(self.images.first_copies()[queries.gallery].unique()) - self.protocol.exclude_reference
            all_are_right = candidates < 2 or (self.of_pairs and len(rows) == texts * candidates)
            if texts == 0:
                problem = "none of them has a text"
            elif texts == 1:
                problem = f"they all have the same text, {self.texts[int(rows[0, 1])][:40]!r}"
            elif targets == 1:
                problem = f"they all ask for the same image, {self.images.names[int(rows[0, 2])]!r}"
            elif not self.of_pairs and rows[:, 0].equal(rows[:, 2]):
                problem = "they all ask for their own reference"
            elif all_are_right:
                problem = "every image that they rank is a right answer"
            else:
                continue
            raise ConeSepError(
                f"{self.name}: the scored {self.task} cannot tell one model from another, since {problem}. "
                "Score on more rows, with their true texts and with different images."
            )


@dataclass(frozen=True, kw_only=True)
class RowDataset(Dataset):
    """A user's own data, which remembers its rows in the order that they came in. It can be audited.

    `rows` also has those that are neither trained on nor scored, such as pairs with an empty caption.
    """

    rows: Tensor  # [R, 3] the triplet of each row, with ABSENT for an image that was skipped
    held_out: Tensor  # [R] bool

    @property
    def usable(self) -> Tensor:
        """Tell which rows have both their images: [R] bool."""
        return (self.rows[:, [0, 2]] != ABSENT).all(1)
