"""What the feature cache notices, with a backbone that counts its work."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from conesep_lib import ConeSepError, Config
from conesep_lib.backbones import FAMILIES, base
from conesep_lib.backbones.base import Backbone, Encoder
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.files import inspect_files


class CountingEncoder(Encoder):
    size, mean, deviation = 8, (0, 0, 0), (1, 1, 1)

    def __init__(self):
        self.model, self.encoded, self.loads = torch.nn.Linear(1, 1), 0, 0

    def encode_pixels(self, pixels):
        self.encoded += len(pixels)
        return pixels.mean((2, 3))

    def encode_texts(self, texts):
        self.encoded += len(texts)
        return torch.tensor([[float(len(text))] for text in texts])

    def overflows(self, texts):
        return torch.zeros(len(texts), dtype=torch.bool)

    def composer_spec(self):
        return {"kind": "combiner"}


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    counting = CountingEncoder()

    def load(backbone, device):
        counting.loads += 1
        return counting

    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Backbone, "load", load)
    for index, colour in enumerate(["red", "blue", "red"]):
        Image.new("RGB", (8, 8), colour).save(tmp_path / f"{index}.png")
    return counting


def cache(name="small", size=8):
    return FeatureCache(Backbone(name, size), torch.device("cpu"))


def colours(folder, **backbone):
    images, _ = inspect_files({path.name: path for path in sorted(folder.glob("*.png"))}, "error")
    return cache(**backbone).images(images)[torch.arange(3)].argmax(1).tolist()


def test_each_image_and_text_is_encoded_once_and_a_warm_cache_loads_nothing(encoder, tmp_path):
    for _ in range(2):
        assert colours(tmp_path) == [0, 2, 0]
        assert cache().texts(["abc", "a", "ab"])[torch.arange(3)][:, 0].tolist() == [3, 1, 2]
        assert (encoder.encoded, encoder.loads) == (5, 2)


def test_a_changed_image_is_encoded_again(encoder, tmp_path):
    colours(tmp_path)
    Image.new("RGB", (8, 8), "green").save(tmp_path / "0.png")
    assert colours(tmp_path) == [1, 2, 0]
    assert encoder.encoded == 3


def test_another_backbone_size_or_version_is_encoded_again(encoder, tmp_path, monkeypatch):
    colours(tmp_path), colours(tmp_path, name="hf-hub:other/model"), colours(tmp_path, size=16)
    assert encoder.encoded == 6
    monkeypatch.setitem(FAMILIES, "small", replace(FAMILIES["small"], version=2))
    colours(tmp_path)
    assert encoder.encoded == 8


def test_the_pixels_behind_the_present_versions_have_not_changed():
    """If this fails, raise DYE_VERSION or the families' versions, or caches will go on serving the old features."""
    garment = load_dataset(Config()).images.open(5)
    pixels = CountingEncoder().preprocess(garment.crop((0, 0, 64, 40)))
    assert [np.asarray(garment).mean(), float(pixels.mean()), float(pixels.std())] == pytest.approx(
        [177.399, 0.81636, 0.21596], rel=2e-4
    )


def test_features_of_two_versions_of_a_model_are_never_mixed(encoder):
    before = cache()
    before.texts(["a"])
    encoder.model.weight.data += 1
    with pytest.raises(ConeSepError, match="have changed"):
        cache().texts(["a", "ab"])
    cache().texts(["a", "ab"])
    assert encoder.encoded == 3 and cache().fingerprint != before.fingerprint


@pytest.mark.parametrize("pattern", ["images/*.safetensors", "backbone.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-7], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["emptied", "truncated", "one bit flipped"],
)
def test_a_damaged_file_is_rebuilt_with_a_notice(pattern, damage, encoder, tmp_path, capsys):
    colours(tmp_path)
    (path,) = (tmp_path / "cache").rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    for notices in (1, 0):
        assert colours(tmp_path) == [0, 2, 0]
        assert capsys.readouterr().err.count("damaged and will be rebuilt") == notices


@pytest.mark.parametrize(("is_quick", "seconds_a_batch"), [(False, 30), (True, 30), (False, 1)])
def test_a_long_encoding_says_how_long_before_it_gives_anything(is_quick, seconds_a_batch, monkeypatch, capsys):
    encoder = CountingEncoder()
    encoder.is_quick = is_quick
    monkeypatch.setattr(base, "TEXT_BATCH", 1)
    monkeypatch.setattr(base, "MOST_WORKERS", 1)
    monkeypatch.setattr(base, "side_by_side", lambda work, items, workers: map(work, items))
    monkeypatch.setattr(base, "time", SimpleNamespace(perf_counter=lambda: encoder.encoded * seconds_a_batch))
    batches = base.encode_texts(encoder, ["a" * length for length in range(42)])
    first = next(batches)
    said = capsys.readouterr().err
    assert ("42 texts on the CPU will take about 20 minutes" in said) == (seconds_a_batch == 30)
    assert ("-p backbone small" in said) == (seconds_a_batch == 30 and not is_quick)
    assert encoder.encoded == 2 and torch.cat([first, *batches])[:, 0].tolist() == list(range(42))
