"""Did cleaning help? Train on a table before and after, and score both on the same untouched rows."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from conesep_lib._support.devices import explaining_memory
from conesep_lib._support.digests import digest
from conesep_lib._support.progress import progress_bar
from conesep_lib.comparing import HIGHER, LOWER, Gap, gap
from conesep_lib.config import Config
from conesep_lib.datasets import table
from conesep_lib.datasets.base import first_equal
from conesep_lib.datasets.files import ImageFiles
from conesep_lib.datasets.table import TableDataset
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import Experiment, encode, prepare
from conesep_lib.runs import Run, train
from conesep_lib.runs.folder import RunFolder, folder_name

TABLES = {"before": "original", "after": "cleaned"}


@dataclass(frozen=True)
class Comparison:
    runs: pd.DataFrame  # a row for each model, table and seed, with its score
    queries: int

    @property
    def table(self) -> pd.DataFrame:
        """Each model's mean ± deviation over the seeds, and its gain with a 95% interval."""
        rows = {}
        for model in self.runs["model"].unique():
            scores = (self._scores(model, name) for name in TABLES)
            rows[model] = [*(f"{each.mean():.1f} ± {each.std():.1f}" for each in scores), str(self._gain(model))]
        return pd.DataFrame.from_dict(rows, orient="index", columns=[*TABLES, "gain"])

    @property
    def best(self) -> tuple[str, str]:
        """The model with the highest mean score, and its table: "after", unless cleaning clearly hurt that model."""
        models = self.runs["model"].unique()
        choices = [(model, "before" if self._gain(model).conclusion == LOWER else "after") for model in models]
        return max(choices, key=lambda choice: self._scores(*choice).mean())

    @property
    def advice(self) -> str:
        model, name = self.best
        if model == "untrained":
            return "Use the untrained model, which no training beat. Get more rows, or lower learning_rate."
        means = self.runs[self.runs["table"] == name].groupby("model", sort=False)["score"].mean()
        rival = means.drop(model).idxmax()
        lead = gap(self._scores(model, name) - self._scores(rival, name))
        sentences = [f"Use {model}, trained on the {TABLES[name]} table.", f"Its lead over {rival} is {_worded(lead)}."]
        for each in dict.fromkeys([model, *means.index.drop("untrained")]):
            gain = self._gain(each)
            effect = {HIGHER: "helped", LOWER: "hurt"}.get(gain.conclusion, "made no clear difference to")
            sentences.append(f"Cleaning {effect} {each} ({_worded(gain)}).")
        return " ".join(sentences)

    def __str__(self) -> str:
        return f"Scores on the same {self.queries:,} held-out rows, uncleaned:\n{self.table.to_string()}\n{self.advice}"

    def _scores(self, model: str, name: str) -> pd.Series:
        return self.runs[(self.runs["model"] == model) & (self.runs["table"] == name)].set_index("seed")["score"]

    def _gain(self, model: str) -> Gap:
        return gap(self._scores(model, "after") - self._scores(model, "before"))


def compare(experiment: Experiment, cleaned: Path | str, seeds: int = 3) -> Comparison:
    """Train on both tables, in memory. `experiment` holds the original, and gives the settings and held-out rows."""
    config = experiment.config
    original = experiment.dataset.on_validation()  # a model is chosen here, so test rows stay out of it
    if type(seeds) is not int or seeds < 2:
        raise ConeSepError(f"seeds: {seeds!r} is not valid; a spread takes 2 or more.")
    if not isinstance(original, TableDataset) or config.sigma or config.holdout:
        raise ConeSepError("Only a table as it is can be compared, with no added noise. Use prepare_table.")
    both = _scored_alike(original, table.read(_of_cleaned(config, cleaned)), config)
    methods = _methods(config)
    trials = list(product(range(config.seed, config.seed + seeds), methods, both))
    runs = []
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
    config = experiment.config
    model, name = comparison.best
    if model == "untrained":
        raise ConeSepError(f"There is no trained model to advise. {comparison.advice}")
    folder = RunFolder.of(config).path / f"{folder_name(model)}-{TABLES[name]}"
    config = config.replace(method=_methods(config)[model])
    if name == "after":
        config = _of_cleaned(config, cleaned)
    if (folder / "run.json").exists() and RunFolder(folder).settings().data_root != config.data_root:
        folder = folder.with_name(f"{folder.name}-{digest(config.data_root)[:8]}")  # another table's model stays
    return train(prepare(config.replace(run_dir=folder)))


def _of_cleaned(config: Config, cleaned: Path | str) -> Config:
    return config.replace(data_root=cleaned, encoding="utf-8", image_folder="")


def _methods(config: Config) -> dict[str, object]:
    return {"infonce": "infonce", config.method: config.own("method") or config.method}


def _worded(found: Gap) -> str:
    return str(found) if found.conclusion in (HIGHER, LOWER) else f"{found}, which is {found.conclusion}"


def _scored_alike(original: TableDataset, cleaned: TableDataset, config: Config) -> dict[str, Experiment]:
    """Return an experiment for each table's training rows, both with the original's queries and gallery."""
    first = original.images
    second = cleaned.images
    assert isinstance(first, ImageFiles) and isinstance(second, ImageFiles)
    images = ImageFiles(first.names + second.names, first.digests + second.digests, first.paths + second.paths)
    texts = original.texts + cleaned.texts
    pictures = images.first_copies()
    words = first_equal(texts)

    def plain(rows: Tensor) -> Tensor:
        return torch.stack([pictures[rows[:, 0]], words[rows[:, 1]], pictures[rows[:, 2]]], dim=1)

    after = cleaned.train if cleaned.sheet.column("split") else cleaned.rows[cleaned.usable]
    if cleaned.of_pairs:  # as in the original's training rows, an empty caption is left out
        after = after[[bool(cleaned.texts[text]) for text in after[:, 1].tolist()]]
    after = after + torch.tensor([len(first), len(original.texts), len(first)])
    held = {pair for row in plain(original.evaluation[0].triplets).tolist() for pair in _two_parts(*row)}
    source = encode(replace(original, images=images, texts=texts), config)
    config = config.replace(batch_size=config.batch_size, epochs=config.epochs)  # or "auto" could differ between them
    both = {}
    for name, rows in zip(TABLES, (plain(original.train), plain(after)), strict=True):
        unseen = rows[[held.isdisjoint(_two_parts(*row)) for row in rows.tolist()]]
        both[name] = Experiment(config, replace(source, dataset=replace(source.dataset, train=unseen)))
    return both


def _two_parts(reference: int, text: int, target: int) -> set[tuple[str, int, int]]:
    """A held-out row that was exchanged, or given another text or target, still has one of these, and never trains."""
    return {("pictures", min(reference, target), max(reference, target)), ("query", reference, text)}
