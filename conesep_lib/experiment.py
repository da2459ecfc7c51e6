"""From settings to something that can be trained: dataset → noise → frozen features → composer and method."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unicodedata import category, normalize

import torch
from torch import Tensor

from conesep_lib._support.devices import choose_device, explaining_memory, one_thread, uses_bf16
from conesep_lib._support.digests import derived_seed
from conesep_lib._support.progress import notice
from conesep_lib.backbones.base import Backbone
from conesep_lib.backbones.cache import FeatureCache, OwnVectors
from conesep_lib.composers import Composer, build_composer, composer_class
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.config import METHODS, OWN_DATA, Config
from conesep_lib.datasets import Dataset, corruption, load_dataset
from conesep_lib.datasets.settings import BUILT_IN
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import Retrieval, Scores, evaluate
from conesep_lib.methods import chosen_method, method_class
from conesep_lib.methods.base import Method
from conesep_lib.noise import NoiseRecord
from conesep_lib.training import Trainer

HELD_OUT_TO_STOP_EARLY = 0.2
LEAST_ROWS_TO_STOP_EARLY = 250  # fewer would leave too few held-out rows to choose by
DECIDES_FEATURES = (
    "dataset",
    "data_root",
    "encoding",
    "columns",
    "image_folder",
    "missing_images",
    "gallery",
    "exclude_reference",
    "backbone",
    "device",
)


@dataclass(frozen=True)
class Source:
    """A clean dataset with its features, which experiments of any noise and method can share."""

    dataset: Dataset
    features: Features
    cache: FeatureCache | OwnVectors
    text_counts: dict[str, int]  # triplets whose text is "empty", or "over_long" and so cut short
    seconds: float


class Experiment:
    """One run's data, with its noise."""

    def __init__(self, config: Config, source: Source) -> None:
        config = config.with_files_read().for_rows(len(source.dataset.train))
        self.config = config
        self.source = source
        self.features = source.features
        _check_methods(config, source.dataset)
        self.dataset, triplets, self.record = _with_noise(source.dataset, config)
        if len(self.dataset.texts) > len(source.dataset.texts):
            self.features = replace(source.features, texts=source.cache.texts(self.dataset.texts))
            source.cache.release_backbone()
        self.data = TrainingSet(self.features, triplets)
        widths = {"image_width": self.features.images.shape[-1], "text_width": self.features.texts.shape[-1]}
        self.composer_spec: dict[str, Any] = source.cache.composer_spec | widths
        if config.own("composer"):
            if len(self.features.images.shape) > 2:
                raise ConeSepError(f"composer: yours takes one vector an image, and {config.backbone} gives many.")
            groups = self.composer_spec.get("image_groups", [])
            self.composer_spec = {"kind": "own", "image_groups": groups, "of_pairs": self.dataset.of_pairs, **widths}
        self.composer_class = composer_class(self.composer_spec)

    def replace(self, **changes: Any) -> "Experiment":
        """Return the experiment with other settings, sharing these features if it can."""
        config = self.config.replace(**changes)
        if any(getattr(config, name) != getattr(self.config, name) for name in DECIDES_FEATURES):
            return prepare(config)
        return Experiment(config, self.source)

    @property
    def method_class(self) -> type[Method]:
        return chosen_method(self.config, self.dataset.task)

    @property
    def can_stop_early(self) -> bool:
        return len(self.data) >= LEAST_ROWS_TO_STOP_EARLY

    def spec_for(self, method: type[Method]) -> dict[str, Any]:
        """Return the spec from which that method's composer is built."""
        return self.composer_spec | method.composer_settings

    def trainer(self, data: TrainingSet | None = None, variant: type[Method] | None = None) -> Trainer:
        """Build a fresh model under this experiment's method, or a variant. One seed gives all the same composer."""
        data = self.data if data is None else data
        kind = variant or self.method_class
        config = self.config
        if kind.stops_early and self.can_stop_early:
            config = config.model_copy(update={"epochs": self._best_epoch(kind)})
        return self._trainer(config, data, kind)

    def _best_epoch(self, kind: type[Method]) -> int:
        """Find the epoch after which the val split, or else some held-out noisy rows, are retrieved best."""
        rest, scored = self.data, self.dataset.on_validation()
        if not self.dataset.validation:
            held = corruption.held_out_rows(self.dataset, HELD_OUT_TO_STOP_EARLY)
            rest = TrainingSet(self.features, self.data.triplets[~held])
            scored = corruption.scored_on(self.dataset, self.data.triplets[held])
        config = self.config.model_copy(update={"batch_size": min(self.config.batch_size, len(rest))})
        trial = self._trainer(config, rest, kind)
        scores = {}
        while trial.epoch < config.epochs:
            trial.train_epoch()
            with one_thread(trial.composer.is_small):
                scores[trial.epoch] = evaluate(trial.composer, self.features, scored).score
        return max(reversed(scores), key=scores.__getitem__)  # a tie is no reason to stop

    def _trainer(self, config: Config, data: TrainingSet, kind: type[Method]) -> Trainer:
        if kind.needs_prompts and not self.composer_class.has_prompts:
            raise ConeSepError(f"method: {kind.__name__} needs a built-in composer's prompts, which yours lacks.")
        own = self.config.own("composer")
        network = own.load() if own else None
        with torch.random.fork_rng(devices=[]):  # weights are drawn on the CPU, whatever the device
            torch.default_generator.manual_seed(derived_seed("weights", self.config.seed))
            composer = build_composer(self.spec_for(kind), network).to(self.features.device)
            if pretrained := self.source.cache.composer_weights():
                composer.load_state_dict(pretrained)
            if self.config.dropout != "auto":
                composer.set_dropout(self.config.dropout)
            composer.bf16 = uses_bf16(self.config.precision, self.features.device)
            composer.calibrate(data)
            method = kind(config, data, composer)
        if method.is_told_the_truth:
            method.get_buffer("clean").copy_(self.record.is_clean)
        return Trainer(composer, method)

    def evaluate(self, composer: Composer, for_curve: bool = False) -> Scores:
        """Score a composer. For a curve over the epochs, a dataset that has a val split is scored on that."""
        dataset = self.dataset.on_validation() if for_curve else self.dataset
        dataset.check_evaluation()
        with one_thread(composer.is_small):
            return evaluate(composer, self.features, dataset)

    @cached_property
    def untrained(self) -> Scores:
        """The scores of the composer before its first step."""
        return self.evaluate(self.trainer(variant=Method).composer)

    def retrieval(self, composer: Composer) -> Retrieval:
        """Rank the gallery for the evaluation queries (of the first category, where there are several)."""
        return Retrieval(composer, self.features, self.dataset.evaluation[0], self.dataset.protocol)


