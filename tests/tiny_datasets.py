"""Small datasets in the benchmarks' own formats, and a ranking too plain to be wrong."""

import json
from random import Random

import numpy as np
import pytest
import synthetic
import torch
from PIL import Image

CATEGORIES = ("dress", "shirt", "toptee")
CIRR_FOLDERS = {"train": "train/7", "val": "dev", "test1": "test1"}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Import this into a test module to keep its features out of the user's cache."""
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))


def write_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGB", (8, 8), Random(path.stem).randbytes(8 * 8 * 3)).save(path)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, change):
    value = read_json(path)
    change(value)
    write_json(path, value)


def write_embeddings(path, **changes):
    """The problem of synthetic.py. A change is an array, a function of the usual one, or None to leave it out."""
    features = synthetic.features()
    arrays = {
        name: table[torch.arange(len(table))]
        for name, table in (("images", features.images), ("texts", features.texts))
    }
    arrays = {
        name: rows.numpy()
        for name, rows in (arrays | {"train": synthetic.TRAIN, "evaluation": synthetic.HELD_OUT}).items()
    }
    arrays |= {name: change(arrays[name]) if callable(change) else change for name, change in changes.items()}
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


def write_shoes_annotations(root, train_names, gallery, triplets):
    keys = ("ReferenceImageName", "RelativeCaption", "ImageName")
    write_json(root / "relative_captions_shoes.json", [dict(zip(keys, row, strict=True)) for row in triplets])
    (root / "train_im_names.txt").write_text("\n".join(train_names) + "\n")
    (root / "eval_im_names.txt").write_text("\n".join(gallery) + "\n")


def write_shoes(root, size=8):
    """Triplet i leads from image i to image i + 1, both in training (t) and in evaluation (e)."""
    train, gallery = ([f"{part}{i}.jpg" for i in range(size)] for part in "te")
    for i, name in enumerate(train + gallery):
        write_image(root / ("womens_boots/0", "womens_flats/1")[i % 2] / name)
    triplets = [(names[i], f"has {i} straps", names[i + 1]) for i in range(size - 1) for names in (train, gallery)]
    write_shoes_annotations(root, train, gallery, triplets)
    return root


def write_fashioniq(root, images="images", suffix=".jpg", gallery=8, queries=3):
    """`images` may hold {category}. The queries name only the first three quarters of each gallery."""
    random = Random(0)
    for category in CATEGORIES:
        for split, size, count in (("train", 4, 4), ("val", gallery, queries)):
            names = [f"{category}{split}{i}" for i in range(size)]
            for name in names:
                write_image(root / images.format(category=category) / f"{name}{suffix}")
            pairs = [random.sample(names[: size * 3 // 4], 2) for _ in range(count)]
            entries = [
                {"candidate": candidate, "target": target, "captions": [f"is a {category}", f"has {i} dots"]}
                for i, (candidate, target) in enumerate(pairs)
            ]
            write_json(root / f"captions/cap.{category}.{split}.json", entries)
            write_json(root / f"image_splits/split.{category}.{split}.json", names)
    return root


def write_cirr(root, annotations=".", images="img_raw", gallery=8, queries=4):
    random = Random(0)
    for number, (split, folder) in enumerate(CIRR_FOLDERS.items()):
        names = [f"{split}-{i}-img0" for i in range(8 if split == "train" else gallery)]
        for name in names:
            write_image(root / images / folder / f"{name}.png")
        entries = []
        for i in range(queries):
            members = random.sample(names, 6)
            reference, target = random.sample(members, 2)
            entry = {"pairid": 1000 * number + 3 * i, "reference": reference, "caption": f"add {i} dogs"}
            entry["img_set"] = {"id": i, "members": members}
            entries.append(entry if split == "test1" else entry | {"target_hard": target})
        write_json(root / annotations / f"captions/cap.rc2.{split}.json", entries)
        listing = {name: f"./{folder}/{name}.png" for name in names}
        write_json(root / annotations / f"image_splits/split.rc2.{split}.json", listing)
    return root


def named(dataset, triplets):
    names = dataset.images.names
    return [(names[reference], dataset.texts[text], names[target]) for reference, text, target in triplets.tolist()]


class NaiveRanker:
    """Sorts images by name, one query at a time, with none of the library's indices or ranking."""

    def __init__(self, experiment, composer):
        self.experiment, self.composer = experiment, composer.eval().requires_grad_(False)
        names = experiment.dataset.images.names
        self.images = dict(zip(names, experiment.features.images[torch.arange(len(names))], strict=True))
        self.targets = {name: composer.target(image[None])[0] for name, image in self.images.items()}

    def __call__(self, reference, text, candidates):
        text = self.experiment.features.texts[torch.tensor([self.experiment.dataset.texts.index(text)])]
        query = self.composer.query(self.images[reference][None], text)[0]
        return sorted(candidates, key=lambda name: -float(self.targets[name] @ query))


def recall(rankings, targets, cutoff):
    return (
        100 * sum(target in ranking[:cutoff] for ranking, target in zip(rankings, targets, strict=True)) / len(targets)
    )


def write_pair_embeddings(path):
    """Each of 300 images has two captions, which are noisy linear views of it."""
    random = np.random.default_rng(0)
    images = random.normal(size=(300, 12))
    texts = (images.repeat(2, 0) + 0.1 * random.normal(size=(600, 12))) @ random.normal(size=(12, 10))
    pairs = np.stack([np.arange(600) // 2, np.arange(600)], 1)
    np.savez(path, images=images, texts=texts, train=pairs[:480], evaluation=pairs[480:])
    return path
