"""Did cleaning help? Train on a table before and after, and score both on the same untouched rows."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from conesep_lib._support.csv_files import superseded
from conesep_lib._support.devices import explaining_memory
from conesep_lib._support.progress import progress_bar
from conesep_lib.composers import Composer
from conesep_lib.config import Config
from conesep_lib.datasets import table
from conesep_lib.datasets.base import first_equal
from conesep_lib.datasets.files import ImageFiles
from conesep_lib.datasets.sheet import our_column
from conesep_lib.datasets.table import TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment, encode
from conesep_lib.runs.folder import RunFolder, folder_name
from conesep_lib.runs.job import train
from conesep_lib.runs.opened import Run

TABLES = ("before", "after")
TABLE_NAMES = {"before": "original", "after": "cleaned"}
SMALLEST_GAP = 0.5  # points. This is the rule of studies/comparing.py, which an audit does not import.


@dataclass(frozen=True)
class Comparison:
    runs: pd.DataFrame  # a row for each model, table and seed, with its score
    queries: int

    @property
    def table(self) -> pd.DataFrame:
        """Each model's mean ± deviation over the seeds, and its gain with a 95% interval."""
        rows = {}
        for model in self.runs["model"].unique():
            before, after = (self._scores(model, name) for name in TABLES)
            rows[model] = [f"{each.mean():.1f} ± {each.std():.1f}" for each in (before, after)]
            rows[model].append("{:+.1f} ± {:.1f}".format(*_interval(after - before)))
        return pd.DataFrame.from_dict(rows, orient="index", columns=[*TABLES, "gain"])

    @property
    def best(self) -> tuple[str, str]:
        """The model and the table, "before" or "after", with the highest mean score."""
        return self.runs.groupby(["model", "table"], sort=False)["score"].mean().idxmax()

    @property
    def advice(self) -> str:
        model, name = self.best
        if model == "untrained":
            return "Use the untrained model, which no training beat. Get more rows, or lower learning_rate."
        means = self.runs[self.runs["table"] == name].groupby("model", sort=False)["score"].mean()
        rival = means.drop(model).idxmax()
        lead, margin = _interval(self._scores(model, name) - self._scores(rival, name))
        sentences = [
            f"Use {model}, trained on the {TABLE_NAMES[name]} table.",
            f"It leads {rival} by {lead:.1f} ± {margin:.1f}{_doubt_about(lead, margin)}.",
        ]
        for each in dict.fromkeys([model, *means.index.drop("untrained")]):
            gain, spread = _interval(self._scores(each, "after") - self._scores(each, "before"))
            effect = "made no clear difference to" if _doubt_about(gain, spread) else "helped" if gain > 0 else "hurt"
            sentences.append(f"Cleaning {effect} {each} ({gain:+.1f} ± {spread:.1f}{_doubt_about(gain, spread)}).")
        return " ".join(sentences)

    def __str__(self) -> str:
        return f"Scores on the same {self.queries:,} held-out rows, uncleaned:\n{self.table.to_string()}\n{self.advice}"

    def _scores(self, model: str, name: str) -> pd.Series:
        return self.runs[(self.runs["model"] == model) & (self.runs["table"] == name)].set_index("seed")["score"]


def compare(experiment: Experiment, cleaned: Path | str, seeds: int = 3) -> Comparison:
    """`experiment` holds the original table, and gives the settings and the held-out rows. No run folder is written."""
    config, original = experiment.config, experiment.dataset
    if type(seeds) is not int or seeds < 2:
        raise ConeSepError(f"seeds: {seeds!r} is not valid; a spread takes 2 or more.")
    if not isinstance(original, TableDataset) or config.sigma or config.holdout:
        raise ConeSepError("Only a table as it is can be compared, with no added noise. Use prepare_table.")
    both = _scored_alike(original, table.read(config.replace(data_root=cleaned, encoding="utf-8")), config)
    methods = _methods(config)
    trials, runs = list(product(range(config.seed, config.seed + seeds), methods, both)), []
    with explaining_memory(config.batch_size), progress_bar(len(trials), "compare", unit="run") as bar:
        for seed, model, name in trials:
            trial = both[name].replace(seed=seed, method=methods[model])
            if model == "infonce":
                runs.append(("untrained", name, seed, trial.untrained.score))
            runs.append((model, name, seed, trial.evaluate(trial.trainer().fit().composer).score))
            bar.update()
    return Comparison(pd.DataFrame(runs, columns=["model", "table", "seed", "score"]), original.counts["queries"])


