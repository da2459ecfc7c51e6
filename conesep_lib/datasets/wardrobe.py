"""The built-in sets: Fashion-MNIST garments with generated dye and texts, in sets of six look-alikes."""

import colorsys
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from conesep_lib._support.digests import digest
from conesep_lib.datasets.assemble import kept_apart
from conesep_lib.datasets.base import PAIR_PROTOCOL, SUBSET_PROTOCOL, Dataset, Images, Queries, first_equal
from conesep_lib.datasets.settings import DataSettings

CATEGORIES = (  # in Fashion-MNIST's order
    *("T-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
NEIGHBOURS = (
    *(("T-shirt", "shirt"), ("shirt", "pullover"), ("pullover", "coat"), ("T-shirt", "dress")),
    *(("dress", "trousers"), ("sandal", "sneaker"), ("sneaker", "ankle boot")),
)
COLOURS = {  # hue in degrees, saturation, value
    "red": (0, 0.88, 0.85),
    "orange": (28, 0.90, 0.98),
    "yellow": (53, 0.88, 0.95),
    "green": (120, 0.75, 0.62),
    "teal": (180, 0.85, 0.62),
    "blue": (222, 0.85, 0.85),
    "purple": (278, 0.72, 0.65),
    "pink": (330, 0.48, 0.98),
    "brown": (24, 0.72, 0.48),
    "grey": (0, 0.0, 0.58),
    "black": (0, 0.0, 0.16),
}
PATTERNS = ("plain", "horizontal stripes", "vertical stripes", "dots", "checks")
_WITH_ARTICLE = {"trousers": "a pair of trousers", "ankle boot": "an ankle boot"}
_ADJECTIVES = {
    "horizontal stripes": "horizontally striped",
    "vertical stripes": "vertically striped",
    "dots": "dotted",
    "checks": "checked",
}
SIZE = 64  # pixels a side
SET_SIZE = 6
TRAIN_SETS = 1000
TRIPLETS_PER_SET = 6
EVALUATION_SETS = 330
QUERIES_PER_SET = 5
PAIR_TRAIN_IMAGES = 3000
PAIR_SCORED_IMAGES = 1000
TRAIN_GARMENTS = 225  # of each category's 300; evaluation has the rest
DYE_VERSION = "87235104a220363f2ca653205ea31ad8"  # any new text, whenever _dye_garment draws other pixels
CLOSEST = 10  # a member is one of this many garments nearest in outline to the set's first


class Look(NamedTuple):
    category: str
    colour: str
    pattern: str


class Dye(NamedTuple):
    """How one garment is dyed. Its repr is part of stored fingerprints."""

    colour: str
    pattern: str
    hue_shift: float  # degrees
    period: float  # pixels
    phase: tuple[float, float]  # down and across, in periods


@dataclass
class _DyedGarments(Images):
    names: list[str]
    digests: list[str]
    garments: list[np.ndarray]
    dyes: list[Dye]
    looks: list[Look]

    def open(self, index: int, size: int | None = None) -> Image.Image:
        return _dye_garment(self.garments[index], self.dyes[index])

    def subjects(self) -> Tensor:
        return first_equal(self.looks)


def read(config: DataSettings) -> Dataset:
    return _generate()[0]


def read_pairs(config: DataSettings) -> Dataset:
    """Give each of wardrobe's images two captions. Images that look the same share both."""
    dataset, images = _generate()
    texts: dict[str, int] = {}

    def pairs(indices: Tensor) -> Tensor:
        captioned = [(image, text) for image in indices.tolist() for text in _describe_look(images.looks[image])]
        return torch.tensor([(image, texts.setdefault(text, len(texts)), image) for image, text in captioned])

    gallery = dataset.evaluation[0].gallery[:PAIR_SCORED_IMAGES]  # of garments that no training image shows
    train = pairs(torch.arange(PAIR_TRAIN_IMAGES))
    queries = Queries(pairs(gallery), gallery)
    return kept_apart(Dataset("wardrobe_pairs", images, list(texts), train, [queries], PAIR_PROTOCOL))


def looks() -> list[Look]:
    """Return the true category, colour and pattern of each of wardrobe's images."""
    return _generate()[1].looks


@cache
def _generate() -> tuple[Dataset, _DyedGarments]:
    random = Random(0)
    with np.load(Path(__file__).parent / "assets" / "garments.npz") as archive:
        garments = archive["garments"]  # [10, 300, 28, 28]
    members = _draw_sets(garments[:, :TRAIN_GARMENTS], TRAIN_SETS, random)
    members += _draw_sets(garments[:, TRAIN_GARMENTS:], EVALUATION_SETS, random)
    images = _dye_all(members, random)
    text_index: dict[str, int] = {}

    def triplets(sets: Tensor, per_set: int) -> Tensor:
        rows = []
        for indices in sets.tolist():
            for reference, target in random.sample(list(permutations(indices, 2)), per_set):
                text = _describe_change(images.looks[reference], images.looks[target], random)
                rows.append((reference, text_index.setdefault(text, len(text_index)), target))
        return torch.tensor(rows)

    train_sets, evaluation_sets = torch.arange(len(images)).view(-1, SET_SIZE).split(TRAIN_SETS)
    train = triplets(train_sets, TRIPLETS_PER_SET)
    subsets = evaluation_sets.repeat_interleave(QUERIES_PER_SET, dim=0)
    queries = Queries(triplets(evaluation_sets, QUERIES_PER_SET), evaluation_sets.flatten(), subsets)
    groups = train[:, 0] // SET_SIZE
    return Dataset("wardrobe", images, list(text_index), train, [queries], SUBSET_PROTOCOL, train_groups=groups), images


def _draw_sets(garments: np.ndarray, count: int, random: Random) -> list[tuple[Look, np.ndarray]]:
    outlines = (garments > 40).reshape(*garments.shape[:2], -1)  # [10, garments, 784]
    members = []
    for _ in range(count):
        set_looks = _draw_looks(random)
        categories = [CATEGORIES.index(look.category) for look in set_looks]
        chosen = [(categories[0], random.randrange(garments.shape[1]))]
        closest = {
            category: (outlines[category] ^ outlines[chosen[0]]).sum(1).argsort(stable=True)[:CLOSEST].tolist()
            for category in set(categories)
        }
        for category in categories[1:]:
            unused = [(category, index) for index in closest[category] if (category, index) not in chosen]
            chosen.append(random.choice(unused))
        members += [(look, garments[garment]) for look, garment in zip(set_looks, chosen, strict=True)]
    return members


def _draw_looks(random: Random) -> list[Look]:
    """Draw six different looks, each one step from an earlier one."""
    drawn = [Look(random.choice(CATEGORIES), random.choice(list(COLOURS)), random.choice(PATTERNS))]
    while len(drawn) < SET_SIZE:
        parent = random.choice(drawn)
        neighbours = [pair[1 - pair.index(parent.category)] for pair in NEIGHBOURS if parent.category in pair]
        options = {"category": neighbours, "colour": list(COLOURS), "pattern": list(PATTERNS)}
        attribute = random.choice([name for name, values in options.items() if values])
        look = parent._replace(**{attribute: random.choice(options[attribute])})
        if look not in drawn:
            drawn.append(look)
    return drawn


def _dye_all(members: list[tuple[Look, np.ndarray]], random: Random) -> _DyedGarments:
    """Images are drawn on demand, so a digest covers all that decides one: garment, dye and version."""
    set_looks = [look for look, _ in members]
    garments = [garment for _, garment in members]
    dyes = [
        Dye(look.colour, look.pattern, random.uniform(-6, 6), random.uniform(7, 11), (random.random(), random.random()))
        for look in set_looks
    ]
    digests = [digest(DYE_VERSION, garment.tobytes(), repr(dye)) for garment, dye in zip(garments, dyes, strict=True)]
    names = [f"garment_{index:04d}" for index in range(len(members))]
    return _DyedGarments(names, digests, garments, dyes, set_looks)


def _dye_garment(garment: np.ndarray, dye: Dye) -> Image.Image:
    """Dye a garment ([28, 28] uint8, bright on black), and put it on white. Its folds survive as shading."""
    enlarged = Image.fromarray(garment).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    grey = np.asarray(enlarged, dtype=np.float32)[..., None]  # [64, 64, 1]
    cover = np.clip((grey - 15) / 50, 0, 1)
    shading = np.clip(0.55 + 0.45 * grey / np.median(garment[garment > 10]), 0, 1.1)

    hue, saturation, value = COLOURS[dye.colour]
    base = np.array(colorsys.hsv_to_rgb((hue + dye.hue_shift) / 360 % 1, saturation, value))
    cloth = np.where(_motif(dye)[..., None], 0.25 * base + 0.75, base) * shading  # [64, 64, 3]
    return Image.fromarray((255 * np.clip(cover * cloth + 1 - cover, 0, 1)).round().astype(np.uint8))


def _motif(dye: Dye) -> np.ndarray:
    """Tell where the pattern lightens the cloth: [64, 64] bool."""
    rows, columns = np.indices((SIZE, SIZE)) / dye.period
    down = (rows + dye.phase[0]) % 1
    across = (columns + dye.phase[1]) % 1
    match dye.pattern:
        case "horizontal stripes":
            return down < 0.35
        case "vertical stripes":
            return across < 0.35
        case "dots":
            return np.hypot(down - 0.5, across - 0.5) < 0.25
        case "checks":
            return (down < 0.5) ^ (across < 0.5)
    return np.zeros((SIZE, SIZE), dtype=bool)


def _describe_change(old: Look, new: Look, random: Random) -> str:
    """Write a text such as "is teal instead of orange and has no stripes"."""
    clauses = []
    if old.category != new.category:
        was, now = (_WITH_ARTICLE.get(look.category, f"a {look.category}") for look in (old, new))
        clauses.append(random.choice(_replacements("is", was, now)))
    if old.colour != new.colour:
        options = [*_replacements("is", old.colour, new.colour), f"comes in {new.colour}"]
        clauses.append(random.choice(options))
    if old.pattern != new.pattern:
        clauses.append(random.choice(_pattern_clauses(old.pattern, new.pattern)))
    random.shuffle(clauses)
    return " and ".join(filter(None, [", ".join(clauses[:-1]), clauses[-1]]))


def _describe_look(look: Look) -> tuple[str, str]:
    """Write two captions, such as "a coat in red with dots" and "dotted red coat"."""
    garment = _WITH_ARTICLE.get(look.category, f"a {look.category}")
    pattern = "no pattern" if look.pattern == "plain" else look.pattern
    adjective = _ADJECTIVES.get(look.pattern, "plain")
    return f"{garment} in {look.colour} with {pattern}", f"{adjective} {look.colour} {look.category}"


def _replacements(verb: str, was: str, now: str) -> list[str]:
    return [f"{verb} {now}", f"{verb} {now} instead of {was}", f"{verb} {now} rather than {was}"]


def _pattern_clauses(was: str, now: str) -> list[str]:
    if now == "plain":
        return ["is plain", "has no pattern", f"has no {was.split()[-1]}", "is a solid colour"]
    if was == "plain":
        return [f"has {now}", f"is {_ADJECTIVES[now]}", f"is {_ADJECTIVES[now]} instead of plain"]
    return [*_replacements("has", was, now), f"is {_ADJECTIVES[now]}"]
