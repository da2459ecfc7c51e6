"""From measurements to each row's doubt: how much likelier they are if the row is wrong than if it is clean."""

import math
from dataclasses import dataclass
from functools import cached_property

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from conesep_lib.composers import Composer, embed_images, embed_queries
from conesep_lib.composers.features import Features
from conesep_lib.datasets.base import Dataset, RowDataset
from conesep_lib.datasets.table import TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.similarity import cosines, paired_cosines

PARTS = ("reference", "text", "target")
PROBLEMS = ("reversed", "says nothing", "text does not fit", "wrong reference", "wrong target", "placeholder image")
MISTAKES = {  # those that the audit plants, each with its problem and the part that it spoils
    "reversed": ("reversed", "reference"),
    "empty phrase": ("says nothing", "text"),
    "random text": ("text does not fit", "text"),
    "similar text": ("text does not fit", "text"),
    "random reference": ("wrong reference", "reference"),
    "random target": ("wrong target", "target"),
    "similar target": ("wrong target", "target"),
}
SUBTLE = ("similar text", "similar target")  # so like clean rows that any share of them would fit
SUBTLE_ODDS = 0.02  # so theirs is assumed: 1 to every 50 clean rows

STAND_INS = 32  # other rows whose reference, and then whose text, is tried in a row's place
RIVALS = 256  # other rows whose targets a row's own is compared with
DECAY = 2.0  # the precision of a Gaussian prior on the classifier's weights
LEAST_SHARE = 0.002  # of the table, imagined for each mistake
LEAST_SEPARATION = 0.75  # an audit that finds its own planted mistakes with a lower AUROC flags no row by its doubt
FLAGGING_ODDS = 1 / 3  # of being wrong


def log_mean_exp(values: Tensor, dim: int) -> Tensor:
    return values.logsumexp(dim) - math.log(values.shape[dim])


def log_lift(queries: Tensor, targets: Tensor, rivals: Tensor, tau: float) -> Tensor:
    """Return the log of how many times likelier each query [n, D] makes its target than the average rival: [n]."""
    return paired_cosines(queries, targets) / tau - log_mean_exp(cosines(queries, rivals) / tau, dim=1)


def evidence(composer: Composer, features: Features, triplets: Tensor, others: Tensor, tau: float) -> Tensor:
    """Return the log evidence for each row being clean, or wrong in each of PARTS: [N, 3] gives [N, 4], on the CPU.

    A wrong reference or text says nothing, so the lift is averaged over stand-ins for it. A wrong target is a rival,
    whose lift is 1. `others` [M, 3] are rows in random order, which lend the rivals and the stand-ins.
    """
    rivals = embed_images(composer, features.images, others[:RIVALS, 2])  # [M, (T,) D]

    def lift(rows: Tensor, targets: Tensor) -> Tensor:
        return log_lift(embed_queries(composer, features, rows), targets, rivals, tau)

    def without(column: int, rows: Tensor, targets: Tensor) -> Tensor:
        swapped = rows.repeat(len(others[:STAND_INS]), 1, 1)  # [K, n, 3]
        swapped[:, :, column] = others[:STAND_INS, column, None]
        return log_mean_exp(torch.stack([lift(each, targets) for each in swapped]), dim=0)

    chunks = []
    for rows in triplets.split(composer.inference_batch):
        targets = embed_images(composer, features.images, rows[:, 2])  # [n, (T,) D]
        clean = lift(rows, targets)
        chunks.append(torch.stack([clean, without(0, rows, targets), without(1, rows, targets), 0 * clean], dim=1))
    return torch.cat(chunks).cpu()


def doubt(log_evidence: Tensor) -> Tensor:
    """Return the log of the evidence for "wrong" over that for "clean": [N, 4] gives [N]. Higher is worse."""
    return log_mean_exp(log_evidence[:, 1:], dim=1) - log_evidence[:, 0]


