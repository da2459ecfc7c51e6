"""The paper's composer: BLIP-2's Q-Former, trained over the tokens of its frozen ViT.

The layers and their weights are transformers'. The walk through them is ours, so that several prompts can share one
image's keys and values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import Blip2QFormerConfig, Blip2QFormerModel

from conesep_lib._support.devices import free_memory
from conesep_lib.composers.base import Composer
from conesep_lib.composers.features import Batch

KEPT_PER_FEATURE = 24  # numbers that a layer keeps for the backward pass, for each feature of each token
MEMORY_SHARE = 0.6  # of the free memory, which one pass may fill with them
# All but cuDNN's, which is reported to give NaN gradients for masked bf16 attention of our length (pytorch#196678).
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class QFormer(Composer):
    """A prompt is a set of query tokens (32). Fc is read at the text's first token, Ft at every query token."""

    is_small = False
    takes_pairs = False
    takes_half = True
    recomputes: bool | None = None  # whether the backward pass runs each layer again; None: if memory is short

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = Blip2QFormerConfig(**config["qformer"])
        self.width = config["width"]
        self.word_width = sizes.hidden_size
        self.padding_id = config["padding_id"]
        self.qformer = Blip2QFormerModel(sizes)
        for name, module in self.qformer.named_modules():
            if name.endswith("attention.attention"):  # versions of transformers differ in where they keep this rate
                module.attention_dropout = sizes.attention_probs_dropout_prob
        self.word_embeddings = nn.Embedding(sizes.vocab_size, self.word_width)
        self.position_embeddings = nn.Embedding(sizes.max_position_embeddings, self.word_width)
        self.prompt = nn.Parameter(0.02 * torch.randn(config["query_tokens"], self.word_width))
        self.negative_prompt = nn.Parameter(self.prompt.detach().clone())
        self.text_projection = nn.Linear(self.word_width, self.width)
        self.vision_projection = nn.Linear(self.word_width, self.width)
        self.trains_norm = config.get("trains_norm", False)
        if self.trains_norm:  # of the ViT's last LayerNorm
            self.image_scale = nn.Parameter(torch.ones(sizes.encoder_hidden_size))
            self.image_shift = nn.Parameter(torch.zeros(sizes.encoder_hidden_size))

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> Self:
        return cls(spec["config"])

    def pooled(self, batch: Batch) -> list[Tensor]:
        return [tokens.mean(1) for tokens in (batch.reference, self.embed_text(batch.text), batch.target)]

    def embed_text(self, text: Tensor) -> Tensor:
        return self.word_embeddings(text) * (text != self.padding_id)[..., None]  # [B, L, W]

    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        count, length = words.shape[:2]
        copies, queries = prompts.shape[:2]
        attended = torch.cat([words.new_ones(count, queries, dtype=torch.bool), words.ne(0).any(2)], dim=1)
        mask = torch.where(attended, 0.0, -1e4).repeat_interleave(copies, 0)[:, None, None]  # [B · P, 1, 1, Q + L]
        words = words + self.position_embeddings.weight[:length]
        tokens = torch.cat([prompts.expand(count, -1, -1, -1), words[:, None].expand(-1, copies, -1, -1)], dim=2)
        first_words = self._encode(tokens.flatten(0, 1), reference, mask)  # [B · P, 1, W]
        return self.text_projection(first_words.view(count, copies, -1))  # [B, P, D]

    def _project(self, image: Tensor) -> Tensor:
        return self.vision_projection(self._encode(self.prompt.expand(len(image), -1, -1), image))  # [B, Q, D]

    def _encode(self, tokens: Tensor, image: Tensor, mask: Tensor | None = None) -> Tensor:
        """Query tokens [B, Q, W] give the same shape. With words, [B · P, Q + L, W] give only the first word's."""
        layers = self.qformer.encoder.layer
        run = partial(checkpoint, _layer, use_reentrant=False) if self._must_recompute(tokens) else _layer
        with self._no_dropout_without_gradients():
            seen = iter(self._keys_and_values(image))
            tokens = self.qformer.dropout(self.qformer.layernorm(tokens))
            for layer in layers:
                keys_and_values = next(seen) if layer.has_cross_attention else None
                tokens = run(layer, tokens, len(self.prompt), mask, keys_and_values, layer is layers[-1])
        return tokens

    def _keys_and_values(self, image: Tensor) -> list[tuple[Tensor, ...]]:
        """Turn the image's tokens [B, T, E] into two [B, T, W] for each layer that looks at them, in one product."""
        blocks = [layer.crossattention.attention for layer in self.qformer.encoder.layer if layer.has_cross_attention]
        weight, bias = _stacked([each for block in blocks for each in (block.key, block.value)])
        if self.trains_norm:  # scaling the weights, and not the tokens, spares the gradient of every token
            bias = bias + (weight * self.image_shift).sum(1)
            weight = weight * self.image_scale
        projected = linear(image if self.bf16 else image.to(weight.dtype), weight, bias).split(self.word_width, dim=2)
        return list(zip(projected[::2], projected[1::2], strict=True))

    def _must_recompute(self, tokens: Tensor) -> bool:
        if not torch.is_grad_enabled():
            return False
        if self.recomputes is not None:
            return self.recomputes
        kept = KEPT_PER_FEATURE * tokens.numel() * len(self.qformer.encoder.layer)
        return kept * (3 if self.bf16 else 4) > MEMORY_SHARE * free_memory(tokens.device)  # bf16 keeps some in float32

    @contextmanager
    def _no_dropout_without_gradients(self) -> Iterator[None]:
        """Turn dropout off where no gradient is taken, since attention on MPS refuses it there."""
        if torch.is_grad_enabled() or not self.training:
            yield
            return
        self.qformer.eval()
        try:
            yield
        finally:
            self.qformer.train()


