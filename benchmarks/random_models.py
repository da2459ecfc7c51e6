"""Trainers of the real sizes over random features, which need no weights, no dataset and no network."""

from typing import Any

import torch

from conesep_lib import Config
from conesep_lib._support.devices import uses_bf16
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers import build_composer
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.methods import method_class
from conesep_lib.training import Trainer


def combiner_trainer(device: torch.device, triplets: int = 6000, stream: bool = False, **settings: Any) -> Trainer:
    """With the feature widths of `small`."""
    torch.manual_seed(0)
    spec = {"kind": "combiner", "image_width": 960, "text_width": 384, "shared_space": False}
    return _trainer(spec, torch.randn(triplets, 960), torch.randn(triplets, 384), device, stream, settings)


def qformer_trainer(device: torch.device, batch_size: int, stream: bool = False, **settings: Any) -> Trainer:
    """BLIP-2's full Q-Former over ViT-g's 257 tokens of 1,408 numbers, with four batches to an epoch."""
    torch.manual_seed(0)
    config = {"qformer": {"use_qformer_text_input": True}, "query_tokens": 32, "width": 256, "padding_id": 0}
    config["trains_norm"] = True
    images = torch.randn(
        4 * batch_size, 257, 1408, dtype=torch.float16, device="meta" if device.type == "meta" else "cpu"
    )
    texts = torch.randint(1, 30_000, (4 * batch_size, 32))
    settings = {"backbone": "blip2", "batch_size": batch_size, **settings}
    return _trainer({"kind": "qformer", "config": config}, images, texts, device, stream, settings)


def _trainer(
    spec: dict[str, Any],
    images: torch.Tensor,
    texts: torch.Tensor,
    device: torch.device,
    stream: bool,
    settings: dict[str, Any],
) -> Trainer:
    of_pairs = settings.pop("of_pairs", False)
    config = Config(**{"warmup_epochs": 0, **settings})
    image_table, text_table, noise = (FeatureTable.of(rows, device, stream) for rows in (images, texts, images[:128]))
    data = TrainingSet(Features(image_table, text_table, noise, of_pairs), torch.randint(len(images), (len(images), 3)))
    composer = build_composer(spec)
    composer.bf16 = uses_bf16(config.precision, device)
    return Trainer(composer, method_class(config.method)(config, data, composer))
