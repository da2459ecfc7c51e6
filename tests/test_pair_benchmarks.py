"""Pairs by the field's rules: the scores of a Karpathy file, its val split, and the field's noise."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_pairs import AsGiven, vectors
from tiny_datasets import write_pair_embeddings

from conesep_lib import ConeSepError, Config, evaluation, load_run, prepare, train
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers.features import Features
from conesep_lib.datasets import READERS, corruption, load_dataset
from conesep_lib.datasets.base import BENCHMARK_PROTOCOL, PAIR_PROTOCOL, Queries

SPLITS = ["train"] * 9 + ["restval"] * 3 + ["val"] * 4 + ["test"] * 4


def scores(images, texts, image_of, text_of, protocol=BENCHMARK_PROTOCOL):
    tables = (FeatureTable.of(torch.tensor(each).float(), torch.device("cpu")) for each in (images, texts))
    pairs = Queries(torch.tensor(np.stack([image_of, text_of, image_of], 1)), torch.arange(len(images)))
    return evaluation.pair_scores(AsGiven(), Features(*tables, None, True), pairs, protocol)


def hits_over_all_orders(similarity, right, k):
    orders = itertools.permutations(range(len(right)))
    return np.mean([any(right[at] for at in sorted(order, key=lambda at: -similarity[at])[:k]) for order in orders])


@given(st.integers(0, 10**6))
def test_recall_is_the_mean_over_every_way_to_break_the_ties(seed):
    random = np.random.default_rng(seed)
    images, texts = random.integers(-1, 2, size=(2, 3, 2))
    image_of, text_of = np.array([0, 0, 1, 2, 2]), random.integers(3, size=5)
    similarity, right = texts[text_of] @ images.T, image_of[:, None] == np.arange(3)
    expected = {
        f"{way} R@{k}": 100 * np.mean([hits_over_all_orders(*query, k) for query in zip(*matrices, strict=True)])
        for way, matrices in {"i2t": (similarity.T, right.T), "t2i": (similarity, right)}.items()
        for k in (1, 2, 4)
    }
    protocol = replace(BENCHMARK_PROTOCOL, recall_at=(1, 2, 4))
    assert scores(images, texts, image_of, text_of, protocol).recall == pytest.approx(expected)


def test_a_shared_caption_is_right_for_all_its_images_in_a_table_and_for_one_in_a_benchmark():
    images, texts = np.array([[2, 0], [1, 0], [0, 2], [0, 1]]), np.eye(2)
    assert scores(images, texts, range(4), [0, 0, 1, 1], PAIR_PROTOCOL).score == 100
    recall = scores(images, texts, range(4), [0, 0, 1, 1]).recall
    assert recall["i2t R@1"] == recall["t2i R@1"] == 50
    assert "merged" in str(PAIR_PROTOCOL) and "only its own image" in str(BENCHMARK_PROTOCOL)


def test_5000_images_are_also_scored_in_five_folds(monkeypatch):
    monkeypatch.setattr(AsGiven, "inference_batch", 1000)
    random = np.random.default_rng(0)
    images = random.normal(size=(5000, 8))
    texts = images + 0.5 * random.normal(size=images.shape)
    found = scores(images, texts, range(5000), range(5000))
    folds = [texts[at : at + 1000] @ images[at : at + 1000].T for at in range(0, 5000, 1000)]
    for way, axis in (("i2t", 0), ("t2i", 1)):
        expected = 100 * np.mean([fold.argmax(axis) == np.arange(1000) for fold in folds])
        assert found.by_category["1K"][f"{way} R@1"] == pytest.approx(expected, abs=0.05)
    assert found.recall["t2i R@1"] == pytest.approx(
        100 * np.mean((texts @ images.T).argmax(1) == range(5000)), abs=0.05
    )
    assert found.by_category["1K"]["rSum"] > found.rsum


@pytest.fixture
def karpathy(tmp_path, monkeypatch):
    """Writes 20 images, and returns a function that reads a file of them, with some images' captions replaced."""
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    for number in range(20):
        Image.new("RGB", (8, 8), (12 * number, 90, 0)).save(tmp_path / f"{number}.png")

    def read(replaced=None, splits=SPLITS):
        captions = {number: [f"{number} {k}" for k in range(5)] for number in range(20)} | (replaced or {})
        sentences = [[{"raw": raw} for raw in captions[number]] for number in range(20)]
        images = [{"filename": f"{n}.png", "split": split, "sentences": sentences[n]} for n, split in enumerate(splits)]
        (tmp_path / "dataset.json").write_text(json.dumps({"images": images}))
        return load_dataset(Config(dataset="karpathy", data_root=tmp_path / "dataset.json"))

    return read


