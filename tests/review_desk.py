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
        """With an audit that found nothing, which takes no training."""
        dataset = experiment.dataset
        rows = int(dataset.usable.sum())
        evidence = (torch.zeros(rows, width) for width in (4, 4, 7))
        oddness, repairs = torch.zeros(len(dataset.images)), torch.full((rows, 2), ABSENT)
        self.result = Audit(dataset, torch.zeros(rows), *evidence, torch.ones(8) / 8, 0.5, oddness, repairs)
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
