"""Realistic noise: each kind is the mistake that it is recorded as."""

from dataclasses import replace

import pytest
import torch
from tiny_datasets import own_cache, write_shoes  # noqa: F401
from tiny_models import write_tiny_blip2, write_tiny_clip

from conesep_lib import Config, prepare, train
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.corruption import ATTRIBUTES, MISTAKES, VAGUE_TEXTS, WORD, corrupt, realistic_noise
from conesep_lib.datasets.wardrobe import looks


@pytest.fixture(scope="module")
def wardrobe():
    whole = load_dataset(Config())
    return replace(whole, train=whole.train[:400])


def test_each_kind_is_what_its_name_says(wardrobe):
    dataset, noisy, record = corrupt(wardrobe, realistic_noise, 0.4, seed=0)
    clean, rows = wardrobe.train, {kind: record.of_kind(kind) for kind in MISTAKES}
    assert [int(each.sum()) for each in rows.values()] == [40] * 4
    assert noisy[record.is_clean].equal(clean[record.is_clean]) and len(set(dataset.texts)) == len(dataset.texts)
    assert noisy[rows["reversed"]].equal(clean[rows["reversed"]].flip(1))
    assert {dataset.texts[text] for text in noisy[rows["vague_text"], 1]} <= set(VAGUE_TEXTS)
    for kind, column in (("wrong_word", 1), ("vague_text", 1), ("near_target", 2)):
        assert (noisy != clean)[rows[kind]].eq(torch.arange(3) == column).all()

    for old, new in zip(clean[rows["wrong_word"], 1], noisy[rows["wrong_word"], 1], strict=True):
        pairs = zip(WORD.findall(dataset.texts[old]), WORD.findall(dataset.texts[new]), strict=True)
        (changed,) = [set(pair) for pair in pairs if pair[0] != pair[1]]
        assert any(changed <= set(line) for line in ATTRIBUTES)

    pool = clean[:, [0, 2]].unique()
    thumbnails = dict(zip(pool.tolist(), dataset.images.thumbnails(pool).float(), strict=True))
    for (reference, _, old), new in zip(
        clean[rows["near_target"]].tolist(), noisy[rows["near_target"], 2], strict=True
    ):
        others = [image for image in thumbnails if looks()[image] not in (looks()[old], looks()[reference])]
        assert new == min(others, key=lambda image: (thumbnails[image] - thumbnails[old]).square().sum())


@pytest.mark.parametrize("sigma", [0, 0.005, 1])
def test_texts_with_no_known_attribute_get_a_wrong_word_too(wardrobe, sigma):
    foreign = replace(wardrobe, texts=[f"是 颜色{number}" for number in range(len(wardrobe.texts))])
    record = corrupt(foreign, realistic_noise, sigma, seed=0)[2]
    assert 400 * sigma - 3 <= (~record.is_clean).sum() <= 400 * sigma
    assert record.of_kind("wrong_word").sum() >= 95 * (sigma == 1)


def test_it_is_the_same_under_every_backbone_and_can_be_applied_again(tmp_path):
    settings = {"dataset": "shoes", "data_root": write_shoes(tmp_path / "shoes", 21), "batch_size": 4, "epochs": 1}
    first = prepare(Config(**settings, noise="realistic", sigma=0.8, backbone=write_tiny_clip(tmp_path / "clip")))
    other = first.replace(backbone=write_tiny_blip2(tmp_path / "blip2"))
    again = first.replace(noise=train(first).path / "noise.csv", seed=9)

    def spelt(experiment):
        return [(r, experiment.dataset.texts[t], y) for r, t, y in experiment.data.triplets.tolist()]

    assert spelt(first) == spelt(other) == spelt(again) != spelt(first.replace(seed=1))
    assert again.record.kind.equal(first.record.kind) and first.record.of_kind("vague_text").sum() == 4
    assert again.data.batch(torch.arange(20)).text.equal(first.data.batch(torch.arange(20)).text)
