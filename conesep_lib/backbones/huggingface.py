"""CLIP-like models of transformers, such as SigLIP, each with its own image processor and tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.utils import has_file
from transformers.utils import logging as transformers_logging

from conesep_lib.backbones.base import Backbone, Encoder
from conesep_lib.errors import ConeSepError

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2_VOCABULARY = 256_000  # tokens; nothing else in its configuration tells it from SigLIP


class TransformersEncoder(Encoder):
    """One vector for each image and each text, in a shared space."""

    own_preprocessing = may_use_bf16 = True

    def __init__(self, source: str, version: int) -> None:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if not {"vision_config", "text_config"} <= vars(config).keys() or hasattr(config, "qformer_config"):
            raise ConeSepError(f"hf: takes an image tower with a text tower, and this is a {config.model_type} model.")
        if config.model_type == "siglip2":  # SigLIP 2's models of a fixed size have the type "siglip"
            raise ConeSepError(
                "it is a NaFlex model, which gives each image its own shape, and hf: takes models of one fixed size. "
                "Use one such as hf:google/siglip2-base-patch16-224."
            )
        self.needs_lower_case = config.model_type == "siglip" and config.text_config.vocab_size == SIGLIP2_VOCABULARY
        self._lower_case = self.needs_lower_case and version > 1  # older run folders were trained on texts as typed
        self.model = self.clip = pretrained_model(AutoModel, source, config)
        self.tokenizer = pretrained_tokenizer(source)
        self.processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        self.size = config.vision_config.image_size
        self.length = min(self.tokenizer.model_max_length, config.text_config.max_position_embeddings)

    def preprocess(self, picture: Image) -> Tensor:
        return self.processor(images=picture, return_tensors="pt", input_data_format="channels_first").pixel_values[0]

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return normalize(self.clip.get_image_features(pixel_values=pixels).pooler_output.float(), dim=1)

    def encode_texts(self, texts: list[str]) -> Tensor:
        # SigLIP reads a text's vector at the last position, so every text is padded to the full length.
        tokens = self.tokenizer(
            self._plain(texts), padding="max_length", truncation=True, max_length=self.length, return_tensors="pt"
        )
        return normalize(self.clip.get_text_features(**tokens.to(self.device)).pooler_output.float(), dim=1)

    def overflows(self, texts: list[str]) -> Tensor:
        return longer_than(self.length, self.tokenizer, self._plain(texts))

    def _plain(self, texts: list[str]) -> list[str]:
        return [text.lower() for text in texts] if self._lower_case else texts

    def composer_spec(self) -> dict[str, Any]:
        return {"kind": "aligned"}


def load(backbone: Backbone) -> Encoder:
    with errors_only():  # SigLIP's configuration draws warnings about tokens that it never uses
        return TransformersEncoder(backbone.source or SIGLIP, backbone.version)


@contextmanager
def errors_only() -> Iterator[None]:
    transformers_logging.disable_progress_bar()
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def pretrained_model(architecture: Any, source: str, config: Any) -> Any:
    try:
        model, report = architecture.from_pretrained(
            source, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except OSError:
        if _has_weights(source, "pytorch_model.bin") and not _has_weights(source, "model.safetensors"):
            raise ConeSepError(
                "it has only .bin weights, which are pickles and can run code when loaded. If you trust them, convert "
                "them with AutoModel.from_pretrained(NAME).save_pretrained(FOLDER), and copy the model's tokenizer "
                "and preprocessor files to that folder."
            ) from None
        raise
    # transformers fills what a checkpoint lacks with random numbers, and only logs it.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} tensors of a {type(model).__name__}, such as {missing[0]}")
    return model


def _has_weights(source: str, file: str) -> bool:
    return has_file(source, file) or has_file(source, f"{file}.index.json")  # whole, or in shards


def pretrained_tokenizer(source: str, **options: Any) -> Any:
    """A user's "[SEP]" is words, not a marker."""
    return with_vocabulary(
        AutoTokenizer.from_pretrained(source, trust_remote_code=False, split_special_tokens=True, **options)
    )


def with_vocabulary(tokenizer: Any) -> Any:
    """Without its files, transformers builds a tokenizer that reads every word as unknown."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    return tokenizer


def longer_than(length: int, tokenizer: Any, texts: list[str]) -> Tensor:
    with_more_room = tokenizer(texts, truncation=True, max_length=length + 1).input_ids
    return torch.tensor([len(ids) > length for ids in with_more_room])
