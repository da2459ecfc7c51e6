"""The audit: plant known mistakes in copies of the rows, and let models that never saw a fold judge it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from conesep_lib._support.devices import explaining_memory, one_thread
from conesep_lib._support.digests import derived_seed
from conesep_lib._support.progress import notice, progress_bar
from conesep_lib.audit.clues import POOL, Judge, Surroundings, better_captions, linear_vectors, pair_clues, tamed
from conesep_lib.audit.doubt import MISTAKES, PARTS, SUBTLE, Audit, doubt, weigh
from conesep_lib.composers import Composer
from conesep_lib.composers.features import Features, TrainingSet
from conesep_lib.config import Config
from conesep_lib.datasets.base import ABSENT, RowDataset, is_among
from conesep_lib.datasets.table import ROWS_PER_LABEL, TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import auroc
from conesep_lib.experiment import Experiment, encode
from conesep_lib.methods import chosen_method, links
from conesep_lib.methods.base import Method

FOLDS = 4
MAX_FOLDS = 10
MIN_PAIRS = 10  # different pairs of images; with fewer, some fold would be empty
FEW_ROWS = 500
PLANTED = 800  # copies for each mistake
EMPTY_PHRASES = (  # none is among those of realistic noise, on which the audit is marked
    *("something else", "another product", "no description", "not sure", "I want this instead", "a good choice"),
    *("more my taste", "it has changed", "they differ", "much alike", "as shown", "more beautiful", "none", "ok"),
)


@dataclass(frozen=True)
class Rows:
    """The table's N usable rows, followed by n copies that have one known mistake each."""

    triplets: Tensor  # [N + n, 3]
    source: Tensor  # [N + n] the row of the table that each is, or copies
    mistake: Tensor  # [n] an index into the mistakes that this data can have
    fold: Tensor  # [N + n]
    teaches: Tensor  # [N + n] bool: whether the models of the other folds may learn from it
    order: Tensor  # [N] the table's rows, shuffled

    @property
    def is_real(self) -> Tensor:
        return torch.arange(len(self.triplets)) < len(self.order)


@contextmanager
def plain_torch() -> Iterator[None]:
    """Train in float32 and with gradients, whatever mode the caller is in."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        torch.set_default_dtype(default)


@plain_torch()
def audit(experiment: Experiment, folds: int = FOLDS) -> Audit:
    """Rank every row by doubt. Each fold is judged by models that were trained, in memory, on the other folds.

    Held-out rows are judged too, but no model learns from them. So no proposal can carry them into a cleaned table.
    """
    config = experiment.config
    dataset = experiment.dataset
    check_settings(config, folds)
    assert isinstance(dataset, RowDataset)
    triplets = dataset.rows[dataset.usable]
    if len(triplets) < FEW_ROWS:
        notice(f"With {len(triplets)} rows the models have little to learn from, so treat the ranking as a hint.")
    generator = torch.Generator().manual_seed(derived_seed("audit", config.seed))
    fold, teaches = _deal(dataset, folds, generator)
    order = torch.randperm(len(triplets), generator=generator)

    kinds = _possible_mistakes(dataset)
    data = TrainingSet(_features(experiment, EMPTY_PHRASES if "empty phrase" in kinds else ()), triplets)
    phrases = torch.arange(len(dataset.texts), len(data.features.texts))

    with explaining_memory(config.batch_size), one_thread(experiment.composer_class.is_small):
        untrained = experiment.trainer(data, Method).composer
        near = Surroundings(untrained, data.features, triplets[order], dataset.images.first_copies(), phrases)
        copies, source, mistake = _plant(triplets, fold, kinds, near, generator)
        source = torch.cat([torch.arange(len(triplets)), source])
        teaches = torch.cat([teaches, torch.zeros(len(copies), dtype=torch.bool)])
        rows = Rows(torch.cat([triplets, copies]), source, mistake, fold[source], teaches, order)
        clues, repairs = _judge(experiment, TrainingSet(data.features, rows.triplets), rows, untrained, near)
        return _conclude(dataset, rows, clues, repairs, near)


def check_settings(config: Config, folds: object) -> None:
    if type(folds) is not int or not 2 <= folds <= MAX_FOLDS:
        raise ConeSepError(f"folds: {folds!r} is not valid; give a whole number from 2 to {MAX_FOLDS}.")
    if config.dataset not in ("table", "embeddings") or config.sigma or config.holdout:
        raise ConeSepError(
            "An audit takes a table or an .npz file of vectors as it is, so sigma and holdout must be 0. Use "
            "prepare_table(data_root=FILE), or find_wrong for arrays."
        )
    if chosen_method(config).is_told_the_truth:
        raise ConeSepError(
            f"method: {config.method} must be told which rows are wrong, so it cannot audit. Choose another."
        )


def image_pairs(dataset: RowDataset) -> Tensor:
    """Return a number for each usable row, shared by rows about the same images, in either order and by any name."""
    rows = dataset.rows[dataset.usable]
    pictures = dataset.images.first_copies()[rows[:, [0, 2]]]
    different, pairs = pictures.sort(dim=1).values.unique(dim=0, return_inverse=True)
    name = dataset.sheet.name if isinstance(dataset, TableDataset) else "The data"
    if len(different) < MIN_PAIRS:
        raise ConeSepError(
            f"{name} has {len(different)} different {'' if dataset.of_pairs else 'pairs of '}images, and an audit "
            f"needs at least {MIN_PAIRS}, since each row is judged by a model trained on the others. Add rows, or "
            "check these by eye."
        )
    if dataset.of_pairs and len(rows[:, 1].unique()) == 1:
        raise ConeSepError(f"{name} has the same text in every row, so no text can fit better than another.")
    return pairs


def _deal(dataset: RowDataset, folds: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Return each row's fold, and whether models may learn from it: [N] each. The same images go together."""
    pairs = image_pairs(dataset)
    fold = (torch.randperm(int(pairs.max()) + 1, generator=generator) % folds)[pairs]
    teaches = ~torch.isin(pairs, pairs[dataset.held_out[dataset.usable]])
    if teaches.sum() - fold.bincount(teaches.float()).max() < 2:
        raise ConeSepError("Nearly every row is held out, which leaves the audit none to learn from. Mark more train.")
    return fold, teaches


