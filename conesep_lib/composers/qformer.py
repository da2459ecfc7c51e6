"""The paper's composer: BLIP-2's Q-Former, trained over the tokens of its frozen ViT."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Blip2QFormerConfig, Blip2QFormerModel

from conesep_lib.composers.base import Composer
from conesep_lib.composers.features import Batch


class QFormer(Composer):
    """A prompt is a set of query tokens (32). Fc is read at the text's first token, Ft at every query token."""

    is_small = takes_pairs = False

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        sizes = Blip2QFormerConfig(**config["qformer"])
        self.width, self.word_width, self.padding_id = config["width"], sizes.hidden_size, config["padding_id"]
        self.qformer = Blip2QFormerModel(sizes)
        self.qformer.main_input_name = "query_embeds"  # or the next call warns that it has no word embeddings
        self.qformer.activation_checkpointing_enable()  # keep each layer's input only, and compute the rest again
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
        queries = prompts.shape[1]
        attended = torch.cat([words.new_ones(count, queries, dtype=torch.bool), words.ne(0).any(2)], dim=1)
        # Given in full, [B, 1, Q + L, Q + L], because transformers reads a shorter mask back from the device.
        mask = torch.zeros_like(attended, dtype=words.dtype).masked_fill_(~attended, -1e4)
        mask = mask[:, None, None].expand(-1, -1, queries + length, -1)
        words = words + self.position_embeddings.weight[:length]
        reference = self._rescaled(reference)
        first_words = [
            self._attend(
                query_embeds=torch.cat([prompt.expand(count, -1, -1), words], dim=1),
                query_length=queries,
                attention_mask=mask,
                encoder_hidden_states=reference,
            ).last_hidden_state[:, queries]
            for prompt in prompts
        ]
        return self.text_projection(torch.stack(first_words, dim=1))  # [B, P, D]

    def _project(self, image: Tensor) -> Tensor:
        image = self._rescaled(image)
        tokens = self._attend(query_embeds=self.prompt.expand(len(image), -1, -1), encoder_hidden_states=image)
        return self.vision_projection(tokens.last_hidden_state)  # [B, Q, D]

    def _attend(self, **inputs: Any) -> Any:
        """Without gradients there is no dropout, which attention on MPS would refuse."""
        self.qformer.train(self.training and torch.is_grad_enabled())
        try:
            return self.qformer(**inputs)
        finally:
            self.qformer.train(self.training)

    def _rescaled(self, tokens: Tensor) -> Tensor:
        return torch.addcmul(self.image_shift, tokens, self.image_scale) if self.trains_norm else tokens
