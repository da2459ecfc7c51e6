"""From the names that a reader parsed to a checked Dataset of indices, whose scored rows are never trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from conesep_lib._support.progress import notice
from conesep_lib.datasets.base import ABSENT, Dataset, Protocol, Queries, is_among
from conesep_lib.datasets.files import inspect_files
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.errors import ConeSepError

AnyDataset = TypeVar("AnyDataset", bound=Dataset)

MAX_TEXT_CHARACTERS = 10_000


class Row(NamedTuple):
    reference: str
    text: str
    target: str | None  # None where only a test server knows it
    subset: Sequence[str] = ()
    id: str = ""


class Split(NamedTuple):
    rows: Sequence[Row]
    gallery: Sequence[str]
    name: str = ""


def check_text_length(text: str, where: str) -> None:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ConeSepError(f"{where} has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}. Shorten it.")


def joined(captions: Sequence[str]) -> str:
    """Make one sentence from several, of which some may be empty."""
    return " and ".join(filter(None, (caption.strip().strip(".?, ") for caption in captions)))


def images_of(rows: Sequence[Row]) -> list[str]:
    return [image for row in rows for image in (row.reference, row.target, *row.subset) if image is not None]


def assemble(
    config: DataSettings,
    train: Sequence[Row],
    evaluation: Sequence[Split],
    protocol: Protocol,
    paths: Mapping[str, Path],
    test: Split | None = None,
) -> Dataset:
    """Index the rows. `paths` gives each image's file, and only the images in use are looked at.

    A row whose reference or target was skipped is dropped; the others keep their order.
    """
    name = config.dataset
    splits = [*evaluation, *([test] if test else [])]
    rows = [*train, *(row for split in splits for row in split.rows)]
    for row in rows:
        check_text_length(row.text, f"The text of {name} that begins {row.text[:30]!r}")
    used = images_of(rows) + [image for split in splits for image in split.gallery]
    unlisted = [image for image in used if image not in paths]
    if unlisted:
        raise ConeSepError(f"The annotations of {name} use {unlisted[0]!r}, which its image lists do not name.")

    images, dropped = inspect_files({image: paths[image] for image in used}, config.missing_images)
    image_index: dict[str | None, int] = {image: index for index, image in enumerate(images.names)}
    image_index[None] = ABSENT
    text_index: dict[str, int] = {}

    def indexed(rows: Sequence[Row], part: str) -> tuple[list[Row], Tensor]:
        rows = [row for row in rows if row.reference in image_index and row.target in image_index]
        if not rows:
            raise ConeSepError(f"{name} has no usable {part}. Check data_root and its images.")
        for row in rows:
            text_index.setdefault(row.text, len(text_index))
        return rows, torch.tensor([(image_index[r.reference], text_index[r.text], image_index[r.target]) for r in rows])

    def queries(split: Split) -> Queries:
        rows, triplets = indexed(split.rows, f"{split.name} queries".strip())
        gallery = {image: image_index[image] for image in split.gallery if image in image_index}
        lost = [row.target for row in rows if row.target is not None and row.target not in gallery]
        if lost:
            raise ConeSepError(f"{len(lost)} targets of {name} are not in its gallery, such as {lost[0]!r}.")
        members = [[image_index.get(image, ABSENT) for image in row.subset] for row in rows]
        subsets = torch.tensor(members) if members[0] else None
        return Queries(triplets, torch.tensor(list(gallery.values())), subsets, split.name, [row.id for row in rows])

    _, indexed_train = indexed(train, "training triplets")
    indexed_evaluation = [queries(split) for split in evaluation]
    indexed_test = queries(test) if test else None
    if dropped:
        warning = f"images skipped: {len(dropped)}, so the score is not comparable with published ones"
        protocol = replace(protocol, note="; ".join(filter(None, [protocol.note, warning])))
        notice(f"{name}: {warning}.")
    dataset = Dataset(name, images, list(text_index), indexed_train, indexed_evaluation, protocol, indexed_test)
    return kept_apart(replace(dataset, dropped=dropped))


def kept_apart(dataset: AnyDataset) -> AnyDataset:
    """Leave out of training whatever is scored: an equal triplet, or any pair of a scored image. Copies count too."""
    if dataset.of_pairs:
        dataset = _captioned_pairs(dataset)
        scored = torch.cat([queries.gallery for queries in dataset.evaluation])
        seen = torch.isin(dataset.train[:, 2], dataset.images.first_copies()[scored])
        groups = dataset.train[~seen, 2].unique(return_inverse=True)[1]
        reason = "their images are scored on"
    else:
        train = dataset.by_content(dataset.train)
        if train[:, 0].equal(train[:, 2]):
            problem = "in every training row the target is the same picture as the reference"
            raise ConeSepError(f"{dataset.name}: {problem}, so there is no change to learn. Check the two columns.")
        seen = is_among(train, dataset.by_content(torch.cat([queries.triplets for queries in dataset.evaluation])))
        groups = None
        reason = "they are also scored on"
    if seen.all():
        raise ConeSepError(f"{dataset.name}: no training {dataset.task} are left, since {reason}. Score on others.")
    if seen.any():
        notice(f"{dataset.name}: {int(seen.sum()):,} training {dataset.task} are left out, since {reason}.")
    return replace(dataset, train=dataset.train[~seen], train_groups=groups)


def _captioned_pairs(dataset: AnyDataset) -> AnyDataset:
    """Count copies as one image or text, and drop empty captions, which would be one text that fits many images."""
    empty = ~dataset.vectors.texts.any(1) if dataset.vectors else torch.tensor([not text for text in dataset.texts])
    listed = torch.cat([dataset.train, *(queries.triplets for queries in dataset.evaluation)])
    train = dataset.by_content(dataset.train[~empty[dataset.train[:, 1]]])
    if not len(train):
        raise ConeSepError(f"{dataset.name}: every training caption is empty. Check that the texts are the right ones.")
    if count := int(empty[listed[:, 1]].sum()):
        notice(f"{dataset.name}: {count:,} pairs are left out, since their captions are empty.")

    def captioned(queries: Queries) -> Queries:
        rows, gallery = queries.triplets, queries.gallery
        if not dataset.protocol.keeps_copies:
            rows, gallery = dataset.by_content(rows), dataset.images.first_copies()[gallery].unique()
        scored = rows[~empty[rows[:, 1]]]
        only_empty = torch.isin(gallery, rows[:, 2]) & ~torch.isin(gallery, scored[:, 2])
        return Queries(scored, gallery[~only_empty])

    return replace(dataset, train=train, listed_train=dataset.train, evaluation=[*map(captioned, dataset.evaluation)])