def _layer(layer: Any, tokens: Tensor, queries: int, mask: Tensor | None, image: Any, is_last: bool) -> Tensor:
    """All tokens attend to each other. Then the `queries` first ones attend to the keys and values of `image`."""
    own = layer.attention.attention
    has_words = tokens.shape[1] > queries
    asking, keys, values = linear(tokens, *_stacked([own.query, own.key, own.value])).chunk(3, dim=2)
    if has_words and is_last:  # nothing reads the other tokens
        first = slice(queries, queries + 1)
        return layer.feed_forward_chunk(
            _attend(layer.attention, tokens[:, first], asking[:, first], keys, values, mask)
        )

    tokens = _attend(layer.attention, tokens, asking, keys, values, mask)
    prompt, words = tokens.split([queries, tokens.shape[1] - queries], dim=1) if has_words else (tokens, None)
    if image:
        together = prompt.reshape(len(image[0]), -1, prompt.shape[2])  # [B, P · Q, W]: the prompts of each image
        asking = layer.crossattention.attention.query(together)
        prompt = _attend(layer.crossattention, together, asking, *image).view(prompt.shape)
    prompt = layer.feed_forward_chunk_query(prompt.contiguous())
    return prompt if words is None else torch.cat([prompt, layer.feed_forward_chunk(words.contiguous())], dim=1)


def _attend(block: Any, tokens: Tensor, asking: Tensor, keys: Tensor, values: Tensor, mask: Any = None) -> Tensor:
    """Attend, add the residual and normalise. `tokens` and `asking` [B, N, W] look at [B, M, W]: [B, N, W]."""
    sizes = block.attention
    by_head = (each.unflatten(2, (sizes.num_attention_heads, -1)).transpose(1, 2) for each in (asking, keys, values))
    asking, keys, values = by_head  # [B, H, N or M, W / H]
    dropout = sizes.attention_dropout if sizes.training else 0.0
    with sdpa_kernel(ATTENTION_KERNELS):
        mixed = scaled_dot_product_attention(asking, keys, values, mask, dropout)
    return block.output(mixed.transpose(1, 2).flatten(2), tokens)


def _stacked(layers: list[nn.Linear]) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one layer that does the work of these."""
    return torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
