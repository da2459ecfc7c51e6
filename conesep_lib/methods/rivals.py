"""The published methods for composed retrieval that the paper compares with, each adapted to our composer."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from conesep_lib.composers import Batch, Composer, TrainingSet, embed_images
from conesep_lib.config import Config
from conesep_lib.methods.base import Method, Verdict
from conesep_lib.methods.baselines import SmallLoss, infonce_by_row
from conesep_lib.nbl import robust_by_row, robust_loss
from conesep_lib.similarity import as_tokens, cosines

LEAST_TAU = 0.01  # of SPRC's and TME's learned temperature
BINS = 10  # of HABIT's mutual information
CHANCE_SHIFTS = (1, 2, 3, 4)  # coordinates paired off by a shift are unrelated
RADIUS = 0.01 * 256  # HABIT's DBSCAN has a radius of 0.01 in a batch of 256
CORE_POINTS = 10


class LearnedTemperature(nn.Module):
    """S/τ. What is learned is the log of a factor on τ, since the combiner's steps would throw τ itself about."""

    def __init__(self, tau: float) -> None:
        super().__init__()
        self.first = tau
        self.log_factor = nn.Parameter(torch.zeros(()))

    def forward(self, similarity: Tensor) -> Tensor:
        return similarity / (self.first * self.log_factor.exp()).clamp_min(LEAST_TAU)


class SPRC(Method):
    """SPRC (ICLR 2024): InfoNCE, with a sentence-level prompt that stands for the reference.

    The composer already turns the reference into a prompt for the text. SPRC adds one learned prompt for all
    references: the text must find the target from that alone, and each reference's own prompt is drawn towards it.
    We have no Q-Former to write that prompt, so the composer's vector for the reference stands in for it.
    """

    tasks = ("triplets",)
    text_only_weight = 0.4
    align_weight = 0.4

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.sentence_prompt = nn.Parameter(self.typical_reference())
        self.cooled = LearnedTemperature(config.tau)

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        words = composer.embed_text(batch.text)
        target = composer.target(batch.target)

        def contrasted(reference: Tensor) -> Tensor:
            return infonce_by_row(self.cooled(cosines(composer.compose(reference, words)[:, 0], target)), 1).mean()

        shared = self.sentence_prompt.expand_as(batch.reference)
        with torch.no_grad():
            aim = as_tokens(composer.target(shared)).mean(1)  # [B, D]
        own = as_tokens(composer.target(batch.reference)).mean(1)
        return {
            "infonce": contrasted(batch.reference),
            "text_only": self.text_only_weight * contrasted(shared),
            "align": self.align_weight * (own - aim).square().sum(1).mean(),
        }


