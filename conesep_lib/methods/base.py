"""What the training loop asks of a method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from conesep_lib import gfq
from conesep_lib._support.devices import to_device
from conesep_lib.composers import Batch, Composer, TrainingSet, embed_images, embed_queries, inferring
from conesep_lib.config import Config
from conesep_lib.similarity import cosines, paired_cosines, without

STEADY_SAMPLES = 128  # random triplets behind the boundary in a verdict; a training step uses K


@dataclass(frozen=True)
class Verdict:
    """A trained model's view of each training triplet: tensors of shape [N]."""

    similarity: Tensor  # S_ii
    fidelity: Tensor  # 𝓕, whether or not the method uses it
    trust: Tensor  # what the method itself ranks by; higher is cleaner
    clean: Tensor | None = None  # its clean set, if it keeps one


class Method(nn.Module):
    """Keep all state in parameters and buffers, and draw random numbers from `generator`.

    A run can then be resumed from its `state_dict`, and every process of a distributed run agrees.
    """

    options: dict[str, Any] = {}  # its own settings with their defaults; an instance has those of its run
    tasks: tuple[str, ...] = ("triplets", "pairs")
    on_pairs: "type[Method] | None" = None  # trained in this one's place, where pairs need other code
    composer_settings: dict[str, Any] = {}  # added to the spec from which its composer is built
    runs_distributed = True
    stops_early = False  # whether held-out training rows choose its number of epochs
    needs_prompts = False  # whether it reaches for `composer.prompt`, which a user's own network lacks
    is_told_the_truth = False  # a control's buffer `clean` is filled from the noise record; no method's is

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__()
        self.config = config
        self.data = data
        self.options = self.options | config.options
        self.generator = torch.Generator()  # the loop seeds it at each epoch
        self.epoch = 0
        self.progress = 0.0  # in epochs, with the part of this one that is done

    @property
    def warming_up(self) -> bool:
        return self.epoch < self.config.warmup_epochs

    @property
    def why_not_clean(self) -> str:
        """What it means for a row to lie outside the clean set of `judge`."""
        return "the method doubts this row, and may be mistaken"

    def start_epoch(self, composer: Composer) -> Tensor | None:
        """Look at all of `self.data` if need be, and perhaps return weights [N] to draw this epoch's rows by."""
        return None

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        """Return named scalar terms, already weighted: the loss is their sum."""
        raise NotImplementedError

    def trained_now(self) -> list[nn.Parameter] | None:
        """Return the only parameters that this step may change, or None for all."""
        return None

    def judge(self, composer: Composer) -> Verdict:
        """Say how far the trained model trusts each row."""
        similarity = paired_cosines(*self.embed_all(composer))
        return Verdict(similarity, gfq.fidelity(similarity, self.steady_boundary(composer)), trust=similarity)

    def concerns(self, verdict: Verdict) -> list[str]:
        """List what the user should be told about a finished run, each with its remedy."""
        return []

    def steady_boundary(self, composer: Composer) -> Tensor:
        """Estimate 𝔹 without dropout, and from many more samples than a step has."""
        some = self.data.batch(torch.randperm(len(self.data), generator=self.generator)[:STEADY_SAMPLES])
        with inferring(composer):
            return self.boundary(composer, some, STEADY_SAMPLES)

    @staticmethod
    def similarity(composer: Composer, batch: Batch) -> Tensor:
        """Return S [B, B]. On pairs, no text is pushed away from an image that it is paired with in another row."""
        query = composer.query(batch.reference, batch.text)
        target = composer.target(batch.target)
        return without(cosines(query, target), batch.also_right)

    def each_way(self, loss: Callable[..., Tensor], similarity: Tensor, *arguments: Any) -> Tensor:
        """Return `loss(S, *arguments)`. On pairs, average it over both directions of retrieval."""
        if not self.data.features.of_pairs:
            return loss(similarity, *arguments)
        return (loss(similarity, *arguments) + loss(similarity.T, *arguments)) / 2

    @torch.no_grad()
    def boundary(self, composer: Composer, batch: Batch, samples: int) -> Tensor:
        """Estimate 𝔹 from random triplets, each a text of the batch between two random images."""
        texts, references, targets = self.draw(batch, samples)
        reference, target = self.random_images(batch, references, targets)
        return gfq.boundary(composer.query(reference, batch.text[texts]), composer.target(target))

    def draw(self, batch: Batch, samples: int) -> Tensor:
        """Draw three rows of the batch for each sample: [3, samples]."""
        return to_device(torch.randint(len(batch), (3, samples), generator=self.generator), batch.ids.device)

    def random_images(self, batch: Batch, references: Tensor, targets: Tensor) -> tuple[Any, Tensor]:
        """Return these rows' images if the sampler is empirical, and else as many sets of random features."""
        if self.config.sampler == "empirical":
            return batch.images(references, targets)
        drawn = gfq.random_features(batch.target, 2 * len(targets), self.config.sampler, self.generator)
        reference, target = drawn.chunk(2)
        return None if batch.reference is None else reference, target

    def typical_reference(self) -> Tensor:
        """Return features that stand for no image in particular: the mean of a batch's references."""
        return self.data.batch(torch.arange(min(len(self.data), self.config.batch_size))).reference.mean(0)

    def embed_all(self, composer: Composer) -> tuple[Tensor, Tensor]:
        """Return Fc [N, D] and Ft [N, (T,) D] of the whole training set."""
        features = self.data.features
        triplets = self.data.triplets
        return embed_queries(composer, features, triplets), embed_images(composer, features.images, triplets[:, 2])

    def random_batches(self) -> tuple[Tensor, ...]:
        """Shuffle the rows into batches of about the training size, and leave none out."""
        order = torch.randperm(len(self.data), generator=self.generator).to(self.data.features.device)
        return order.tensor_split(max(1, len(order) // self.config.batch_size))
