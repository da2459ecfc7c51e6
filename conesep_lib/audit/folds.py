"""Rank the rows of a user's table by doubt, each judged by a model that did not train on it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor

from conesep_lib._support.devices import choose_device, explaining_memory
from conesep_lib._support.digests import derived_seed
from conesep_lib._support.progress import notice, progress_bar
from conesep_lib._support.threads import one_thread
from conesep_lib.audit import doubt, repairs
from conesep_lib.audit.clues import POOL, Judge, Surroundings
from conesep_lib.audit.planting import EMPTY_PHRASES, MISTAKES, plant
from conesep_lib.audit.result import FEW_ROWS, Audit
from conesep_lib.audit.weighing import SUBTLE, weigh
from conesep_lib.composers.features import TrainingSet
from conesep_lib.config import Config
from conesep_lib.datasets import table
from conesep_lib.datasets.table import TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.evaluation import auroc
from conesep_lib.experiment import Experiment, encode
from conesep_lib.methods import chosen_method, links
from conesep_lib.methods.base import Method
from conesep_lib.runs.folder import RunFolder

MIN_PAIRS = 10  # different pairs of images; with fewer, some fold would be empty
FOLDS, MAX_FOLDS = 4, 10
PLANTED = 800  # copies for each mistake
BATCH_SIZES, STEPS_WANTED = (128, 64, 32, 16, 8), 32  # the largest batch that leaves an epoch this many steps


def prepare_table(*, folds: int = FOLDS, **settings: Any) -> Experiment:
    """`prepare` for an audit: no noise is added, a batch_size of "auto" suits the table, and checks come first."""
    config = Config(**settings, dataset="table", sigma=0, compare_with="none")
    _check_settings(config, folds)
    choose_device(config.device)
    dataset = table.read(config)
    if dataset.of_pairs:
        raise ConeSepError(f"{dataset.sheet.name} holds image-text pairs, and the audit takes only triplets.")
    image_pairs(dataset)
    if settings.get("batch_size", "auto") == "auto":
        rows = len(dataset.train)
        suited = next((size for size in BATCH_SIZES if rows >= STEPS_WANTED * size), BATCH_SIZES[-1])
        if config.run_dir and ((folder := RunFolder.of(config)).path / "run.json").exists() and not config.retrain:
            suited = folder.settings().batch_size  # or editing the table could shut it out of its own folder
        config = config.replace(batch_size=max(2, min(suited, rows)))
    RunFolder.of(config).check_available(config)
    return Experiment(config, encode(dataset, config))


def audit(experiment: Experiment, folds: int = FOLDS) -> Audit:
    """Train a model for each fold on the other folds, in memory, and let it judge the fold. `split` plays no part."""
    config, dataset = experiment.config, experiment.dataset
    _check_settings(config, folds)
    assert isinstance(dataset, TableDataset)
    triplets, pairs = dataset.rows[dataset.usable], image_pairs(dataset)
    if len(triplets) < FEW_ROWS:
        notice(f"With {len(triplets)} rows the models have little to learn from, so treat the ranking as a hint.")
    generator = torch.Generator().manual_seed(derived_seed("audit", config.seed))
    fold = (torch.randperm(int(pairs.max()) + 1, generator=generator) % folds)[pairs]
    with explaining_memory(config.batch_size), one_thread(experiment.composer_class.is_small):
        return _audit(experiment, dataset, fold, generator)


def _audit(experiment: Experiment, dataset: TableDataset, fold: Tensor, generator: Generator) -> Audit:
    config, triplets, copies = experiment.config, dataset.rows[dataset.usable], dataset.images.first_copies()
    order, folds = torch.randperm(len(triplets), generator=generator), int(fold.max()) + 1
    texts = [*dataset.texts, *EMPTY_PHRASES]
    features = replace(experiment.features, texts=experiment.source.cache.texts(texts))
    experiment.source.cache.release_backbone()
    untrained = experiment.trainer(TrainingSet(features, triplets), Method).composer
    near = Surroundings(untrained, features, triplets[order], copies, torch.arange(len(dataset.texts), len(texts)))
    rows, source, mistake = _with_planted(triplets, fold, near, generator)
    parts = links.whitened_parts(untrained, TrainingSet(features, rows))
    donors = order[~dataset.held_out[dataset.usable][order]][:POOL]  # a repair takes nothing from a held-out row
    donors = donors[near.emptiness[triplets[donors, 1]].argsort()[: 1 + len(donors) * 3 // 4]]

    clues: dict[str, Tensor] = {}
    better = torch.empty(len(triplets), 2, dtype=torch.long)
    with progress_bar(folds * config.epochs, "audit", unit="epoch") as bar:
        for held in range(folds):
            data = TrainingSet(features, triplets[fold != held])
            trainer = experiment.replace(batch_size=min(config.batch_size, len(data))).trainer(data)
            for _ in range(config.epochs):
                trainer.train_epoch()
                bar.update()
            # One round of the links: later ones sharpen their estimate of the noise, but rank photographs worse.
            vouching = (fold != held)[:, None].expand(-1, 4).float()
            covariance = links.clean_covariance([part[: len(triplets)] for part in parts], vouching)
            judge = Judge(trainer.composer, covariance, features, triplets[order], config.tau)
            judged, own = fold[source] == held, (fold == held).nonzero()[:, 0]
            for name, values in judge.clues(rows[judged], [part[judged] for part in parts]).items():
                clues.setdefault(name, values.new_zeros(len(rows), *values.shape[1:]))[judged] = values
            better[own, 0] = repairs.better_texts(judge, triplets, parts, own, donors)
            better[own, 1] = repairs.better_targets(judge, triplets[own], triplets[donors, ::2].unique(), copies)

    by_network, by_links = clues.pop("network"), clues.pop("links")
    clues |= {f"network {story}": by_network[:, story] for story in range(3)} | near.clues(rows)
    clues |= {f"links {story}": by_links[:, story] for story in range(1, 4)}
    of_swaps = by_network + by_links
    log_ratio, shares = weigh(clues | {"doubt": doubt.doubt(of_swaps)}, mistake, source[len(triplets) :])
    count = len(triplets)
    separation = _separation(log_ratio, mistake)
    return Audit(
        dataset, fold, by_network[:count], of_swaps[:count], log_ratio[:count], shares, separation, near.oddness, better
    )


def _with_planted(triplets: Tensor, fold: Tensor, near: Surroundings, generator: Generator) -> tuple[Tensor, ...]:
    """The table's rows and then the copies [N + n, 3], the row that each is from [N + n], and the mistakes [n].

    A copy takes a random part only from its own fold, so that its judge has seen that no more than a real one.
    """
    rows, sources, mistakes = [triplets], [torch.arange(len(triplets))], list[Tensor]()
    for held in fold.unique():
        members = (fold == held).nonzero()[:, 0]
        count = min(len(members), 1 + PLANTED * len(members) // len(triplets))
        copies, source, mistake = plant(triplets[members], count, near, generator)
        rows, sources, mistakes = [*rows, copies], [*sources, members[source]], [*mistakes, mistake]
    return torch.cat(rows), torch.cat(sources), torch.cat(mistakes)


def _separation(log_ratio: Tensor, mistake: Tensor) -> float:
    """Over the mistakes that only a model of the table can find."""
    kinds = torch.tensor([at for at, name in enumerate(MISTAKES) if name not in (*SUBTLE, "empty phrase")])
    planted = torch.cat([mistake.new_full((len(log_ratio) - len(mistake),), -1), mistake])
    return auroc(-log_ratio[:, kinds].logsumexp(1), planted < 0, torch.isin(planted, kinds)) or 0.5


def image_pairs(dataset: TableDataset) -> Tensor:
    """A number for each usable row, shared by rows about the same two images, in either order and by any name."""
    pictures = dataset.images.first_copies()[dataset.rows[dataset.usable][:, [0, 2]]]
    different, pairs = pictures.sort(dim=1).values.unique(dim=0, return_inverse=True)
    if len(different) < MIN_PAIRS:
        raise ConeSepError(
            f"{dataset.sheet.name} has {len(different)} different pairs of images, and an audit needs at least "
            f"{MIN_PAIRS}, since each row is judged by a model trained on the others. Add rows, or check these by eye."
        )
    return pairs


def _check_settings(config: Config, folds: object) -> None:
    if type(folds) is not int or not 2 <= folds <= MAX_FOLDS:
        raise ConeSepError(f"folds: {folds!r} is not valid; give a whole number from 2 to {MAX_FOLDS}.")
    if config.dataset != "table" or config.sigma or config.holdout:
        raise ConeSepError("An audit takes a table as it is, with no added noise and no holdout. Use prepare_table.")
    if chosen_method(config).is_told_the_truth:
        raise ConeSepError(
            f"method: {config.method} must be told which rows are wrong, so it cannot audit. Choose another."
        )