def train_best(experiment: Experiment, cleaned: Path | str, comparison: Comparison) -> Run:
    """Train the model that the comparison advises, and save it in a folder inside the experiment's run folder."""
    config, (model, name) = experiment.config, comparison.best
    if model == "untrained":
        raise ConeSepError(f"There is no trained model to advise. {comparison.advice}")
    folder = RunFolder.of(config).path / f"{folder_name(model)}-{TABLE_NAMES[name]}"
    config = config.replace(method=_methods(config)[model], run_dir=folder)
    if name == "after":
        config = config.replace(data_root=cleaned, encoding="utf-8")
    return train(Experiment(config, encode(table.read(config), config)))


def _methods(config: Config) -> dict[str, object]:
    return {"infonce": "infonce", config.method: config.own("method") or config.method}


def like_for_like(experiment: Experiment, composer: Composer) -> str:
    """Empty, unless an earlier version of the table, audited in this run folder, held out other rows."""
    config, dataset = experiment.config, experiment.dataset
    folder = RunFolder.of(config).path
    audits = sorted(folder.glob("superseded/*/audit.csv"))  # where earlier releases kept them
    audits += [*superseded(folder / "audit.csv"), *folder.glob("audit.csv")]
    if not (audits and any(folder.glob("superseded/*/run.json")) and isinstance(dataset, TableDataset)):
        return ""
    warning = "The table has been edited, so its score cannot be set beside an earlier one."
    try:
        first = table.read(config.replace(data_root=audits[0], encoding="utf-8"))
    except ConeSepError:  # its images have moved, or it is of the first release, which did not say where they are
        return warning
    if our_column(first.sheet.columns, "paths_from") is None or _held_out(first) == _held_out(dataset):
        return ""
    earlier = Experiment(config.replace(batch_size=2), encode(first, config))
    return (
        f"{warning} On the {first.counts['queries']:,} rows held out at first, this model scores "
        f"{earlier.evaluate(composer).score:.1f}."
    )


def _held_out(dataset: TableDataset) -> list[tuple[str, str, str]]:
    pictures, rows = dataset.images.digests, dataset.evaluation[0].triplets.tolist()
    return sorted((pictures[reference], dataset.texts[text], pictures[target]) for reference, text, target in rows)


def _scored_alike(original: TableDataset, cleaned: TableDataset, config: Config) -> dict[str, Experiment]:
    """One experiment for each table's training rows, both with the original's queries and gallery."""
    first, second = original.images, cleaned.images
    assert isinstance(first, ImageFiles) and isinstance(second, ImageFiles)
    images = ImageFiles(first.names + second.names, first.digests + second.digests, first.paths + second.paths)
    texts = original.texts + cleaned.texts
    pictures, words = images.first_copies(), first_equal(texts)

    def plain(rows: Tensor) -> Tensor:
        return torch.stack([pictures[rows[:, 0]], words[rows[:, 1]], pictures[rows[:, 2]]], dim=1)

    after = cleaned.train if cleaned.sheet.column("split") else cleaned.rows[cleaned.usable]
    after = after + torch.tensor([len(first), len(original.texts), len(first)])
    held = {pair for row in plain(original.evaluation[0].triplets).tolist() for pair in _two_parts(*row)}
    source, both = encode(replace(original, images=images, texts=texts), config), {}
    for name, rows in zip(TABLES, (plain(original.train), plain(after)), strict=True):
        train = rows[[held.isdisjoint(_two_parts(*row)) for row in rows.tolist()]]
        both[name] = Experiment(config, replace(source, dataset=replace(source.dataset, train=train)))
    return both


def _two_parts(reference: int, text: int, target: int) -> set[tuple[str, int, int]]:
    """A held-out row that was exchanged, or given another text or target, still has one of these, and never trains."""
    return {("pictures", min(reference, target), max(reference, target)), ("query", reference, text)}


def _interval(differences: pd.Series) -> tuple[float, float]:
    return differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * differences.sem()


def _doubt_about(gap: float, margin: float) -> str:
    """Empty if the gap is both significant and large enough to matter."""
    return ", which is within noise" if abs(gap) <= margin else ", which is trivial" * bool(abs(gap) < SMALLEST_GAP)