def copy_image(folder, source, destination):
    (folder / f"{destination}.png").write_bytes((folder / f"{source}.png").read_bytes())


def names(dataset, images):
    return [int(dataset.images.names[image].removesuffix(".png")) for image in images]


def test_the_splits_are_the_files_and_only_empty_captions_are_left_out(karpathy):
    dataset = karpathy({18: ["same"] * 5, 19: ["same"] * 5})
    assert dataset.counts == {"train": 60, "queries": 20, "gallery": 4}
    assert names(dataset, [*dataset.validation.gallery, *dataset.evaluation[0].gallery]) == list(range(12, 20))
    emptied = karpathy(dict.fromkeys((0, 12, 19), ["a caption", " ", None]))
    assert emptied.counts == {"train": 56, "queries": 16, "gallery": 4} and len(emptied.validation.triplets) == 16
    assert karpathy(splits=["train"] * 16 + ["test"] * 4).validation is None


def test_a_file_in_another_format_is_told_where(karpathy):
    with pytest.raises(ConeSepError, match="images > 3 > sentences"):
        karpathy({3: [["a", "list"]]})


def test_copies_of_a_scored_image_are_kept_in_its_gallery_and_out_of_training(karpathy, tmp_path):
    for source, destination in ((19, 18), (19, 0), (12, 1)):
        copy_image(tmp_path, source, destination)
    assert karpathy().counts == {"train": 50, "queries": 20, "gallery": 4}


def test_a_val_split_that_cannot_tell_models_apart_is_refused_before_anything_is_encoded(karpathy, tmp_path):
    karpathy(dict.fromkeys(range(12, 16), ["same"]))
    with pytest.raises(ConeSepError, match="they all have the same text, 'same'"):
        prepare(Config(dataset="karpathy", data_root=tmp_path / "dataset.json", backbone="small", batch_size=8))
    assert not list((tmp_path / "cache").glob("features*"))


@pytest.fixture
def with_val(tmp_path, monkeypatch):
    """Returns settings whose vectors are then read as a benchmark, with half of the scored images as its val split."""
    config = vectors(tmp_path, method="infonce", sigma=0.5, epochs=2, run_dir=tmp_path / "run")
    dataset = load_dataset(config)
    test, val = (Queries(rows, rows[:, 2].unique()) for rows in dataset.evaluation[0].triplets.split([80, 40]))
    benchmark = replace(dataset, evaluation=[test], validation=val, protocol=BENCHMARK_PROTOCOL)
    monkeypatch.setitem(READERS, "embeddings", lambda _: benchmark)
    return config


@pytest.fixture
def scored_sizes(monkeypatch):
    sizes, scoring = [], evaluation.pair_scores
    monkeypatch.setattr(
        evaluation, "pair_scores", lambda *given: sizes.append(len(given[2].triplets)) or scoring(*given)
    )
    return sizes


def test_val_serves_the_curve_and_early_stopping_and_test_comes_last(with_val, scored_sizes):
    experiment = prepare(with_val.replace(method="infonce_early"))
    run = train(experiment)
    assert scored_sizes == [40] * (2 + len(run.history)) + [80, 80]  # the trained model, and the untrained one
    assert run.metrics["score"] == experiment.evaluate(run.composer).score != run.history[-1]["score"]
    assert run.metrics["comparable"] and "only its own image is right" in run.metrics["protocol"]


def test_tuning_trains_on_every_row_and_never_scores_test(with_val, scored_sizes):
    run = train(prepare(with_val.replace(holdout=0.2)))
    assert set(scored_sizes) == {40} and run.metrics["counts"]["train"] == 480
    assert not run.metrics["comparable"] and "val split" in run.metrics["protocol"]


