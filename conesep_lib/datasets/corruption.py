"""Apply noise to a dataset, and set aside training data for tuning.

The noises that look at images or texts are here too. They use no backbone, so a seed gives the same noise with all.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Generator, Tensor

from conesep_lib._support.digests import derived_seed
from conesep_lib.datasets import noise_file
from conesep_lib.datasets.base import PAIR_PROTOCOL, RECALL_PROTOCOL, Dataset, Images, Queries, first_equal, is_among
from conesep_lib.errors import ConeSepError
from conesep_lib.noise import ALL_KINDS, NoiseRecord, hard_noise, mixed_noise, noisy_count, pair_noise, record_of

Noise = Callable[..., Any]  # (triplets, sigma, generator), and `images` or `texts` if it asks for them

MISTAKES = ("wrong_word", "reversed", "near_target", "vague_text")
ATTRIBUTES = [  # a word is mistaken for another of its line
    line.split()
    for line in (
        "black white grey brown beige tan red pink orange yellow green teal blue navy purple gold silver",
        "stripes dots checks flowers sequins studs",
        "striped dotted checked floral plain",
        "leather suede canvas rubber satin velvet denim cotton wool silk fur",
        "laces straps buckles zippers buttons bows",
        "lace strap buckle zipper button bow",
        "shirt pullover coat dress skirt trousers jacket",
        "sandal sneaker boot pump clog",
        "sandals sneakers boots pumps clogs flats",
        *("more less", "higher lower", "high low", "longer shorter", "long short", "darker lighter", "dark light"),
        *("thicker thinner", "thick thin", "wider narrower", "larger smaller", "open closed", "shiny matte"),
        *("pointed rounded", "pointy round", "tighter looser", "horizontal vertical", "horizontally vertically"),
    )
]
VAGUE_TEXTS = (
    *("is different", "looks nicer", "is another one", "is not the same", "has a different look", "is similar"),
    *("I like this one better", "is a bit different", "see the picture", "is the other one", "is better", "n/a"),
)
WORD = re.compile(r"\w+")


def with_noise(
    dataset: Dataset, noise: Noise | Path, sigma: float, seed: int, holdout: float = 0.0
) -> tuple[Dataset, Tensor, NoiseRecord]:
    """Draw a noise, or apply the one that a file records, and return what `corrupt` does.

    With `holdout`, that share of the training rows, as noisy as the rest, takes the place of the evaluation set.
    A dataset that has a val split is scored on that instead, and keeps all its training rows.
    """
    if holdout and dataset.validation:
        return with_noise(dataset.on_validation(), noise, sigma, seed)
    if not isinstance(noise, Path):
        if holdout:
            dataset = hold_out(dataset, holdout, noise, sigma, seed)
        return corrupt(dataset, noise, sigma, seed)

    def recorded(triplets: Tensor, sigma: float, generator: Generator, texts: list[str]) -> Any:
        if noise_file.holds_indices(noise):
            return noise_file.with_images_exchanged(noise, dataset)
        return noise_file.replay(noise, triplets, texts, dataset.of_pairs)

    dataset, noisy, record = corrupt(dataset, recorded, sigma, seed)
    if not holdout:
        return dataset, noisy, record
    # A record covers all the training rows, so it is applied before they are parted.
    held = held_out_rows(dataset, holdout)
    new_place = (~held).cumsum(0) - 1
    donor = torch.where(held[record.donor], new_place, new_place[record.donor])  # a held-out donor counts as unknown
    return _parted(dataset, held, noisy[held]), noisy[~held], NoiseRecord(record.kind[~held], donor[~held])


def corrupt(dataset: Dataset, noise: Noise, sigma: float, seed: int) -> tuple[Dataset, Tensor, NoiseRecord]:
    """Return the dataset with any texts that the noise wrote, its noisy training triplets [N, 3], and the record."""
    if dataset.of_pairs and noise in (_hard, realistic_noise):
        raise ConeSepError("noise: hard and realistic need a reference image, and pairs have none. Use mixed.")
    noise = pair_noise if dataset.of_pairs and noise is mixed_noise else noise
    original = dataset.images.first_copies()  # swapping two copies of one image is not noise

    def plain(rows: Tensor) -> Tensor:
        return torch.stack([original[rows[:, 0]], rows[:, 1], original[rows[:, 2]]], dim=1)

    clean = plain(dataset.train)
    texts = list(dataset.texts)
    generator = torch.Generator().manual_seed(derived_seed("noise", seed))
    signature = inspect.signature(noise)
    offered = {"images": dataset.images, "texts": texts}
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
    """Choose a share of the training rows, [N] bool. The rows of one group are never parted, nor are equal rows."""
    groups = dataset.train_groups
    if groups is None:
        groups = first_equal(map(tuple, dataset.by_content(dataset.train).tolist()))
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
    noisy = noisy[:, [2, 1, 2]]
    right = is_among(noisy, clean)
    if isinstance(record, NoiseRecord):
        record = NoiseRecord(record.kind * ~right, torch.where(right, torch.arange(len(clean)), record.donor))
    return torch.where(right[:, None], clean, noisy), record


def _checked(noisy: Any, count: int, limits: Tensor) -> Tensor:
    if getattr(noisy, "shape", None) != (count, 3) or torch.as_tensor(noisy).is_floating_point():
        raise ConeSepError(f"noise: the function must return all the triplets, as whole numbers of shape [{count}, 3].")
    noisy = torch.as_tensor(noisy).long()
    outside = ((noisy < 0) | (noisy >= limits)).any(1).nonzero()
    if len(outside):
        raise ConeSepError(f"noise: triplet {int(outside[0])} came back with an image or a text that does not exist.")
    return noisy


def likeness(images: Images, triplets: Tensor) -> Tensor:
    """Measure how alike each reference and target look, [N]: minus the mean squared difference of thumbnails."""
    used, pairs = triplets[:, [0, 2]].unique(return_inverse=True)
    first, second = images.thumbnails(used)[pairs].unbind(1)
    return -(first.int() - second.int()).square_().sum(1).double() / (first.shape[1] * 255**2)


def _hard(triplets: Tensor, sigma: float, generator: Generator, images: Images) -> tuple[Tensor, NoiseRecord]:
    return hard_noise(triplets, sigma, likeness(images, triplets), generator)


def _by_image(rows: Tensor, sigma: float, generator: Generator) -> Tensor:
    """Exchange a share σ of the target images, so that all of an image's captions go wrong together, as RCL does."""
    images, image_of = rows[:, 2].unique(return_inverse=True)
    chosen = torch.randperm(len(images), generator=generator)[: noisy_count(sigma, len(images))]
    images[chosen] = images[chosen.roll(1)]
    return torch.cat([rows[:, :2], images[image_of, None]], dim=1)


