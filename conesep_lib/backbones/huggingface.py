"""Backbones that transformers loads: CLIP-like models such as SigLIP, and BLIP-2, which is the paper's."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import layer_norm, normalize
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoTokenizer
from transformers.utils import has_file, logging
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from conesep_lib.backbones.base import Backbone, Encoder
from conesep_lib.errors import ConeSepError

SIGLIP = "google/siglip-base-patch16-224"
SIGLIP2_VOCABULARY = 256_000  # tokens; nothing else in its configuration tells it from SigLIP
PAPER_CHECKPOINT = "Salesforce/blip2-itm-vit-g"
TEXT_TOKENS = 32
PUNCTUATION = re.compile(r'[.!"()*#:;~]')  # which BLIP-2's own text processor takes out
# Listed by name, so that a run folder holds no path and leans on no default of transformers.
QFORMER_SETTINGS = (
    *("vocab_size", "max_position_embeddings", "hidden_size", "intermediate_size", "encoder_hidden_size"),
    *("num_hidden_layers", "num_attention_heads", "cross_attention_frequency", "hidden_act", "layer_norm_eps"),
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "use_qformer_text_input"),
)


class TransformersEncoder(Encoder):
    """A CLIP-like model with its own image processor and tokenizer. Its images and texts share a space."""

    own_preprocessing = True
    may_use_bf16 = True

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


class Blip2Encoder(Encoder):
    """BLIP-2's frozen ViT, whose tokens are cached, and the Q-Former that starts the composer.

    The ViT's last LayerNorm is trained, so its scale and shift belong to the composer.
    Version 1 of the features, which older run folders need, includes them, and keeps a text's punctuation.
    """

    mean = tuple(OPENAI_CLIP_MEAN)  # BLIP-2 keeps CLIP's
    deviation = tuple(OPENAI_CLIP_STD)
    max_aspect = 1.25

    def __init__(self, source: str, version: int) -> None:
        settings, _ = transformers.Blip2Config.get_config_dict(source)
        if settings.get("model_type") != "blip-2":  # transformers would build the full-size default
            raise ValueError("it has no config.json of a BLIP-2 model")
        config: Any = transformers.Blip2Config.from_dict(settings)
        config.qformer_config.use_qformer_text_input = True  # otherwise the layers that read text are not built
        self.model = self.blip2 = pretrained_model(transformers.Blip2ForImageTextRetrieval, source, config)
        self.size = config.vision_config.image_size
        self.version = version
        # Fc is read at the first token, so padding goes last.
        self.tokenizer = pretrained_tokenizer(source, padding_side="right", truncation_side="right")

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        vit = self.blip2.vision_model
        tokens = vit.encoder(inputs_embeds=vit.embeddings(pixels)).last_hidden_state
        norm = vit.post_layernorm
        tokens = norm(tokens) if self.version == 1 else layer_norm(tokens, norm.normalized_shape, eps=norm.eps)
        return tokens.half()  # [B, 257, 1408] for ViT-g

    def encode_texts(self, texts: list[str]) -> Tensor:
        """Return token ids [B, 32]. The layers that read them are trained, so nothing more can be cached."""
        tokens = self.tokenizer(self._plain(texts), padding="max_length", truncation=True, max_length=TEXT_TOKENS)
        return torch.tensor(tokens.input_ids, dtype=torch.int32)

    def overflows(self, texts: list[str]) -> Tensor:
        return longer_than(TEXT_TOKENS, self.tokenizer, self._plain(texts))

    def _plain(self, texts: list[str]) -> list[str]:
        return texts if self.version == 1 else [PUNCTUATION.sub(" ", text) for text in texts]

    def composer_spec(self) -> dict[str, Any]:
        config = self.blip2.config
        return {
            "kind": "qformer",
            "config": {
                "qformer": {name: getattr(config.qformer_config, name) for name in QFORMER_SETTINGS},
                "query_tokens": config.num_query_tokens,
                "width": config.image_text_hidden_size,
                "padding_id": self.tokenizer.pad_token_id,
                "trains_norm": self.version > 1,
            },
        }

    def composer_weights(self) -> dict[str, Tensor]:
        trained = ("qformer.", "embeddings.", "text_projection.", "vision_projection.")
        weights = {
            name.removeprefix("embeddings."): value
            for name, value in self.blip2.state_dict().items()
            if name.startswith(trained)
        }
        prompt = self.blip2.query_tokens.detach()[0]  # [Q, W]
        if self.version > 1:
            norm = self.blip2.vision_model.post_layernorm
            weights |= {"image_scale": norm.weight.detach(), "image_shift": norm.bias.detach()}
        return weights | {"prompt": prompt, "negative_prompt": prompt.clone()}


def load_clip(backbone: Backbone) -> Encoder:
    with errors_only():  # SigLIP's configuration draws warnings about tokens that it never uses
        return TransformersEncoder(backbone.source or SIGLIP, backbone.version)


def load_blip2(backbone: Backbone) -> Encoder:
    with errors_only():
        return Blip2Encoder(backbone.source or PAPER_CHECKPOINT, backbone.version)


@contextmanager
def errors_only() -> Iterator[None]:
    """Hide the warnings and progress bars of transformers and of the hub while a model loads, and no longer."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    had_bars = logging.is_progress_bar_enabled()
    hub_had_bars = not are_progress_bars_disabled()
    logging.disable_progress_bar()  # the hub's too
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
        (enable_progress_bars if hub_had_bars else disable_progress_bars)()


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
    missing = sorted(report["missing_keys"])
    if missing:
        raise ValueError(f"it lacks {len(missing)} tensors of a {type(model).__name__}, such as {missing[0]}")
    return model


def _has_weights(source: str, file: str) -> bool:
    return has_file(source, file) or has_file(source, f"{file}.index.json")  # whole, or in shards


def pretrained_tokenizer(source: str, **options: Any) -> Any:
    """Load a tokenizer that reads a user's "[SEP]" as words, and not as a marker."""
    return with_vocabulary(
        AutoTokenizer.from_pretrained(source, trust_remote_code=False, split_special_tokens=True, **options)
    )


def with_vocabulary(tokenizer: Any) -> Any:
    """Refuse the tokenizer that transformers builds when its files are missing, which knows no word."""
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    return tokenizer


def longer_than(length: int, tokenizer: Any, texts: list[str]) -> Tensor:
    with_more_room = tokenizer(texts, truncation=True, max_length=length + 1).input_ids
    return torch.tensor([len(ids) > length for ids in with_more_room])
