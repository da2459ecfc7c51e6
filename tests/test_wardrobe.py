from dataclasses import replace

import numpy as np
import pytest
import torch

from conesep_lib import Config
from conesep_lib.datasets import load_dataset, noise_file
from conesep_lib.datasets.corruption import BUILT_IN, corrupt, held_out_rows, hold_out, likeness, with_noise
from conesep_lib.datasets.wardrobe import COLOURS, looks


@pytest.fixture(scope="module")
def wardrobe():
    return load_dataset(Config())


def test_sizes_and_subsets(wardrobe):
    assert wardrobe.counts == {"train": 6000, "queries": 1650, "gallery": 1980}
    queries = wardrobe.evaluation[0]
    for (reference, _, target), subset in zip(queries.triplets.tolist(), queries.subsets.tolist(), strict=True):
        assert reference != target and {reference, target} <= set(subset)
        assert len({looks()[image] for image in subset}) == 6
    assert np.asarray(wardrobe.images.open(0)).shape == (64, 64, 3)


def test_training_and_evaluation_share_no_garment(wardrobe):
    def garments(images):
        return {wardrobe.images.garments[image].tobytes() for image in images.flatten().tolist()}

    assert not garments(wardrobe.train[:, [0, 2]]) & garments(wardrobe.evaluation[0].gallery)


def test_a_text_names_just_what_changed(wardrobe):
    for reference, text, target in wardrobe.train.tolist():
        old, new, words = looks()[reference], looks()[target], wardrobe.texts[text]
        named = set(words.replace(",", "").split()) & set(COLOURS)
        assert (new.colour in named) == bool(named) == (old.colour != new.colour)
        assert (new.category in words) == (old.category != new.category)
        about_pattern = any(stem in words for stem in ("stripe", "dot", "check", "plain", "pattern", "solid"))
        assert about_pattern == (old.pattern != new.pattern)
        assert " a ankle" not in words and " a trousers" not in words


def test_hard_noise_falls_on_look_alikes(wardrobe):
    triplets = wardrobe.train[:300]
    record = corrupt(replace(wardrobe, train=triplets), BUILT_IN["hard"], 0.3, seed=0)[2]
    alike = likeness(wardrobe.images, triplets)
    assert alike[~record.is_clean].min() >= alike.quantile(0.69)
    assert likeness(wardrobe.images, torch.tensor([[5, 0, 5]])) == 0 > alike.max()


def test_held_out_triplets_share_no_image_with_training_or_evaluation(wardrobe):
    tuning = hold_out(wardrobe, 0.2, BUILT_IN["mixed"], 0.5, seed=0)
    held = tuning.evaluation[0]
    assert (len(tuning.train), len(held.triplets)) == (4800, 1200)
    assert not torch.isin(held.gallery, torch.cat([tuning.train[:, 0], tuning.train[:, 2]])).any()
    assert not torch.isin(held.gallery, wardrobe.evaluation[0].gallery).any()
    clean = set(map(tuple, wardrobe.train.tolist()))
    assert sum(tuple(row) not in clean for row in held.triplets.tolist()) == pytest.approx(600, abs=15)


@pytest.mark.parametrize("name", ["wardrobe", "wardrobe_pairs"])
def test_a_recorded_noise_is_parted_where_a_drawn_one_is(name, tmp_path):
    dataset = load_dataset(Config(dataset=name))
    _, noisy, record = corrupt(dataset, BUILT_IN["mixed"], 0.5, seed=0)
    noise_file.write(tmp_path / "noise.csv", record, noisy, {})
    tuning, rest, rest_record = with_noise(dataset, tmp_path / "noise.csv", 0.5, seed=7, holdout=0.2)

    held = held_out_rows(dataset, 0.2)
    drawn = with_noise(dataset, BUILT_IN["mixed"], 0.5, seed=0, holdout=0.2)[0]
    assert tuning.train.equal(drawn.train) and tuning.train_groups.equal(drawn.train_groups)
    assert tuning.evaluation[0].triplets.equal(noisy[held]) and rest.equal(noisy[~held])
    assert rest_record.kind.equal(record.kind[~held])
    known = rest_record.of_kind("text") & (rest_record.donor != torch.arange(len(rest)))
    assert known.sum() > 500 and rest[known, 1].equal(tuning.train[rest_record.donor[known], 1])
    tuning.check_evaluation()
