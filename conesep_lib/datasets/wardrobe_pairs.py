"""The built-in pairs: wardrobe's images, each with two captions. Images that look the same share both."""

from dataclasses import replace

import torch
from torch import Tensor

from conesep_lib.datasets import wardrobe
from conesep_lib.datasets.base import Dataset, Queries
from conesep_lib.datasets.captions import describe_look
from conesep_lib.datasets.pairs import as_pairs
from conesep_lib.datasets.settings import DataSettings

TRAIN_IMAGES, SCORED_IMAGES = 3000, 1000


def read(config: DataSettings) -> Dataset:
    triplets, looks = wardrobe.read(config), wardrobe.looks()
    texts: dict[str, int] = {}

    def pairs(images: Tensor) -> Tensor:
        captioned = [(image, text) for image in images.tolist() for text in describe_look(looks[image])]
        return torch.tensor([(image, texts.setdefault(text, len(texts)), image) for image, text in captioned])

    gallery = triplets.evaluation[0].gallery[:SCORED_IMAGES]  # of garments that no training image shows
    train, evaluation = pairs(torch.arange(TRAIN_IMAGES)), [Queries(pairs(gallery), gallery)]
    return as_pairs(replace(triplets, name="wardrobe_pairs", texts=list(texts), train=train, evaluation=evaluation))
