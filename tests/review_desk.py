"""A table under review, and the spreadsheets in which people type their decisions."""

import csv

import torch

from conesep_lib.audit import Audit, Review, write_audit
from conesep_lib.datasets.base import ABSENT
from conesep_lib.runs.folder import RunFolder


class Spreadsheet:
    """A sheet that someone has open. It knows nothing of what happens to the file afterwards."""

    def __init__(self, path):
        with path.open(encoding="utf-8-sig", newline="") as file:
            self.rows = {int(row["line"]): row for row in csv.DictReader(file)}

    def save(self, path, typed=None):
        for line, cell in (typed or {}).items():
            self.rows[line]["decision"] = cell
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, self.rows[2])
            writer.writeheader()
            writer.writerows(self.rows.values())
        return path


class Desk:
    def __init__(self, experiment):
        """Make up an audit that found nothing, which takes no training."""
        dataset = experiment.dataset
        rows = int(dataset.usable.sum())
        self.result = Audit(
            dataset,
            fold=torch.zeros(rows),
            by_network=torch.zeros(rows, 4),
            of_swaps=torch.zeros(rows, 4),
            log_ratio=torch.zeros(rows, 1),
            shares=torch.tensor([0.9, 0.1]),
            separation=0.5,
            oddness=torch.zeros(len(dataset.images)),
            placeholder_images=torch.zeros(len(dataset.images), dtype=torch.bool),
            repairs=torch.full((rows, 2), ABSENT),
            mistakes=("random text",),
        )
        self.experiment = experiment
        self.review = Review(experiment)
        self.sheet = RunFolder.of(experiment.config).path / "audit.csv"

    def open_new_audit(self):
        write_audit(self.experiment, self.result, self.review)
        return Spreadsheet(self.sheet)

    def decided(self):
        return decided(Review(self.experiment))


def decided(review):
    return {line: each for line, each in enumerate(review.decisions, 2) if each}