class TME(SmallLoss):
    """TME (CVPR 2025): `small_loss`, plus a stand-in for the text and one for the reference.

    Warm-up has three phases: the composer alone, the stand-ins alone, and then all together.
    The authors' code gives them 3, 2 and 1 of its 30 epochs. Here they share `warmup_epochs` in that proportion.
    """

    tasks = ("triplets",)

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.to_words = nn.Linear(composer.width, composer.word_width)
        self.reference_prompt = nn.Parameter(self.typical_reference())
        self.cooled = LearnedTemperature(config.tau)
        self.pseudo_text_weight = 0.1 if config.dataset == "fashioniq" else 0.2  # as its authors set it

    @property
    def phase(self) -> str:
        sixths = 6 * self.progress / max(self.config.warmup_epochs, 1e-9)
        if not self.warming_up or sixths >= 5:
            return "all"
        return "composer" if sixths < 3 else "stand-ins"

    def trained_now(self) -> list[nn.Parameter] | None:
        return [*self.to_words.parameters(), self.reference_prompt] if self.phase == "stand-ins" else None

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        clean = self.clean[batch.ids]
        target = composer.target(batch.target)
        words = composer.embed_text(batch.text)  # [B, L, W], with padding as zeros

        def aligned(reference: Tensor, words: Tensor, rows: Tensor | None) -> Tensor:
            return robust_loss(self.cooled(cosines(composer.compose(reference, words)[:, 0], target)), 1, rows)

        terms = dict.fromkeys(("robust", "pseudo_text", "text_error", "prompted"), target.new_zeros(()))
        if self.phase != "stand-ins":
            terms["robust"] = aligned(batch.reference, words, clean)
        if self.phase == "composer":
            return terms
        pseudo_words = self.to_words(as_tokens(target - composer.target(batch.reference)))  # [B, T, W]
        mean_word = words.detach().sum(1) / words.ne(0).any(2).sum(1, keepdim=True).clamp_min(1)  # [B, W]
        # Relative to the words' size, which is free to grow: a raw error soon drowns the other terms.
        error = (pseudo_words.mean(1) - mean_word).square().mean(1) / mean_word.square().mean().clamp_min(1e-6)
        return terms | {
            "pseudo_text": self.pseudo_text_weight * aligned(batch.reference, pseudo_words, None),
            "text_error": (error * clean).sum() / clean.sum().clamp_min(1),
            "prompted": aligned(self.reference_prompt.expand_as(batch.reference), words, clean),
        }


def loyalty(probability: Tensor) -> Tensor:
    """Return r_ii = (p_ii + 1 − max_{j≠i} p_ij)/2 and r_ij = (p_ij + 1 − p_ii)/2: [B, B] gives [B, B]."""
    own = torch.eye(len(probability), dtype=torch.bool, device=probability.device)
    best_rival = probability.masked_fill(own, 0).amax(1, keepdim=True)
    return (probability + 1 - torch.where(own, best_rival, probability.diagonal()[:, None])) / 2


class Intent(Method):
    """INTENT (AAAI 2026), without its intervention on pixels, because our features are cached."""

    tasks = ("triplets",)
    loyalty_weight = 0.5

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        self.scale = nn.Parameter(torch.tensor(10.0))  # T

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        similarity = self.similarity(composer, batch)
        logits = self.scale * loyalty((similarity / self.config.tau).softmax(1))
        return {
            "robust": robust_loss(similarity, self.config.tau),
            "loyalty": -self.loyalty_weight * logits.log_softmax(1).diagonal().mean(),
        }


def binned(vectors: Tensor) -> Tensor:
    """Return each coordinate's bin, of equal ones between its vector's least and largest: [B, D] gives [B, D]."""
    least, largest = vectors.aminmax(dim=1, keepdim=True)
    return (BINS * (vectors - least) / (largest - least)).nan_to_num(0).long().clamp(0, BINS - 1)


def mutual_information(first: Tensor, second: Tensor) -> Tensor:
    """Measure it between two vectors' binned coordinates, row by row: [B, D] and [B or 1, D] give [B]."""
    cells = BINS * first + second
    counts = cells.new_zeros(len(cells), BINS**2).scatter_add_(1, cells, torch.ones_like(cells))
    joint = counts.view(-1, BINS, BINS) / cells.shape[1]
    independent = joint.sum(2, keepdim=True) * joint.sum(1, keepdim=True)
    return (joint * (joint.clamp_min(1e-12) / independent.clamp_min(1e-12)).log()).sum((1, 2))


def information(first: Tensor, second: Tensor) -> Tensor:
    """Return the mutual information, less what chance alone shows: [B, D] and [B or 1, D] give [B].

    The release fills its 100 cells from 8,192 values, where chance shows next to none. From one vector it shows much.
    """
    by_chance = torch.stack([mutual_information(first, second.roll(shift, 1)) for shift in CHANCE_SHIFTS]).mean(0)
    return (mutual_information(first, second) - by_chance).relu()


