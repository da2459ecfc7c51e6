"""Run the studies of docs/results.md, or some of them, and keep a row for each run.

A run that is stored already, with the same settings, data and code, is not trained again. Before a method's own runs
at each σ, three more choose its learning rate.
"""

import argparse
import os
from pathlib import Path

import pandas as pd
import torch

from conesep_lib._support.devices import choose_device
from conesep_lib._support.storage import project_root
from conesep_lib.backbones.families import SUITED
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.studies.grid import Grid
from conesep_lib.studies.plans import Selection, all_studies
from conesep_lib.studies.tables import gaps_to, read_table, rows, summary, write_latex


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m conesep_lib.studies", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"from {', '.join(all_studies())}; by default all")
    parser.add_argument("--dataset", default="wardrobe")
    parser.add_argument("--data-root", default="")
    parser.add_argument("--backbone", help="by default small, or none for embeddings")
    parser.add_argument("--composer", default="auto", help="your own network, as FILE.py:CLASS")
    parser.add_argument("--dropout", default="auto")
    parser.add_argument("--weight-decay", default=Config().weight_decay)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--missing-images", default="error")
    parser.add_argument("--epochs", default="auto", help="of every run; by default the dataset's usual number")
    parser.add_argument("--batch-size", default="auto")
    parser.add_argument("--methods", default="all", help="only these, separated by commas; your own as FILE.py:CLASS")
    parser.add_argument("--options", default="", help="JSON with the settings of your own methods")
    parser.add_argument("--noises", default="all", help="some of mixed, hard and realistic, or FILE.py:FUNCTION")
    parser.add_argument("--sigmas", default="all", help="any from 0 to 1, separated by commas")
    parser.add_argument("--seeds", default="all", help="any, separated by commas; by default 0,1,2")
    parser.add_argument("--against", metavar="LABEL", help="print each gap to this row, which may be an earlier run's")
    parser.add_argument("--workers", type=int, help="runs at once; by default one for each core, or one on a GPU")
    parser.add_argument("--results-dir", type=Path, default=project_root() / "data" / "results")
    settings = vars(parser.parse_args())
    folder, workers, against = (settings.pop(name) for name in ("results_dir", "workers", "against"))
    torch.set_num_threads(1 if workers == 1 else torch.get_num_threads())  # as in a pool, so the digits agree
    try:
        studies = ",".join(settings.pop("studies")) or "all"
        selection = Selection(
            studies, *(settings.pop(name) for name in ("methods", "sigmas", "seeds", "noises", "options"))
        )
        settings["backbone"] = settings["backbone"] or SUITED.get(settings["dataset"], "small")
        base = Config(**settings)
        if workers is None:
            workers = (os.cpu_count() or 1) if choose_device(base.device).type == "cpu" else 1
        for study, table in Grid(base, folder, workers).run(selection).items():
            write_latex(folder / f"{study}.tex", table)
            _print_scores(folder, study, table, against)
    except ConeSepError as error:
        raise SystemExit(str(error)) from None


def _print_scores(folder: Path, study: str, table: pd.DataFrame, against: str | None) -> None:
    measure, first = "rsum" if table.get("rsum", pd.Series()).notna().any() else "score", table.iloc[0]
    print(f"\n{measure}, mean ± standard deviation over seeds:\n{summary(table, measure).to_string()}")
    print(f"{folder / study}.csv has every run so far, and {study}.tex has this command's as a LaTeX table.")
    if against:
        stored = rows(read_table(folder, study), dataset=first["dataset"], backbone=first["backbone"])
        if against not in (labels := sorted(set(stored["label"]))):
            raise ConeSepError(f"against: {study}.csv has no row {against!r}. Its labels are {labels}.")
        found = gaps_to(rows(stored, label=against), table[table["label"] != against], measure)
        print(f"\nThe gap to {against}, with its 95% interval:\n{found.to_string()}")


if __name__ == "__main__":
    main()