def prepare(config: Config) -> Experiment:
    """Read the dataset, encode whatever the cache lacks, and inject the noise. Cheap checks come first."""
    choose_device(config.device)
    chosen_method(config)
    if own := config.own("composer"):
        own.load()
    config = config.with_files_read()
    dataset = load_dataset(config)
    config = config.for_rows(len(dataset.train))
    _check_methods(config, dataset)
    noisy_dataset, _, _ = _with_noise(dataset, config)
    noisy_dataset.check_evaluation()
    if noisy_dataset.validation:
        noisy_dataset.on_validation().check_evaluation()
    if config.dataset in OWN_DATA:
        _say_what_was_chosen(config, dataset)
    return Experiment(config, encode(dataset, config))


def _say_what_was_chosen(config: Config, dataset: Dataset) -> None:
    if "method" in config.automatic:
        notice(
            f"The method is {config.method}, for {config.epochs} epochs over your {len(dataset.train):,} training "
            f"{dataset.task} in batches of {config.batch_size}."
        )
    if "sigma" in config.automatic and config.sigma == 0 and config.noise != "mixed":
        notice(f"Your own data gets no noise unless you give sigma, so noise {config.noise} is applied with sigma 0.")


def _check_methods(config: Config, dataset: Dataset) -> None:
    chosen_method(config, dataset.task)
    if config.compare_with in METHODS and dataset.task not in method_class(config.compare_with).tasks:
        raise ConeSepError(f"compare_with: {config.compare_with} cannot train on {dataset.task}. Choose another.")


