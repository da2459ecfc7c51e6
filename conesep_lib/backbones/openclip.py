"""Any pretrained CLIP model of open_clip."""

from typing import Any

import open_clip
from PIL.Image import Image
from torch import Tensor

from conesep_lib.backbones.base import Backbone, Encoder
from conesep_lib.backbones.huggingface import errors_only, with_vocabulary


class PaddingEncoder(Encoder):
    """One vector for each image and each text. Images are padded to a square."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = self.clip = model.eval()
        self.tokenizer = tokenizer
        preprocessing = open_clip.get_model_preprocess_cfg(model)
        size = preprocessing["size"]
        self.size = size if isinstance(size, int) else size[0]
        self.mean, self.deviation = tuple(preprocessing["mean"]), tuple(preprocessing["std"])

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self.clip.encode_image(pixels, normalize=True)

    def encode_texts(self, texts: list[str]) -> Tensor:
        return self.clip.encode_text(self.tokenizer(texts).to(self.device), normalize=True)

    def overflows(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts)
        with_more_room = self.tokenizer(texts, context_length=tokens.shape[1] + 1)
        return (with_more_room[:, :-1] != tokens).any(1)

    def composer_spec(self) -> dict[str, Any]:
        return {"kind": "aligned"}


class ClipEncoder(PaddingEncoder):
    """Images are cropped or squashed, and resized, as they were when the model was trained."""

    own_preprocessing = may_use_bf16 = True

    def __init__(self, model: Any, tokenizer: Any, transform: Any) -> None:
        super().__init__(model, tokenizer)
        self.transform = transform

    def preprocess(self, picture: Image) -> Tensor:
        return self.transform(picture)


def load(backbone: Backbone) -> Encoder:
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
