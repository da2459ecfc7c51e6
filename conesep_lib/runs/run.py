"""A run folder, opened: its numbers, its model, and search with that model."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conesep_lib._support.csv_files import read_by_triplet
from conesep_lib._support.devices import choose_device, uses_bf16
from conesep_lib._support.digests import derived_seed, seeded
from conesep_lib._support.own_code import Own
from conesep_lib._support.progress import notice
from conesep_lib.backbones import NO_BACKBONE
from conesep_lib.backbones.base import Backbone
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.composers import Composer, build_composer
from conesep_lib.composers.own import load_weights
from conesep_lib.config import Config
from conesep_lib.datasets import noise_file
from conesep_lib.errors import ConeSepError
from conesep_lib.methods import checks
from conesep_lib.methods.base import Verdict
from conesep_lib.noise import NoiseRecord
from conesep_lib.runs.folder import RunFolder
from conesep_lib.runs.search import (
    Index,
    Match,
    Picture,
    as_pictures,
    build_index,
    check_top,
    image_vectors,
    query_vectors,
    read_index,
)


def load_run(path: Path | str, device: str = "auto", composer: Any = "auto") -> "Run":
    """Open a run folder, which needs no dataset. An unfinished run gives the model of its last whole epoch.

    If it trained a network of your own, give that class again as `composer` to use the model.
    """
    return Run(Path(path), choose_device(device), Config(composer=composer).own("composer"))


def rebuilt(spec: dict[str, Any], network: Own, weights: dict[str, Tensor], seed: int) -> Composer:
    """Build the user's network afresh on the CPU, and give it these weights."""
    with seeded(seed):
        composer = build_composer(spec, network.load())
    try:
        load_weights(composer, weights)
    except (RuntimeError, TypeError) as error:
        raise ConeSepError(f"composer: the saved weights do not fit a newly built {network.label}. {error}") from None
    return composer