def backbone_of(config: Config) -> Backbone:
    return Backbone(config.backbone, image_size=64 if config.dataset in BUILT_IN else 128)


def encode(dataset: Dataset, config: Config) -> Source:
    """Get the features of the dataset's images and texts, from the cache as far as it has them."""
    started = time.perf_counter()
    device = choose_device(config.device)
    with explaining_memory():
        cache = OwnVectors(dataset.vectors, device) if dataset.vectors else FeatureCache(backbone_of(config), device)
        if dataset.of_pairs and not composer_class(cache.composer_spec).takes_pairs:
            raise ConeSepError(f"backbone: {config.backbone} needs a reference image, and pairs have none. Use siglip.")
        features = Features(cache.images(dataset.images), cache.texts(dataset.texts), cache.noise(), dataset.of_pairs)
    used = torch.cat([dataset.train, *(queries.triplets for queries in dataset.evaluation)])[:, 1]
    empty = torch.tensor([not text.strip() for text in dataset.texts])
    text_counts = {"empty": int(empty[used].sum()), "over_long": int(cache.overflows(dataset.texts)[used].sum())}
    cache.release_backbone()
    unread = unreadable_texts(dataset.texts, features)
    if unread.any():
        notice(
            f"The backbone gives equal vectors to {int(unread.sum()):,} texts that differ, such as "
            f"{dataset.texts[int(unread.nonzero()[0])][:40]!r}, so it cannot read them. Translate them, or use a "
            "backbone that knows their language: -p backbone hf:REPO"
        )
    return Source(dataset, features, cache, text_counts, time.perf_counter() - started)


def unreadable_texts(texts: list[str], features: Features) -> Tensor:
    """Say which texts have the features of another, though their characters beyond ASCII differ: [len(texts)] bool."""
    meanings: dict[bytes, dict[str, list[int]]] = {}
    for number, text in enumerate(texts):
        if foreign := "".join(sign for sign in normalize("NFKD", text.casefold()) if _is_foreign(sign)):
            vector = (features.texts[torch.tensor([number])] * 1000).round().long().cpu().numpy().tobytes()
            meanings.setdefault(vector, {}).setdefault(foreign, []).append(number)
    unread = [number for alike in meanings.values() if len(alike) > 1 for each in alike.values() for number in each]
    return torch.zeros(len(texts), dtype=torch.bool).index_fill_(0, torch.tensor(unread, dtype=torch.long), True)


def _is_foreign(sign: str) -> bool:
    return not sign.isascii() and category(sign)[0] in "LNS"  # letters, numbers and symbols


def _with_noise(dataset: Dataset, config: Config) -> tuple[Dataset, Tensor, NoiseRecord]:
    own = config.own("noise")
    noise = (own.table or own.load()) if own else corruption.BUILT_IN[config.noise]
    dataset, triplets, record = corruption.with_noise(dataset, noise, config.sigma, config.seed, config.holdout)
    if len(triplets) < 2:
        raise ConeSepError(f"{dataset.name}: training needs two rows or more, and has {len(triplets)}. Add rows.")
    if config.batch_size > len(triplets):
        raise ConeSepError(
            f"batch_size: {config.batch_size} is more than the {len(triplets)} training {dataset.task}. "
            f"Use at most {len(triplets)}."
        )
    return dataset, triplets, record
