"""How well the audit finds wrong rows in a dataset, written out as a table with 20% of its rows corrupted.

python -m benchmarks.audit wardrobe
python -m benchmarks.audit shoes --data-root SHOES_FOLDER --backbone siglip --noise mixed
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from conesep_course.practice_table import marks, noisy_table, write_table
from conesep_lib import ConeSepError, Config
from conesep_lib.audit import audit, prepare_table
from conesep_lib.audit.report import ranked_rows
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.files import ImageFiles


def measure(name: str, data_root: str, backbone: str, noise: str, seed: int) -> None:
    dataset = load_dataset(Config(dataset=name, data_root=data_root))
    triplets = torch.cat([dataset.train, dataset.evaluation[0].triplets])
    with TemporaryDirectory() as folder:
        if isinstance(dataset.images, ImageFiles):
            paths = dataset.images.paths
        else:
            paths = [Path(folder, f"{image}.png") for image in dataset.images.names]
            for image, path in enumerate(paths):
                dataset.images.open(image).save(path)
        images = dataset.images if noise == "realistic" else None
        table = noisy_table(triplets, [str(path) for path in paths], dataset.texts, seed, images)
        path = write_table(Path(folder, "table.csv"), table)
        result = audit(prepare_table(data_root=path, backbone=backbone, run_dir=Path(folder, "run")))
    ranked = ranked_rows(result)
    wrong = ranked["planted"] != "clean"
    print(f"{name}, {backbone}, {noise}: {len(ranked):,} rows\n{marks(ranked).round(3).to_string()}")
    print(f"Wrong among the worst 100: {wrong.head(100).sum()}. Among the worst 1,000: {wrong.head(1000).sum()}.")
    print(f"Flagged: {result.stop_after:,}, of which {wrong.head(result.stop_after).sum():,} are wrong.", end=" ")
    print(f"Taken for placeholders: {int(result.placeholder.sum())}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--data-root", default="")
    parser.add_argument("--backbone", default="small")
    parser.add_argument("--noise", choices=["realistic", "mixed"], default="realistic")
    parser.add_argument("--seed", type=int, default=0, help="of the noise")
    try:
        measure(*vars(parser.parse_args()).values())
    except ConeSepError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