class Run:
    """Made by `train` or `load_run`."""

    def __init__(self, path: Path, device: torch.device, network: Own | None = None) -> None:
        folder = RunFolder(path)
        self._manifest = folder.manifest()
        self._device = device
        self._network = network
        self.path = folder.path
        self.config = folder.settings()
        self.finished = folder.finished
        if network and not self.config.own("composer"):
            raise ConeSepError(f"composer: {self.path} trained a built-in composer. Leave that argument out.")
        self.task: str = self._manifest.get("task", "triplets")  # or "pairs"
        self.history: list[dict[str, Any]]  # for each epoch: epoch, losses, score, recall, by_category
        if self.finished:
            self.history = folder.read_json("history.json")["epochs"]
            self._weights, notes = folder.read_tensors("weights.safetensors")
            self._probe = json.loads(notes.get("probe", "[]"))
        elif checkpoint := folder.checkpoint():
            state, progress = checkpoint
            self.history = progress.history
            self._probe = progress.probe
            self._weights = {k.removeprefix("composer."): v for k, v in state.items() if k.startswith("composer.")}
            notice(f"{self.path} is unfinished: this is its model after epoch {len(self.history)}.")
        else:
            raise ConeSepError(f"{self.path} holds no model yet. Run its command again.")

    @property
    def _folder(self) -> RunFolder:
        """Some files are read only when asked for, and by then a later run may have moved them to superseded/."""
        archive = RunFolder(self.path).archive(self._manifest["started"])
        return RunFolder(archive if archive.exists() else self.path)

    @cached_property
    def composer(self) -> Composer:
        if self.config.own("composer"):
            composer = self._own_composer()
        else:
            with seeded(0):
                composer = build_composer(self._manifest["composer"])
            composer.load_state_dict(self._weights, assign=True)
        composer.bf16 = uses_bf16(self.config.precision, self._device)
        composer.task = self.task
        return composer.to(self._device).eval()

    def _own_composer(self) -> Composer:
        if not self._network:
            raise ConeSepError(
                f"composer: {self.path} trained {self.config.composer}, and code that a run folder names is never run. "
                "Give it yourself: load_run(path, composer=CLASS), or composer='FILE.py:CLASS'."
            )
        spec = self._manifest["composer"]
        # Earlier releases stored no probe. The seed of training gives their networks the same unsaved random tensors.
        composer = rebuilt(spec, self._network, self._weights, derived_seed("weights", self.config.seed))
        if self._probe and not checks.probes_agree(checks.probe(composer, spec), torch.tensor(self._probe)):
            raise ConeSepError(
                f"composer: with the weights of {self.path}, this {self._network.label} gives other vectors than the "
                "network that was scored. Give the code as it was then, or train again."
            )
        return composer

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        if not self.finished:
            raise ConeSepError(f"{self.path} is unfinished. Run its command again to resume it.")
        return self._folder.read_json("metrics.json")

    @cached_property
    def verdict(self) -> Verdict:
        """Each training triplet's similarity and fidelity under the final model."""
        path = self._folder.path / "fidelity.csv"
        numbers = ["similarity", "fidelity", "trust"]
        table = read_by_triplet(path, numbers, self.metrics["counts"]["train"])
        if "clean" in table and table["clean"].dtype != bool:
            raise ConeSepError(f"{path} has a cell under clean that is neither True nor False. Restore it.")
        return Verdict(**{name: torch.tensor(table[name].tolist()) for name in (*numbers, "clean") if name in table})

    @cached_property
    def record(self) -> NoiseRecord:
        """Which training triplets were made wrong, and how."""
        count = self.metrics["counts"]["train"] if self.finished else None
        return noise_file.read_record(self._folder.path / "noise.csv", count)

    def embed_images(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """Return unit vectors in float32, from paths or PIL images: [N, D], or [N, 32, D] with BLIP-2."""
        pictures = as_pictures(images, "images")
        return image_vectors(self.composer, self._cache.checked_encoder, pictures).numpy()

    def embed_queries(self, references: Picture | Iterable[Picture] | None, texts: str | Iterable[str]) -> np.ndarray:
        """Return a float32 unit vector for each reference and its text: [N, D]. For pairs, `references` is None."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        return query_vectors(self.composer, self._cache.checked_encoder, references, texts).numpy()

    def search_texts(self, image: Picture, texts: Iterable[str], top: int = 10) -> list[tuple[str, float]]:
        """With a model of pairs, find the texts that best fit `image`, each with its similarity, best first."""
        check_top(top)
        different = [texts] if isinstance(texts, str) else list(dict.fromkeys(texts))
        similarity = self.embed_queries(None, different) @ self.embed_images([image])[0]
        return [(different[at], float(similarity[at])) for at in np.argsort(-similarity, kind="stable")[:top]]

    def index(self, images: Picture | Iterable[Picture], missing_images: str = "error") -> Index:
        """Make a gallery to search, from a folder or from a list of paths or PIL images."""
        return build_index(self.composer, self._cache, images, missing_images)

    def open_index(self, path: Path | str) -> Index:
        """Open an index that this model made, and that `Index.save` wrote."""
        return read_index(self.composer, self._cache, Path(path).expanduser())

    def search(
        self,
        reference: Picture | None,
        text: str,
        folder: Picture | Iterable[Picture],
        top: int = 10,
        missing_images: str = "error",
    ) -> list[Match]:
        """Search once, looking at every file of `folder` afresh. For many searches, keep `index(folder)`."""
        check_top(top)
        return self.index(folder, missing_images).search(reference, text, top)

    @cached_property
    def _cache(self) -> FeatureCache:
        stored = self._manifest["backbone"] | {"name": self.config.backbone}  # a local model may have moved
        if stored["name"] == NO_BACKBONE:
            raise ConeSepError(
                f"{self.path} was trained on embeddings, so it cannot read images or texts. Give your own vectors "
                "to run.composer.query(references, texts) and run.composer.target(images)."
            )
        cache = FeatureCache(Backbone(stored["name"], stored["image_size"], stored.get("version", 1)), self._device)
        if cache.weights_digest != stored["weights"]:
            raise ConeSepError(
                f"backbone: {stored['name']!r} now has other weights than when {self.path} was trained. "
                "Restore them, or train again."
            )
        return cache