@torch.no_grad()
def cleanliness(query: Tensor, target: Tensor, tau: float) -> Tensor:
    """Return w_i = 1 / (1 + ρ(i, i) + |ρ(a, i) − ρ(i, a)|), where a is the row of least L_robust: [B]."""
    anchor = robust_by_row(cosines(query, target), tau).argmin(0, keepdim=True)
    queries = binned(query)
    targets = binned(as_tokens(target).mean(1))
    standard = information(queries[anchor], targets[anchor]).clamp_min(1e-12)

    def rho(first: Tensor, second: Tensor) -> Tensor:
        return (standard - information(first, second)).abs() / standard

    return 1 / (1 + rho(queries, targets) + (rho(queries[anchor], targets) - rho(queries, targets[anchor])).abs())


def outliers(values: Tensor) -> Tensor:
    """Find DBSCAN's noise points among [B] numbers. Unlike scikit-learn's, this never waits for the device."""
    near = (values[:, None] - values).abs() <= RADIUS / len(values)  # as many neighbours in any batch
    return ~(near & (near.sum(1) >= CORE_POINTS)).any(1)


class Habit(Method):
    """HABIT (AAAI 2026): weights from mutual information, held steady across epochs.

    We compare a triplet with itself in the last epoch. The authors' code compares positions in a batch, which would
    not work with our reshuffled batches.
    """

    tasks = ("triplets",)
    margin_weight = 0.1
    habit_weight = 10.0
    sharpness = 10.0

    # Each triplet as it was when last seen.
    seen: Tensor  # [N] bool, and likewise the next two
    outlier: Tensor
    dropped: Tensor
    weight: Tensor  # [N]
    query: Tensor  # [N, D]
    target: Tensor  # [N, (T,) D]

    def __init__(self, config: Config, data: TrainingSet, composer: Composer) -> None:
        super().__init__(config, data, composer)
        target_shape = embed_images(composer, data.features.images, data.triplets[:1, 2]).shape[1:]
        for name in ("seen", "outlier", "dropped"):
            self.register_buffer(name, torch.zeros(len(data), dtype=torch.bool))
        for name, shape in (("weight", ()), ("query", (composer.width,)), ("target", target_shape)):
            self.register_buffer(name, torch.zeros(len(data), *shape))

    def forward(self, composer: Composer, batch: Batch) -> dict[str, Tensor]:
        ids = batch.ids
        query = composer.query(batch.reference, batch.text)
        target = composer.target(batch.target)
        similarity = cosines(query, target)
        weight = cleanliness(query, target, self.config.tau)
        outlier = outliers(weight)
        dropped = outlier & self.outlier[ids]
        weight = weight * ~dropped

        last_weight = self.exchange(self.weight, ids, weight)
        last_similarity = cosines(self.exchange(self.query, ids, query), self.exchange(self.target, ids, target))
        self.outlier[ids] = outlier
        self.dropped[ids] = dropped
        self.seen[ids] = torch.ones_like(outlier)
        before = (self.sharpness * last_weight[:, None] * last_similarity).log_softmax(1)
        now = (self.sharpness * weight[:, None] * similarity).log_softmax(1)

        best_rival = (similarity - 3 * torch.eye(len(ids), device=ids.device)).amax(1)
        margin = 0.5 * (10**weight - 1) / 9
        return {
            "robust": robust_loss(similarity, self.config.tau, ~dropped),
            "margin": self.margin_weight * (margin + best_rival - similarity.diagonal()).relu().mean(),
            "habit": self.habit_weight * kl_div(before, now, reduction="none", log_target=True).mean(),
        }

    @torch.no_grad()
    def exchange(self, memory: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        """Store `values`, and return what they replace. A triplet not seen before is compared with itself."""
        last = torch.where(self.seen[ids].view(-1, *[1] * (values.ndim - 1)), memory[ids], values)
        memory[ids] = values
        return last

    def judge(self, composer: Composer) -> Verdict:
        return replace(super().judge(composer), trust=self.weight, clean=~self.dropped)
