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
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.studies import results_folder
from conesep_lib.studies.grid import Grid
from conesep_lib.studies.plans import Selection, all_studies
from conesep_lib.studies.tables import CELL, comparable, gaps_to, read_table, summary, write_latex

SETTINGS = {  # those of `Config` that the command takes, with their help
    "dataset": "by default wardrobe",
    "data_root": "the dataset's file or folder",
    "backbone": "by default small, or none for embeddings",
    "composer": "your own network, as FILE.py:CLASS",
    "epochs": "of every run; by default the dataset's usual number",
    **dict.fromkeys(("batch_size", "dropout", "weight_decay", "device"), "see docs/parameters.md"),
    **dict.fromkeys(("encoding", "columns", "image_folder", "missing_images"), "how files are read, as in 04_train"),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m conesep_lib.studies", description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"from {', '.join(all_studies())}; by default all")
    for name, meaning in SETTINGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", help=meaning)
    parser.add_argument("--methods", default="all", help="only these, separated by commas; your own as FILE.py:CLASS")
    parser.add_argument("--options", action="append", default=[], help="JSON for your own methods; may be repeated")
    parser.add_argument("--noises", default="all", help="such as mixed, by_image, FILE.py:FUNCTION or a noise file")
    parser.add_argument("--sigmas", default="all", help="any from 0 to 1, separated by commas")
    parser.add_argument("--seeds", default="all", help="any, separated by commas; by default the study's own three")
    parser.add_argument("--against", metavar="LABEL", help="print each gap to this row, which may be an earlier run's")
    parser.add_argument("--workers", type=int, help="runs at once; by default one for each core, or one on a GPU")
    parser.add_argument("--results-dir", default="", help="by default runs/studies, or data/results with --publish")
    parser.add_argument("--publish", action="store_true", help="replace the published rows that these runs repeat")
    try:
        _run(parser.parse_args(arguments))
    except ConeSepError as error:
        raise SystemExit(str(error)) from None


def _run(given: argparse.Namespace) -> None:
    studies = ",".join(given.studies) or "all"
    selection = Selection(studies, given.methods, given.sigmas, given.seeds, given.noises, tuple(given.options))
    settings = {name: value for name, value in vars(given).items() if name in SETTINGS and value is not None}
    base = Config(**{"backbone": "auto" if given.dataset == "embeddings" else "small"} | settings)
    folder = results_folder(given.results_dir)
    if given.publish and not given.results_dir:
        folder = project_root() / "data" / "results"
    workers = given.workers
    if workers is None:
        workers = (os.cpu_count() or 1) if choose_device(base.device).type == "cpu" else 1
    elif workers == 1:
        torch.set_num_threads(1)  # as in a pool, so that the digits agree
    for study, latest in Grid(base, folder, workers, given.publish).run(selection).items():
        _report(folder, study, latest, given.against)


def _report(folder: Path, study: str, latest: pd.DataFrame, against: str | None) -> None:
    """Show this command's rows beside the earlier ones that can be compared with them."""
    alike = comparable(read_table(folder, study), latest)
    seeds = sorted(set(latest["seed"]))
    shown = alike[alike.groupby(CELL)["seed"].transform("size") == len(seeds)]
    write_latex(folder / f"{study}.tex", shown)
    measure = "rsum" if "rsum" in latest.dropna(axis="columns") else "score"
    print(f"\n{measure}, mean ± standard deviation over the seeds {seeds}:\n{summary(shown, measure).to_string()}")
    print(f"{folder / study}.csv has every run so far, and {study}.tex has these as a LaTeX table.")
    if against:
        if against not in set(alike["label"]):
            raise ConeSepError(
                f"against: {study}.csv has no row {against!r} with this command's data, settings, code and seeds. "
                f"Add it to --methods, or choose from {sorted(set(alike['label']))}."
            )
        print(f"\nThe gap to {against}, with its 95% interval:\n{gaps_to(alike, against, measure).to_string()}")


if __name__ == "__main__":
    main()
