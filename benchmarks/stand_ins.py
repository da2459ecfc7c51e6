"""Make FashionIQ or CIRR at full size from its official annotations alone, and print what the reader counts.

    python benchmarks/stand_ins.py fashioniq ANNOTATIONS OUT

Each image is a small patchwork of random colours. The folder serves to check counts, time and memory; a score
on it means nothing.
"""

import argparse
import shutil
from pathlib import Path
from random import Random

from PIL import Image

from conesep_lib import ConeSepError, Config
from conesep_lib._support.storage import read_json, write_json
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.benchmarks import FASHIONIQ_CATEGORIES, find_folder

STAND_IN_TRIPLETS = 28_000  # about as many as CIRR trains on
SET_SIZE = 6


def write_image(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    patches = Image.frombytes("RGB", (4, 4), Random(path.stem).randbytes(4 * 4 * 3))
    patches.resize((24, 32), Image.Resampling.NEAREST).save(path)


def write_fashioniq(out: Path) -> None:
    lists = [
        out / "image_splits" / f"split.{c}.{split}.json" for c in FASHIONIQ_CATEGORIES for split in ("train", "val")
    ]
    for name in {name for path in lists for name in read_json(path)}:
        write_image(out / "images" / f"{name}.jpg")
    for category in FASHIONIQ_CATEGORIES:
        print(f"{category}: {len(read_json(out / 'captions' / f'cap.{category}.train.json')):,} training triplets")
    for gallery in ("original", "val"):
        print_counts(Config(dataset="fashioniq", data_root=out, gallery=gallery))


def write_cirr(out: Path) -> None:
    for path in sorted((out / "image_splits").glob("split.rc2.*.json")):
        listing = read_json(path)
        print(f"{path.name}: {len(listing):,} images")
        for name in listing:
            image = out / "img_raw" / listing[name]
            if not image.resolve().is_relative_to(out.resolve()):
                raise ConeSepError(f"{path} puts {name} outside {out}. Use the official annotations.")
            write_image(image)
    if not (out / "captions/cap.rc2.train.json").exists():
        write_cirr_training_captions(out)
        print(f"There are no training captions, so {STAND_IN_TRIPLETS:,} stand-ins were made up from random words.")
    print_counts(Config(dataset="cirr", data_root=out))


def write_cirr_training_captions(out: Path) -> None:
    """Texts as long as val's, on pairs that use every training image."""
    random = Random(0)
    names = list(read_json(out / "image_splits/split.rc2.train.json"))
    captions = [entry["caption"].split() for entry in read_json(out / "captions/cap.rc2.val.json")]
    words = [word for caption in captions for word in caption]
    entries = []
    for pairid in range(STAND_IN_TRIPLETS):
        members = [names[(pairid + offset) % len(names)] for offset in range(SET_SIZE)]
        caption = " ".join(random.choices(words, k=len(random.choice(captions))))
        pair = {"reference": members[0], "target_hard": random.choice(members[1:])}
        entries.append({"pairid": pairid, **pair, "caption": caption, "img_set": {"members": members}})
    write_json(out / "captions/cap.rc2.train.json", entries, compact=True)


def print_counts(config: Config) -> None:
    dataset = load_dataset(config)
    print(f"{dataset.name} ({dataset.protocol})")
    print(f"  {len(dataset.train):,} training triplets; {len(dataset.images):,} images in use", end="")
    print(f", {len(set(dataset.images.digests)):,} of them distinct; {len(dataset.texts):,} distinct texts")
    rankings = {queries.name or "val": queries for queries in dataset.evaluation} | {"test1": dataset.test}
    for name, queries in rankings.items():
        if queries:
            print(f"  {name}: {len(queries.triplets):,} queries, gallery of {len(queries.gallery):,}")


def main() -> None:
    writers = {"fashioniq": write_fashioniq, "cirr": write_cirr}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=writers)
    parser.add_argument("annotations", type=Path, help="the folder that holds captions/ and image_splits/")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Name a new folder, so that no real image is overwritten.")
    try:
        source = find_folder(arguments.annotations, "image_splits", [arguments.dataset])
        for folder in ("captions", "image_splits"):
            (arguments.out / folder).mkdir(parents=True)
            for file in (source / folder).glob("*.json"):
                shutil.copyfile(file, arguments.out / folder / file.name)
        writers[arguments.dataset](arguments.out)
    except ConeSepError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
