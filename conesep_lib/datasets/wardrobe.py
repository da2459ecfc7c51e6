"""The built-in set: Fashion-MNIST garments with generated dye and texts, in sets of six look-alikes."""

from dataclasses import dataclass
from functools import cache
from itertools import permutations
from pathlib import Path
from random import Random

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib._support.digests import digest
from conesep_lib.datasets.base import SUBSET_PROTOCOL, Dataset, Images, Queries, first_equal
from conesep_lib.datasets.captions import Look, describe_change
from conesep_lib.datasets.dye import COLOURS, PATTERNS, Dye, dye_garment
from conesep_lib.datasets.settings import DataSettings

__all__ = ["Look", "looks"]

CATEGORIES = (  # in Fashion-MNIST's order
    *("T-shirt", "trousers", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
)
NEIGHBOURS = (
    *(("T-shirt", "shirt"), ("shirt", "pullover"), ("pullover", "coat"), ("T-shirt", "dress")),
    *(("dress", "trousers"), ("sandal", "sneaker"), ("sneaker", "ankle boot")),
)
SET_SIZE = 6
TRAIN_SETS, TRIPLETS_PER_SET = 1000, 6
EVALUATION_SETS, QUERIES_PER_SET = 330, 5
TRAIN_GARMENTS = 225  # of each category's 300; evaluation has the rest
DYE_VERSION = "87235104a220363f2ca653205ea31ad8"  # any new text, whenever dye.py draws other pixels
CLOSEST = 10  # a member is one of this many garments nearest in outline to the set's first


@dataclass
class _DyedGarments(Images):
    names: list[str]
    digests: list[str]
    garments: list[np.ndarray]
    dyes: list[Dye]
    looks: list[Look]

    def open(self, index: int, size: int | None = None) -> Image:
        return dye_garment(self.garments[index], self.dyes[index])

    def subjects(self) -> Tensor:
        return first_equal(self.looks)


def read(config: DataSettings) -> Dataset:
    return _generate()[0]


def looks() -> list[Look]:
    """The true category, colour and pattern of each of wardrobe's images."""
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
                text = describe_change(images.looks[reference], images.looks[target], random)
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
    """Six different looks, each one step from an earlier one."""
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
    set_looks, garments = [look for look, _ in members], [garment for _, garment in members]
    dyes = [
        Dye(look.colour, look.pattern, random.uniform(-6, 6), random.uniform(7, 11), (random.random(), random.random()))
        for look in set_looks
    ]
    digests = [digest(DYE_VERSION, garment.tobytes(), repr(dye)) for garment, dye in zip(garments, dyes, strict=True)]
    names = [f"garment_{index:04d}" for index in range(len(members))]
    return _DyedGarments(names, digests, garments, dyes, set_looks)
