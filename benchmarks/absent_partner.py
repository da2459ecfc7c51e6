"""Does conesep_plus gain from borrowed texts even when a row's true text has left the set?

Shuffling only moves a text, so a method could cheat by finding it again. Here a wrong text is a copy of one that was
never moved, and the true one is dropped. As a control, each row also borrows a text at random.

python -m benchmarks.absent_partner [--dataset shoes --data-root SHOES_FOLDER]
"""

import argparse
import sys

import pandas as pd
import torch
from torch import Tensor

from conesep_course.studies.ablations import NoBorrowing
from conesep_course.studies.published import published
from conesep_lib import ConeSepError, Config, prepare
from conesep_lib.comparing import gap
from conesep_lib.composers.features import TrainingSet
from conesep_lib.methods.conesep_plus import ConeSepPlus
from conesep_lib.studies.plans import SEEDS
from conesep_lib.studies.tables import rows

SIGMA = 0.8


class RandomBorrowing(ConeSepPlus):
    def find_donors(self, parts: list[Tensor], belief: Tensor) -> None:
        self.donors.copy_(torch.randint(len(belief), self.donors.shape, generator=self.generator))
        self.donor_chances.fill_(1 / self.donors.shape[1])


CONTROLS = {"no borrowing": NoBorrowing, "a random text": RandomBorrowing}


def without_partners(triplets: Tensor, wrong_text: Tensor, seed: int) -> Tensor:
    """[N, 3], with each row marked in `wrong_text` [N] given the text of a random unmarked row."""
    unmoved, replaced = triplets[~wrong_text, 1], triplets.clone()
    drawn = torch.randint(len(unmoved), (int(wrong_text.sum()),), generator=torch.Generator().manual_seed(seed))
    replaced[wrong_text, 1] = unmoved[drawn]
    return replaced


def measure(dataset: str, data_root: str) -> pd.DataFrame:
    """A row for each seed, at the learning rate of the main table."""
    rate = rows(published("main"), dataset=dataset, label="conesep_plus", sigma=SIGMA)["learning_rate"].iloc[0]
    config = Config(dataset=dataset, data_root=data_root, backbone="small", method="conesep_plus", sigma=SIGMA)
    first, measured = prepare(config.replace(learning_rate=float(rate))), {}
    for seed in SEEDS:
        experiment = first.replace(seed=seed)
        wrong = experiment.record.of_kind("text")
        data = TrainingSet(experiment.features, without_partners(experiment.data.triplets, wrong, seed))
        recurring = torch.isin(experiment.dataset.train[wrong, 1], data.triplets[:, 1])
        measured[seed] = {"true wording recurs (%)": 100 * float(recurring.float().mean())}
        for name, variant in {"borrowing": None, **CONTROLS}.items():
            measured[seed][name] = experiment.evaluate(experiment.trainer(data, variant).fit().composer).score
    return pd.DataFrame(measured).T.rename_axis("seed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=["wardrobe", "shoes"], default="wardrobe")
    parser.add_argument("--data-root", default="")
    try:
        table = measure(**vars(parser.parse_args()))
    except ConeSepError as error:
        sys.exit(str(error))
    print(pd.concat([table, table.agg(["mean", "std"])]).round(1).to_string())
    for control in CONTROLS:
        gain = gap(table["borrowing"] - table[control])
        print(f"Gain over {control}, with its 95% interval: {gain.mean:+.1f} ± {gain.margin:.1f}")


if __name__ == "__main__":
    main()
