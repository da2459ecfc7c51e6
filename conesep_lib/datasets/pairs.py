"""Image-text pairs. A pair is stored as the triplet (image, text, image), and no model is given its first column."""

from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from conesep_lib._support.progress import notice
from conesep_lib.datasets.base import PAIR_PROTOCOL, Dataset, Queries, is_among  # noqa: F401
from conesep_lib.errors import ConeSepError

AnyDataset = TypeVar("AnyDataset", bound=Dataset)


def as_pairs(dataset: AnyDataset) -> AnyDataset:
    """Score it in both directions. Copies of an image count as one, and no scored image is trained on."""
    first, (queries,) = dataset.images.first_copies(), dataset.evaluation
    train, scored = (with_images(rows, first[rows[:, 2]]) for rows in (dataset.train, queries.triplets))
    gallery = first[queries.gallery].unique()
    if (seen := torch.isin(train[:, 2], gallery)).all():
        raise ConeSepError(f"{dataset.name}: every training image is also scored on. Hold some images out.")
    if seen.any():
        notice(f"{dataset.name}: {int(seen.sum()):,} training pairs are left out, since their images are scored on.")
    return replace(
        dataset,
        train=train[~seen],
        train_groups=train[~seen, 2].unique(return_inverse=True)[1],
        evaluation=[Queries(scored, gallery)],
        protocol=replace(PAIR_PROTOCOL, note=dataset.protocol.note),
    )


def with_images(pairs: Tensor, images: Tensor) -> Tensor:
    """The texts of `pairs` [N, 3] with `images` [N]: [N, 3]."""
    return torch.stack([images, pairs[:, 1], images], dim=1)
