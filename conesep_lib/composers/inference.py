"""Fc and Ft for many triplets or images at once, without dropout or gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers import Composer
from conesep_lib.composers.features import Features


@contextmanager
def inferring(composer: Composer) -> Iterator[None]:
    was_training = composer.training
    composer.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        composer.train(was_training)


def embed_queries(composer: Composer, features: Features, triplets: Tensor) -> Tensor:
    """Return Fc of each triplet: [N, 3] gives [N, D]."""
    with inferring(composer):
        chunks = triplets.split(composer.inference_batch)
        return torch.cat([composer.query(features.references(c[:, 0]), features.texts[c[:, 1]]) for c in chunks])


def embed_images(composer: Composer, images: FeatureTable, rows: Tensor) -> Tensor:
    """Return Ft of each image: [N] gives [N, (T,) D]."""
    with inferring(composer):
        return torch.cat([composer.target(images[chunk]) for chunk in rows.split(composer.inference_batch)])
