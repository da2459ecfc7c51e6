"""A user's plain network as a composer. It has `query` and `target`, and this file supplies all the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from conesep_lib.composers.combiner import OverVectors
from conesep_lib.errors import ConeSepError

SMALL = 5_000_000  # parameters


class OwnComposer(OverVectors):
    """Fneg is a learned linear map of Fc. An offset to the text would be cancelled by a BatchNorm that follows it."""

    has_prompts = False

    def __init__(self, spec: dict[str, Any], build: Any) -> None:
        image_width = spec["image_width"]
        super().__init__(spec.get("image_groups") or [image_width], spec["text_width"])
        self.name = getattr(build, "__name__", "it")
        self.word_width = spec["text_width"]
        self.network = _built(build, image_width, self.word_width)
        self.width = self._tried(torch.ones(3, image_width), torch.ones(3, self.word_width), spec["of_pairs"])
        self.is_small = sum(weights.numel() for weights in self.network.parameters()) < SMALL
        self.to_negative = nn.Linear(self.width, self.width, bias=False)
        for name in ("prompt", "negative_prompt"):  # only their number counts
            self.register_buffer(name, torch.zeros(1), persistent=False)

    def learners(self) -> list[nn.Parameter]:
        return list(self.network.parameters())

    def embed_text(self, text: Tensor) -> Tensor:
        return text[:, None]

    def _fuse(self, reference: Tensor, words: Tensor, prompts: Tensor) -> Tensor:
        query = self._call("query", reference, words[:, 0])
        return torch.stack([query, self.to_negative(normalize(query))], dim=1) if len(prompts) > 1 else query[:, None]

    def _project(self, image: Tensor) -> Tensor:
        return self._call("target", image)

    def _call(self, name: str, *inputs: Any) -> Tensor:
        """Call the network, and keep features that are not real out of the running means of its BatchNorm layers.

        GFQ's random features come without gradients. A method's stand-in for a part is one row, expanded to a batch.
        """
        paused: list[Any] = []
        if self.training and any(each is not None and each.stride(0) == 0 for each in inputs):
            paused = [layer for layer in self.network.modules() if getattr(layer, "track_running_stats", False)]
        self.network.train(self.training and torch.is_grad_enabled())
        try:
            for layer in paused:
                layer.track_running_stats = False
            vectors = getattr(self.network, name)(*inputs)
        finally:
            self.network.train(self.training)
            for layer in paused:
                layer.track_running_stats = True
        rows = inputs[-1].shape[0]  # `len` would fix the batch's size under torch.export
        if not (isinstance(vectors, Tensor) and vectors.is_floating_point() and vectors.shape[:-1] == (rows,)):
            found = f"{vectors.dtype} {list(vectors.shape)}" if isinstance(vectors, Tensor) else type(vectors).__name__
            raise ConeSepError(
                f"composer: {self.name}.{name} must return one float tensor of shape [B, D]. For B = {rows} it gave "
                f"{found}."
            )
        return vectors

    @torch.no_grad()
    def _tried(self, images: Tensor, texts: Tensor, of_pairs: bool) -> int:
        """Make a first call of each kind, and return D. Lazy layers get their weights here, before the optimiser."""
        try:
            query = self._call("query", None if of_pairs else images, texts)
            target = self._call("target", images)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            reference = "None, as on all pairs," if of_pairs else list(images.shape)
            raise ConeSepError(
                f"composer: {self.name} failed on a reference of {reference} with texts of {list(texts.shape)} and "
                f"images of {list(images.shape)}: {type(error).__name__}: {error}"
            ) from error
        if query.shape != target.shape:
            raise ConeSepError(
                f"composer: {self.name}.query gives vectors of width {query.shape[1]}, and target of width "
                f"{target.shape[1]}. They are compared with each other, so give both one width."
            )
        if not any(weights.requires_grad for weights in self.network.parameters()):
            raise ConeSepError(f"composer: {self.name} has no parameter to train.")
        return query.shape[1]


def _built(build: Any, image_width: int, text_width: int) -> nn.Module:
    if isinstance(build, nn.Module):
        raise ConeSepError("composer: give the class itself, and not an instance. Each run builds its own network.")
    try:
        network = build(image_width, text_width)
    except TypeError as error:
        raise ConeSepError(f"composer: it is built as CLASS(image_width, text_width), which failed: {error}") from error
    if not (isinstance(network, nn.Module) and all(hasattr(network, name) for name in ("query", "target"))):
        raise ConeSepError("composer: it must be an nn.Module with query(reference, text) and target(image).")
    known = {id(each) for each in (*network.modules(), *network.parameters())}
    for module in network.modules():
        for name, value in vars(module).items():
            held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
            if any(isinstance(each, nn.Module | nn.Parameter) and id(each) not in known for each in held):
                raise ConeSepError(
                    f"composer: {type(module).__name__}.{name} is a plain {type(value).__name__}, so the layers in it "
                    "would be neither trained nor saved. Use nn.ModuleList, nn.ModuleDict or nn.ParameterList."
                )
    return network


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Do what `load_state_dict` does, also for a user's buffer that starts as None, or grows, during training."""
    device = next(model.parameters()).device
    modules = dict(model.named_modules(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for key, saved in weights.items():
        owner, _, name = key.rpartition(".")
        has_grown = key in buffers and (buffers[key].shape, buffers[key].dtype) != (saved.shape, saved.dtype)
        if has_grown or getattr(modules.get(owner), name, "absent") is None:
            setattr(modules[owner], name, torch.empty_like(saved, device=device))
    model.load_state_dict(weights)