def weigh(clues: dict[str, Tensor], mistake: Tensor, source: Tensor, kinds: tuple[str, ...]) -> tuple[Tensor, Tensor]:
    """Fit a linear classifier that tells planted mistakes from a table's rows. Return log ρ [N + n, K] and π [1 + K].

    The table is a mixture, π₀ p(x | clean) + Σ πₖ p(x | mistake k), so the shares π are fitted along with the evidence
    ρₖ(x) = p(x | mistake k) / p(x | clean). This is learning from positive and unlabelled data.

    Each clue [N + n] covers the table's N rows and then n planted ones. Each of those has its `mistake` [n], an index
    into the K `kinds`, and the row that is its `source` [n].
    """
    values = torch.stack(list(clues.values()), dim=1)
    count = len(values) - len(mistake)
    values = ((values - values[:count].mean(0)) / values[:count].std(0).clamp_min(1e-3)).clamp(-8, 8)
    # A planted phrase is new to the network, as a table's own is not. Other clues would find only the planted ones.
    heard = torch.tensor([[kind != "empty phrase" or clue == "emptiness" for kind in kinds] for clue in clues])
    subtle = torch.tensor([kind in SUBTLE for kind in kinds])
    trust = torch.ones(len(mistake))
    weights = torch.zeros(heard.shape, requires_grad=True)
    bias = torch.zeros(len(kinds), requires_grad=True)
    log_odds = torch.full((len(kinds),), -4.0, requires_grad=True)

    def model() -> tuple[Tensor, Tensor]:
        log_shares = pad(log_odds.masked_fill(subtle, math.log(SUBTLE_ODDS)), (1, 0)).log_softmax(0)
        return values @ (weights * heard) + bias, log_shares

    def loss() -> Tensor:
        """Score the guess of which pile each row is from: the table, or the copies with one mistake."""
        log_ratio, log_shares = model()
        of_table = (pad(log_ratio, (1, 0)) + log_shares).logsumexp(1, keepdim=True)
        sizes = mistake.bincount(trust, len(kinds)) / count
        piles = torch.cat([of_table, log_ratio + sizes.log()], dim=1).log_softmax(1)
        fit = piles[:count, 0].sum() + trust @ piles[count:].gather(1, 1 + mistake[:, None])[:, 0]
        total = -(fit + LEAST_SHARE * count * log_shares.sum() - DECAY / 2 * weights.square().sum()) / len(values)
        optimizer.zero_grad()
        total.backward()
        return total.detach()

    for _ in range(2):
        optimizer = torch.optim.LBFGS(
            [weights, bias, log_odds], max_iter=80, history_size=20, line_search_fn="strong_wolfe"
        )
        optimizer.step(loss)
        log_ratio, log_shares = (each.detach() for each in model())
        # A copy of a row that was wrong already teaches little: a reversed row, reversed again, is clean.
        trust = (pad(log_ratio, (1, 0)) + log_shares).softmax(1)[source, 0].clamp_min(1e-3)
    return log_ratio, log_shares.exp()


def as_table(dataset: Dataset) -> TableDataset:
    if not isinstance(dataset, TableDataset):
        raise ConeSepError(
            f"This step shows or edits a table's images and texts, and the dataset {dataset.name} is no table. To rank "
            "the rows of vectors, use write_audit(experiment, audit(experiment)), as docs/your-own-data.md shows."
        )
    return dataset


