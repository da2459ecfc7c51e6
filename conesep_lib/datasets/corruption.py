"""Apply noise to a dataset, and set aside training data for tuning."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from conesep_lib._support.digests import derived_seed
from conesep_lib.datasets import noise_file
from conesep_lib.datasets.base import PAIR_PROTOCOL, RECALL_PROTOCOL, Dataset, Images, Queries
from conesep_lib.datasets.pairs import is_among, with_images
from conesep_lib.datasets.realistic import realistic_noise
from conesep_lib.errors import ConeSepError
from conesep_lib.noise import NoiseRecord, hard_noise, mixed_noise, pair_noise, record_of

Noise = Callable[..., Any]  # (triplets, sigma, generator), and `images` or `texts` if it asks for them


def likeness(images: Images, triplets: Tensor) -> Tensor:
    """How alike each reference and target look, [N]: minus the mean squared difference of their thumbnails.

    No backbone is involved, so hard noise is the same under all of them.
    """
    used, pairs = triplets[:, [0, 2]].unique(return_inverse=True)
    first, second = images.thumbnails(used)[pairs].unbind(1)
    return -(first.int() - second.int()).square_().sum(1).double() / (first.shape[1] * 255**2)


def _hard(triplets: Tensor, sigma: float, generator: Generator, images: Images) -> tuple[Tensor, NoiseRecord]:
    return hard_noise(triplets, sigma, likeness(images, triplets), generator)


BUILT_IN: dict[str, Noise] = {"mixed": mixed_noise, "hard": _hard, "realistic": realistic_noise}


def with_noise(
    dataset: Dataset, noise: Noise | Path, sigma: float, seed: int, holdout: float = 0.0
) -> tuple[Dataset, Tensor, NoiseRecord]:
    """Draw a noise, or apply the one that a noise.csv records, and return what `corrupt` does.

    With `holdout`, that share of the training rows, as noisy as the rest, takes the place of the evaluation set.
    """
    if not isinstance(noise, Path):
        if holdout:
            dataset = hold_out(dataset, holdout, noise, sigma, seed)
        return corrupt(dataset, noise, sigma, seed)

    def recorded(triplets: Tensor, sigma: float, generator: Generator, texts: list[str]) -> tuple[Tensor, NoiseRecord]:
        return noise_file.replay(noise, triplets, texts)

    dataset, noisy, record = corrupt(dataset, recorded, sigma, seed)
    if not holdout:
        return dataset, noisy, record
    # A record covers all the training rows, so it is applied before they are parted.
    held = held_out_rows(dataset, holdout)
    new_place = (~held).cumsum(0) - 1
    donor = torch.where(held[record.donor], new_place, new_place[record.donor])  # a held-out donor counts as unknown
    return _parted(dataset, held, noisy[held]), noisy[~held], NoiseRecord(record.kind[~held], donor[~held])


def corrupt(dataset: Dataset, noise: Noise, sigma: float, seed: int) -> tuple[Dataset, Tensor, NoiseRecord]:
    """The dataset with any texts that the noise wrote, its noisy training triplets [N, 3], and the record."""
    if dataset.of_pairs and noise in (_hard, realistic_noise):
        raise ConeSepError("noise: hard and realistic need a reference image, and pairs have none. Use mixed.")
    noise = pair_noise if dataset.of_pairs and noise is mixed_noise else noise
    original = dataset.images.first_copies()  # swapping two copies of one image is not noise

    def plain(rows: Tensor) -> Tensor:
        return torch.stack([original[rows[:, 0]], rows[:, 1], original[rows[:, 2]]], dim=1)

    clean, texts = plain(dataset.train), list(dataset.texts)
    generator = torch.Generator().manual_seed(derived_seed("noise", seed))
    signature, offered = inspect.signature(noise), {"images": dataset.images, "texts": texts}
    asked = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(clean, sigma, generator, **asked)
    except TypeError as error:
        raise ConeSepError(f"noise: the function must take (triplets, sigma, generator): {error}.") from None
    result = noise(clean.clone(), sigma, generator, **asked)
    noisy, given = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if texts[: len(dataset.texts)] != dataset.texts:
        raise ConeSepError("noise: the function may append to texts, but must not change those that are there.")
    noisy = plain(_checked(noisy, len(clean), torch.tensor([len(original), len(texts), len(original)])))
    if dataset.of_pairs:
        noisy, given = _really_wrong_pairs(clean, noisy, given)
    # A function's own record may say more, such as the donors, but it never overrules what really changed.
    record = record_of(clean, torch.cat([clean[:, :1], noisy[:, 1:]], dim=1) if dataset.of_pairs else noisy)
    if isinstance(given, NoiseRecord) and given.is_clean.equal(record.is_clean):
        record = given
    return dataset if len(texts) == len(dataset.texts) else replace(dataset, texts=texts), noisy, record


def hold_out(dataset: Dataset, share: float, noise: Noise, sigma: float, seed: int) -> Dataset:
    """Score on a share of the training triplets, as noisy as the rest, and never on the evaluation set."""
    held = held_out_rows(dataset, share)
    reworded, triplets, _ = corrupt(replace(dataset, train=dataset.train[held]), noise, sigma, seed)
    return _parted(replace(dataset, texts=reworded.texts), held, triplets)


def _parted(dataset: Dataset, held: Tensor, triplets: Tensor) -> Dataset:
    """Take the `held` rows out of training, and score on `triplets`, which are those rows with their noise."""
    groups = None if dataset.train_groups is None else dataset.train_groups[~held].unique(return_inverse=True)[1]
    return replace(scored_on(dataset, triplets), train=dataset.train[~held], train_groups=groups)


def held_out_rows(dataset: Dataset, share: float) -> Tensor:
    """Choose a share of the training rows, [N] bool. The rows of one group are never parted."""
    groups = torch.arange(len(dataset.train)) if dataset.train_groups is None else dataset.train_groups
    order = torch.randperm(int(groups.max()) + 1, generator=torch.Generator().manual_seed(derived_seed("holdout")))
    held = torch.isin(groups, order[: round(share * len(order))])
    if not held.any():
        raise ConeSepError(f"holdout: {share} of {len(groups)} triplets is none. Raise it.")
    return held


def scored_on(dataset: Dataset, triplets: Tensor) -> Dataset:
    """Return the dataset with these training rows [Q, 3] in place of its evaluation set."""
    protocol = PAIR_PROTOCOL if dataset.of_pairs else RECALL_PROTOCOL
    return replace(
        dataset,
        evaluation=[Queries(triplets, triplets[:, [0, 2]].unique())],
        protocol=replace(protocol, note=f"on held-out training {dataset.task}, as noisy as the rest"),
        test=None,
    )


def _really_wrong_pairs(clean: Tensor, noisy: Tensor, record: Any) -> tuple[Tensor, Any]:
    """A pair that was given another of its image's own captions is put back as it was."""
    noisy = with_images(noisy, noisy[:, 2])
    right = is_among(noisy, clean)
    if isinstance(record, NoiseRecord):
        record = NoiseRecord(record.kind * ~right, torch.where(right, torch.arange(len(clean)), record.donor))
    return torch.where(right[:, None], clean, noisy), record


def _checked(noisy: Any, count: int, limits: Tensor) -> Tensor:
    if getattr(noisy, "shape", None) != (count, 3) or torch.as_tensor(noisy).is_floating_point():
        raise ConeSepError(f"noise: the function must return all the triplets, as whole numbers of shape [{count}, 3].")
    noisy = torch.as_tensor(noisy).long()
    if len(outside := ((noisy < 0) | (noisy >= limits)).any(1).nonzero()):
        raise ConeSepError(f"noise: triplet {int(outside[0])} came back with an image or a text that does not exist.")
    return noisy