def realistic_noise(
    triplets: Tensor, sigma: float, generator: Generator, images: Images, texts: list[str]
) -> tuple[Tensor, NoiseRecord]:
    """Make the mistakes of annotators and captioning models, which leave most of a triplet right.

    Each of MISTAKES goes to a quarter of ⌊σN⌋ triplets [N, 3]. Texts that are new are appended to `texts`.
    """
    random = Random(int(torch.randint(2**62, (), generator=generator)))
    own_texts = [texts[text] for text in triplets[:, 1].tolist()]
    confusions = _confusions(own_texts)
    order = random.sample(range(len(triplets)), len(triplets))
    counts = [len(part) for part in torch.arange(noisy_count(sigma, len(triplets))).tensor_split(len(MISTAKES))]
    with_attribute_first = sorted(order, key=lambda row: confusions.keys().isdisjoint(_words(own_texts[row])))
    misworded = with_attribute_first[: counts[0]]
    others = sorted(set(order) - set(misworded))
    turned, near, vague = torch.tensor(random.sample(others, sum(counts[1:])), dtype=torch.long).split(counts[1:])

    noisy = triplets.clone()
    index = {text: number for number, text in enumerate(texts)}
    written = {row: _with_wrong_word(own_texts[row], confusions, random.choice(own_texts), random) for row in misworded}
    for row, text in (written | {row: random.choice(VAGUE_TEXTS) for row in vague.tolist()}).items():
        noisy[row, 1] = index.setdefault(text, len(index))
    texts[:] = index
    noisy[turned] = triplets[turned].flip(1)
    noisy[near, 2] = _near_neighbours(images, triplets[near], triplets[:, [0, 2]].unique())

    kind = torch.zeros(len(triplets), dtype=torch.long)
    for name, rows in zip(MISTAKES, (torch.tensor(misworded, dtype=torch.long), turned, near, vague), strict=True):
        kind[rows] = ALL_KINDS.index(name)
    return noisy, NoiseRecord(kind * (noisy != triplets).any(1), torch.arange(len(triplets)))


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())


def _confusions(texts: list[str]) -> dict[str, list[str]]:
    """List what each attribute may be mistaken for. A word that the dataset never uses would give it away."""
    used = {word for text in texts for word in _words(text)}
    lines = ([word for word in line if word in used] for line in ATTRIBUTES)
    return {word: [other for other in line if other != word] for line in lines if len(line) > 1 for word in line}


def _with_wrong_word(text: str, confusions: dict[str, list[str]], other_text: str, random: Random) -> str:
    """A text with no known attribute, as in another language, has its longest word replaced by `other_text`'s."""
    found = list(WORD.finditer(text))
    attributes = [match for match in found if match[0].lower() in confusions]
    if attributes:
        match = random.choice(attributes)
        wrong = random.choice(confusions[match[0].lower()])
    elif found:
        match = max(found, key=lambda each: len(each[0]))
        wrong = max(WORD.findall(other_text), key=len, default=match[0])
    else:
        return text
    return text[: match.start()] + wrong + text[match.end() :]


def _near_neighbours(images: Images, triplets: Tensor, pool: Tensor) -> Tensor:
    """Find the image of `pool` that looks most like each target, and shows neither it nor the reference: [n]."""
    subjects = images.subjects()
    thumbnails = images.thumbnails(pool).double()  # whole numbers, so that every processor finds the same distances
    found = []
    for reference, _, target in (rows.T for rows in triplets.split(256)):
        wanted = thumbnails[torch.searchsorted(pool, target.contiguous())]
        distances = thumbnails.square().sum(1) - 2 * wanted @ thumbnails.T  # [n, pool]
        same = (subjects[pool] == subjects[target, None]) | (subjects[pool] == subjects[reference, None])  # [n, pool]
        found.append(torch.where(same.all(1), target, pool[distances.masked_fill(same, torch.inf).argmin(1)]))
    return torch.cat(found)


BUILT_IN: dict[str, Noise] = {"mixed": mixed_noise, "hard": _hard, "realistic": realistic_noise, "by_image": _by_image}