@dataclass(frozen=True)
class Audit:
    """What an audit concludes. It has one entry for each usable row of the table, in the table's order.

    It gives no share of wrong rows, because a hard clean row cannot be told from a near miss without the truth.
    """

    dataset: RowDataset
    fold: Tensor  # [N] the fold that held the row out
    by_network: Tensor  # [N, 4] `evidence`, from the model of that fold
    of_swaps: Tensor  # [N, 4] that, with the evidence of the linear model
    log_ratio: Tensor  # [N, K] the evidence of all the clues for each of `mistakes`, over that for a clean row
    shares: Tensor  # [1 + K] the weights that `weigh` gave to a clean row and to each mistake
    separation: float  # the AUROC of planted mistakes against the table's own rows
    oddness: Tensor  # [images] how unlike the table's other pictures
    placeholder_images: Tensor  # [images] bool
    repairs: Tensor  # [N, 2] a text and a target that each fit better than the row's own, or ABSENT
    mistakes: tuple[str, ...]  # the K that this data can have

    @property
    def table(self) -> TableDataset:
        return as_table(self.dataset)

    @property
    def triplets(self) -> Tensor:
        return self.dataset.rows[self.dataset.usable]

    @property
    def lines(self) -> Tensor:
        return torch.tensor(self.table.sheet.lines)[self.dataset.usable]

    @property
    def swaps(self) -> tuple[str, ...]:
        """The mistakes that `of_swaps` finds well."""
        return ("random text",) if self.dataset.of_pairs else ("random reference", "random target")

    @cached_property
    def evidence(self) -> Tensor:
        """The log evidence for a clean row, and for a wrong reference, text or target: [N, 4]."""
        by_part = self._gathered([MISTAKES[name][1] for name in self.mistakes], PARTS)
        scale = (len(PARTS) / self.shares[1:].sum()).log()  # `doubt` takes the mean over the parts
        learned = pad(by_part + scale, (1, 0))
        # `of_swaps` is made for parts swapped between rows, so it gets up to half the say where those abound.
        swaps = self.shares[1:][[name in self.swaps for name in self.mistakes]].sum()
        say = (2 * swaps / self.shares[1:].sum()).clamp(max=1).square() / 2
        return (1 - say) * learned + say * (self.of_swaps - self.of_swaps[:, :1])  # lerp makes NaN of a pair's −∞

    @property
    def placeholder(self) -> Tensor:
        """Which rows have a placeholder for an image: [N] bool."""
        return self.placeholder_images[self.triplets[:, [0, 2]]].any(1)

    @property
    def doubt(self) -> Tensor:
        """The doubt of each row: [N]. A placeholder fits everything a little, so its rows are put first by rule."""
        found = doubt(self.evidence)
        return found.masked_fill(self.placeholder, found.max().relu() + 1)

    @property
    def worst_first(self) -> Tensor:
        return self.doubt.argsort(descending=True, stable=True)

    @property
    def flagged(self) -> Tensor:
        """Which rows to read first: [N] bool. Bayes' rule turns a row's doubt into its odds of being wrong."""
        odds = self.doubt.exp() * (1 - self.shares[0]) / self.shares[0]
        return self.placeholder | ((odds >= FLAGGING_ODDS) & (self.separation >= LEAST_SEPARATION))

    @property
    def stop_after(self) -> int:
        """The number of flagged rows, which are the first of `worst_first`."""
        return int(self.flagged.sum())

    @property
    def problem(self) -> Tensor:
        """The likeliest problem of each row, supposing that it has one: [N], an index into PROBLEMS."""
        likeliest = self._gathered([MISTAKES[name][0] for name in self.mistakes], PROBLEMS).argmax(1)
        return likeliest.masked_fill(self.placeholder, PROBLEMS.index("placeholder image"))

    @property
    def problems(self) -> list[str]:
        """The name of each flagged row's problem, and an empty string for every other row."""
        by_row = zip(self.problem.tolist(), self.flagged.tolist(), strict=True)
        return [PROBLEMS[problem] if flagged else "" for problem, flagged in by_row]

    @property
    def suspect(self) -> Tensor:
        """The part that `problem` spoils: [N], an index into PARTS."""
        part_of = dict(MISTAKES.values()) | {"placeholder image": "target"}
        parts = torch.tensor([PARTS.index(part_of[problem]) for problem in PROBLEMS])[self.problem]
        only_the_reference = self.placeholder & ~self.placeholder_images[self.triplets[:, 2]]
        return parts.masked_fill(only_the_reference, PARTS.index("reference"))

    @property
    def advice(self) -> str:
        sentences = []
        if self.placeholder.any():
            sentences.append(f"The first {int(self.placeholder.sum()):,} rows seem to have a placeholder for an image.")
        if self.separation < LEAST_SEPARATION:
            sentences.append(
                f"The audit can hardly find the mistakes that it planted itself (AUROC {self.separation:.2f}), so its "
                "ranking means little. It needs more rows, or features that tell more."
            )
        else:
            sentences.append(
                f"Flagged for reading: the worst {self.stop_after:,} of {len(self.fold):,} rows. Some of them will be "
                "right, and some wrong rows lie further down, so read on until 20 rows running hold no mistake."
            )
        return " ".join(sentences)

    def to_frame(self) -> pd.DataFrame:
        """Return each row's `doubt`, and the `problem` of each flagged row."""
        return pd.DataFrame({"doubt": self.doubt.numpy(), "problem": self.problems}).rename_axis("row")

    def _gathered(self, group_of: list[str], groups: tuple[str, ...]) -> Tensor:
        """Return log Σ πₖ ρₖ over the mistakes of each group: [N, groups]."""
        weighted = self.log_ratio + self.shares[1:].log()
        return torch.stack([weighted[:, [each == group for each in group_of]].logsumexp(1) for group in groups], dim=1)