def _features(experiment: Experiment, phrases: tuple[str, ...]) -> Features:
    """Return a table's features with those of `phrases` after its texts, or a user's vectors once they are tamed."""
    dataset = experiment.dataset
    if dataset.vectors:
        vectors = dataset.vectors._replace(images=tamed(dataset.vectors.images), texts=tamed(dataset.vectors.texts))
        return encode(replace(dataset, vectors=vectors), experiment.config).features
    texts = experiment.source.cache.texts([*dataset.texts, *phrases])
    experiment.source.cache.release_backbone()
    return replace(experiment.features, texts=texts)


def _possible_mistakes(dataset: RowDataset) -> tuple[str, ...]:
    """A pair that does not fit counts as a wrong text. Neither a vector nor a class label is taken for a phrase."""
    of_labels = dataset.of_pairs and ROWS_PER_LABEL * len(dataset.texts) <= len(dataset.rows)
    names = [name for name, (_, part) in MISTAKES.items() if part == "text" or not dataset.of_pairs]
    return tuple(name for name in names if name != "empty phrase" or not (dataset.vectors or of_labels))


def _plant(
    triplets: Tensor, fold: Tensor, kinds: tuple[str, ...], near: Surroundings, generator: Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Return spoiled copies of some rows [n, 3], the row that each copies [n], and its mistake [n].

    A copy takes a random part only from its own fold, so that its judge has seen that no more than a real one.
    """
    planted = []
    for held in fold.unique():
        members = (fold == held).nonzero()[:, 0]
        count = min(len(members), 1 + PLANTED * len(members) // len(triplets))
        for mistake, name in enumerate(kinds):
            source = members[torch.randperm(len(members), generator=generator)[:count]]
            others = members[torch.randint(len(members), (count,), generator=generator)]
            copies = _spoiled(triplets[source], name, triplets[others], near, generator)
            planted.append((copies, source, torch.full((count,), mistake)))
    copies, source, mistakes = (torch.cat(each) for each in zip(*planted, strict=True))
    wrong = ~is_among(copies, triplets)  # among few labels, a random one is often the image's own
    return copies[wrong], source[wrong], mistakes[wrong]


def _spoiled(rows: Tensor, mistake: str, others: Tensor, near: Surroundings, generator: Generator) -> Tensor:
    """Give each of `rows` [n, 3] this mistake, in place. A random part is taken from `others` [n, 3]."""

    def any_of(choices: Tensor) -> Tensor:  # [n, k] gives [n]
        return choices.gather(1, torch.randint(choices.shape[1], (len(rows), 1), generator=generator))[:, 0]

    column = PARTS.index(MISTAKES[mistake][1])
    if mistake == "reversed":
        return rows.flip(1)
    if mistake == "empty phrase":
        rows[:, column] = any_of(near.phrases.expand(len(rows), -1))
    elif mistake == "similar text":
        rows[:, column] = any_of(near.similar_texts(rows[:, 1]))
    elif mistake == "similar target":
        nearest = near.look_alikes[rows[:, 2]]
        rows[:, column] = any_of(nearest[:, :4].where(nearest[:, :4] != rows[:, :1], nearest[:, -1:]))
    else:
        rows[:, column] = others[:, column]
    return rows


def _judge(
    experiment: Experiment, data: TrainingSet, rows: Rows, untrained: Composer, near: Surroundings
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the models' clues [N + n, ...], and a better text and target for each row of the table [N, 2]."""
    dataset = experiment.dataset
    features = data.features
    tau = experiment.config.tau
    if dataset.of_pairs:
        parts = linear_vectors(untrained, data, rows.fold, rows.teaches)
    else:
        parts = links.whitened_parts(untrained, data)
    donors = rows.order[rows.teaches[rows.order]][:POOL]  # the rows that may lend a repair its text or its target
    if len(near.phrases):
        donors = donors[near.emptiness[rows.triplets[donors, 1]].argsort()[: 1 + len(donors) * 3 // 4]]
    lent = rows.triplets[donors]

    clues: dict[str, Tensor] = {}
    repairs = torch.full((len(rows.order), 2), ABSENT)  # vectors get none, since they have no text or file to propose
    for judged, network in _fold_networks(experiment, data, rows):
        own = (judged & rows.is_real).nonzero()[:, 0]
        own_parts = [part[judged] for part in parts]
        if dataset.of_pairs:
            found = pair_clues(network, features, rows.triplets[judged], own_parts, rows.order[own].argsort(), tau)
            if not dataset.vectors:
                repairs[own, 0] = better_captions(network, features, rows.triplets[own], lent[:, 1].unique())
        else:
            # One round of the links: later ones rank photographs worse.
            vouching = (rows.teaches & ~judged)[:, None].expand(-1, 4).float()
            judge = Judge(network, links.clean_covariance(parts, vouching), features, near.rows, tau)
            found = judge.clues(rows.triplets[judged], own_parts)
            if not dataset.vectors:
                copies = dataset.images.first_copies()
                repairs[own, 0] = judge.better_texts(rows.triplets, parts, own, donors)
                repairs[own, 1] = judge.better_targets(rows.triplets[own], lent[:, ::2].unique(), copies)
        for name, values in found.items():
            clues.setdefault(name, values.new_zeros(len(judged), *values.shape[1:]))[judged] = values
    return clues, repairs


def _fold_networks(experiment: Experiment, data: TrainingSet, rows: Rows) -> Iterator[tuple[Tensor, Composer]]:
    """Yield each fold's rows ([N + n] bool), with a composer that was trained on the other folds."""
    folds = rows.fold.unique()
    with progress_bar(len(folds), "audit", unit="fold") as bar:
        for held in folds:
            others = replace(data, triplets=data.triplets[rows.teaches & (rows.fold != held)])
            batch_size = min(experiment.config.batch_size, len(others))
            yield rows.fold == held, experiment.replace(batch_size=batch_size).trainer(others).fit().composer
            bar.update()


def _conclude(dataset: RowDataset, rows: Rows, clues: dict[str, Tensor], repairs: Tensor, near: Surroundings) -> Audit:
    """Weigh the models' clues together with those of the surroundings."""
    kinds = _possible_mistakes(dataset)
    real = rows.is_real
    by_network = clues.pop("network")
    by_links = clues.pop("links")
    of_swaps = by_network + by_links
    clues |= {f"network {story}": by_network[:, story] for story in range(3)} | near.clues(rows.triplets)
    clues |= {f"links {story}": by_links[:, story] for story in range(1, 4)}
    if not dataset.of_pairs:
        clues["doubt"] = doubt(of_swaps)
    log_ratio, shares = weigh(clues, rows.mistake, rows.source[~real], kinds)

    # The audit's test of itself takes the mistakes that only a model of the table can find.
    tested = torch.tensor([at for at, name in enumerate(kinds) if name not in (*SUBTLE, "empty phrase")])
    is_tested = torch.cat([~real[real], torch.isin(rows.mistake, tested)])
    return Audit(
        dataset,
        fold=rows.fold[real],
        by_network=by_network[real],
        of_swaps=of_swaps[real],
        log_ratio=log_ratio[real],
        shares=shares,
        separation=auroc(-log_ratio[:, tested].logsumexp(1), real, is_tested) or 0.5,
        oddness=near.oddness,
        placeholder_images=near.placeholders,
        repairs=repairs,
        mistakes=kinds,
    )
