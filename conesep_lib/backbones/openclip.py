"""Backbones that open_clip builds: any of its pretrained CLIP models, and `small`."""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import open_clip
import torch
from PIL.Image import Image
from torch import Tensor

from conesep_lib.backbones.base import Backbone, Encoder
from conesep_lib.backbones.huggingface import errors_only, with_vocabulary

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_CONFIG = {
    "embed_dim": 384,
    "vision_cfg": {"timm_model_name": "resnet18.a1_in1k", "timm_pool": "avg", "timm_proj": "none"},
    "text_cfg": {
        "hf_model_name": MINILM,
        "hf_tokenizer_name": MINILM,
        "hf_pooler_type": "mean_pooler",
        "hf_proj_type": None,
        "context_length": 77,
    },
}


class PaddingEncoder(Encoder):
    """It gives one vector for each image and each text. Images are padded to a square."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = self.clip = model.eval()
        self.tokenizer = tokenizer
        preprocessing = open_clip.get_model_preprocess_cfg(model)
        size = preprocessing["size"]
        self.size = size if isinstance(size, int) else size[0]
        self.mean = tuple(preprocessing["mean"])
        self.deviation = tuple(preprocessing["std"])

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.clip.encode_image(pixels, normalize=True)

    def encode_texts(self, texts: list[str]) -> Tensor:
        return self.clip.encode_text(self.tokenizer(texts).to(self.device), normalize=True)

    def overflows(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts)
        with_more_room = self.tokenizer(texts, context_length=tokens.shape[1] + 1)
        return (with_more_room[:, :-1] != tokens).any(1)


class ClipEncoder(PaddingEncoder):
    """Images are cropped or squashed, and resized, as they were when the model was trained."""

    own_preprocessing = True
    may_use_bf16 = True

    def __init__(self, model: Any, tokenizer: Any, transform: Any) -> None:
        super().__init__(model, tokenizer)
        self.transform = transform

    def preprocess(self, picture: Image) -> Tensor:
        return self.transform(picture)


class SmallEncoder(PaddingEncoder):
    """`small` is ResNet-18 and MiniLM, two towers that were never trained together."""

    is_quick = True

    def composer_spec(self) -> dict[str, Any]:
        return {"kind": "combiner", "shared_space": False, "image_groups": [64, 128, 256, 512]}

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        # Colour and texture live in the early stages, so all four are pooled and joined.
        stages = self.clip.visual.forward_intermediates(pixels, indices=4, intermediates_only=True)
        return torch.cat([stage.mean((2, 3)) for stage in stages["image_intermediates"]], dim=1)

    def encode_texts(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts)
        longest = int((tokens != self.tokenizer.pad_token_id).sum(1).max())
        return self.clip.encode_text(tokens[:, :longest].to(self.device))


def load_small(backbone: Backbone) -> Encoder:
    with TemporaryDirectory() as folder:
        config = Path(folder, "conesep-small.json")
        config.write_text(json.dumps(SMALL_CONFIG), encoding="utf-8")
        open_clip.add_model_config(config)
    # timm and transformers load the towers, and raise if they cannot. open_clip would call that "partial".
    logger = logging.getLogger("open_clip.factory")
    logger.disabled = True
    try:
        with errors_only():  # MiniLM's unused pooler would be reported at length
            model = open_clip.create_model(config.stem, pretrained_image=True)
    finally:
        logger.disabled = False
    imagenet = {"size": backbone.image_size, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    open_clip.set_model_preprocess_cfg(model, imagenet)
    return SmallEncoder(model, checked_tokenizer(config.stem))


def load_clip(backbone: Backbone) -> Encoder:
    name = backbone.name
    architecture, tag = (name, None) if name.startswith(("hf-hub:", "local-dir:")) else name.split(":", 1)
    if tag:
        architecture = architecture.replace("/", "-")  # open_clip builds "ViT-B/32" but cannot look it up
    # OpenAI's weights run without complaint, but wrongly, in a model that lacks their activation.
    quick_gelu = bool(tag and open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu"))
    with errors_only():
        model, _, transform = open_clip.create_model_and_transforms(
            architecture, tag, force_quick_gelu=quick_gelu, require_pretrained=True
        )
    tokenizer = checked_tokenizer(architecture)
    return PaddingEncoder(model, tokenizer) if backbone.version == 1 else ClipEncoder(model, tokenizer, transform)


def checked_tokenizer(architecture: str) -> Any:
    tokenizer = open_clip.get_tokenizer(architecture)
    if hasattr(getattr(tokenizer, "tokenizer", None), "all_special_ids"):  # it wraps one of transformers
        with_vocabulary(tokenizer.tokenizer)
    return tokenizer