def test_a_run_that_was_scored_by_merging_texts_is_kept_but_never_taken_for_a_new_one(tmp_path, monkeypatch):
    config = vectors(tmp_path, method="infonce", epochs=1, warmup_epochs=0, run_dir=tmp_path / "run")
    old = train(prepare(config)).metrics
    assert not old["comparable"]
    benchmark = replace(load_dataset(config), protocol=replace(BENCHMARK_PROTOCOL, note=""))
    monkeypatch.setitem(READERS, "embeddings", lambda _: benchmark)
    assert "field's rule" in train(prepare(config)).metrics["protocol"]
    assert load_run(*(tmp_path / "run" / "superseded").iterdir()).metrics == old


def test_noise_by_image_makes_all_the_captions_of_an_image_wrong_together(karpathy):
    dataset = karpathy({3: ["one", "two"]})
    _, noisy, record = corruption.corrupt(dataset, corruption.BUILT_IN["by_image"], 0.5, 0)
    moves = set(zip(dataset.train[:, 2].tolist(), noisy[:, 2].tolist(), strict=True))
    assert len(moves) == len({new for _, new in moves}) == 12 and sum(old != new for old, new in moves) == 6
    assert noisy[:, 1].equal(dataset.train[:, 1]) and record.is_clean.equal(noisy[:, 2] == dataset.train[:, 2])


def applied(dataset, folder, indices):
    """Return the image that each caption is trained with."""
    np.save(folder / "noise.npy", indices)
    _, noisy, _ = corruption.with_noise(dataset, folder / "noise.npy", 0, 0)
    return dict(zip((dataset.texts[text] for text in noisy[:, 1]), names(dataset, noisy[:, 2]), strict=True))


@pytest.mark.parametrize("per_image", [1, 5])
def test_both_forms_of_the_fields_files_give_each_caption_the_image_that_they_name(per_image, karpathy, tmp_path):
    indices = np.random.default_rng(0).permutation(np.arange(12).repeat(per_image))
    expected = {f"{at // 5} {at % 5}": image for at, image in enumerate(indices.repeat(5 // per_image))}
    assert applied(karpathy(), tmp_path, indices) == expected
    with_a_sixth = karpathy({3: [f"3 {k}" for k in range(6)]})
    assert applied(with_a_sixth, tmp_path, indices) == expected | {"3 5": expected["3 4"]}

    copy_image(tmp_path, 19, 2)  # the numbers stay the file's, and the scored image stays out of training
    rest = {text: int(text.split()[0]) if image == 2 else image for text, image in expected.items() if text[0] != "2"}
    assert applied(karpathy(), tmp_path, indices) == rest


def test_a_run_records_the_share_of_a_file_of_indices_and_lends_that_noise(tmp_path):
    np.save(tmp_path / "noise.npy", np.r_[np.roll(np.arange(60), 1), 60:240])
    experiment = prepare(vectors(tmp_path, method="infonce", noise=tmp_path / "noise.npy", epochs=1, warmup_epochs=0))
    run = train(experiment.replace(run_dir=tmp_path / "run"))
    assert run.config.sigma == 0.25 == 1 - run.record.is_clean.float().mean()
    assert experiment.replace(noise=run.path / "noise.csv").data.triplets.equal(experiment.data.triplets)


@pytest.mark.parametrize(
    ("indices", "problem"),
    [
        (np.arange(29000), "29,000 indices.*240 training images or of their 480 captions"),
        (np.arange(1, 241), "numbers from 0"),
        (np.arange(240).reshape(2, -1), "must hold a shuffle"),
        (np.arange(0), "holds 0 indices"),
        (np.arange(240.0), "no plain array of whole numbers"),
        (np.arange(240).astype(object), "no plain array of whole numbers"),  # which numpy stores as a pickle
    ],
)
def test_a_file_that_fits_neither_form_is_refused(indices, problem, tmp_path):
    np.save(tmp_path / "noise.npy", indices)
    data_root = write_pair_embeddings(tmp_path / "pairs.npz")
    with pytest.raises(ConeSepError, match=problem):
        prepare(Config(dataset="embeddings", data_root=data_root, noise=tmp_path / "noise.npy"))
