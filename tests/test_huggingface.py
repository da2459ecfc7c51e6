"""CLIP-like models of transformers: SigLIP's real weights, and a tiny CLIP."""

import socket
from dataclasses import replace

import pytest
import torch
from huggingface_hub import close_session, snapshot_download
from huggingface_hub.utils import are_progress_bars_disabled
from PIL import Image
from tiny_datasets import own_cache, write_shoes  # noqa: F401
from tiny_models import write_tiny_blip2, write_tiny_hf_clip, write_tiny_siglip2
from torch.testing import assert_close
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer, Siglip2Config
from transformers.utils import logging

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib._support.digests import digest
from conesep_lib._support.storage import cache_root, read_json, write_json
from conesep_lib.backbones import FAMILIES, base
from conesep_lib.backbones.base import Backbone
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.backbones.huggingface import SIGLIP
from conesep_lib.datasets import load_dataset
from conesep_lib.datasets.files import inspect_files

CPU = torch.device("cpu")
TEXTS = ["is red, and has NO stripes.", "is blue"]


@pytest.fixture
def pictures(tmp_path):
    """A tall JPEG, large enough to be decoded at a reduced size if that were allowed, and a wide PNG."""
    garments = load_dataset(Config()).images
    garments.open(0).resize((500, 1100)).save(tmp_path / "tall.jpg")
    garments.open(9).resize((90, 40)).save(tmp_path / "wide.png")
    return inspect_files({name: tmp_path / name for name in ("tall.jpg", "wide.png")}, "error")[0]


def assert_equal_to_the_stock_pipeline(encoder, source, pictures, length):
    pixels = AutoImageProcessor.from_pretrained(source)([Image.open(p) for p in pictures.paths], return_tensors="pt")
    tokens = AutoTokenizer.from_pretrained(source)(TEXTS, padding="max_length", max_length=length, return_tensors="pt")
    with torch.no_grad():
        stock = AutoModel.from_pretrained(source)(**pixels, **tokens)
    assert_close(next(base.encode_images(encoder, pictures.open, [0, 1])), stock.image_embeds, atol=1e-5, rtol=0)
    assert_close(next(base.encode_texts(encoder, TEXTS)), stock.text_embeds, atol=1e-5, rtol=0)
    assert all((first - second).norm() > 0.01 for first, second in (stock.image_embeds, stock.text_embeds))


@pytest.mark.slow
def test_siglips_vectors_equal_the_stock_pipelines_with_no_network(pictures, monkeypatch):
    try:
        folder = snapshot_download(SIGLIP, allow_patterns=["*.json", "*.model", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{SIGLIP} cannot be downloaded: {error}")
    close_session()  # or a connection that is already open would be used again
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("looked for the network"))
    encoder = Backbone("siglip", 0).load(CPU)
    assert_equal_to_the_stock_pipeline(encoder, folder, pictures, 64)
    assert encoder.overflows(["red " * 63, "red " * 64]).tolist() == [False, True]


def test_another_model_gets_its_own_preprocessing(pictures, tmp_path):
    encoder = Backbone(write_tiny_hf_clip(tmp_path / "clip"), 0).load(CPU)
    assert_equal_to_the_stock_pipeline(encoder, tmp_path / "clip", pictures, 16)


def test_it_trains_and_searches(tmp_path):
    root, backbone = write_shoes(tmp_path / "data"), write_tiny_hf_clip(tmp_path / "clip")
    run = train(prepare(Config(dataset="shoes", data_root=root, backbone=backbone, batch_size=7, epochs=2)))
    assert len(load_run(run.path).search(root / "womens_boots/0/t0.jpg", "is red", root, top=3)) == 3


@pytest.mark.parametrize(
    ("error", "in_bf16"), [(0, [False, True, True, True, True]), (0.5, [False, True, False, False, False])]
)
def test_bf16_is_used_only_where_it_is_fast_and_agrees(error, in_bf16, tmp_path, monkeypatch):
    encoder, calls = Backbone(write_tiny_hf_clip(tmp_path / "clip"), 0).load(CPU), []

    def forward(texts):
        calls.append(torch.is_autocast_enabled("cpu"))
        return torch.tensor([[1, error * calls[-1]]])

    monkeypatch.setattr(encoder, "encode_texts", forward)
    monkeypatch.setattr(base, "TEXT_BATCH", 1)
    for fast, expected in ((False, [False] * 3), (True, in_bf16)):
        monkeypatch.setattr(base, "has_fast_bf16", lambda device, fast=fast: fast)
        calls.clear()
        assert torch.cat(list(base.encode_texts(encoder, ["a", "b", "c"]))).tolist() == [[1, 0]] * 3
        assert calls == expected


def test_loading_leaves_the_progress_bars_and_the_warnings_as_they_were(tmp_path, capsys):
    name = write_tiny_hf_clip(tmp_path / "clip")
    verbosity = logging.get_verbosity()
    capsys.readouterr()
    Backbone(name, 0).load(CPU)
    assert capsys.readouterr().err == ""
    assert logging.get_verbosity() == verbosity and not are_progress_bars_disabled()
    AutoModel.from_pretrained(tmp_path / "clip")
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer*", "preprocessor_config.json"])
def test_an_incomplete_model_is_an_error(lost, tmp_path):
    backbone = write_tiny_hf_clip(tmp_path / "clip")
    for file in (tmp_path / "clip").glob(lost):
        file.unlink()
    with pytest.raises(ConeSepError, match="(?s)could not load the weights.*-p backbone siglip"):
        Backbone(backbone, 0).load(CPU)


def test_a_model_of_another_kind_is_refused(tmp_path):
    write_tiny_blip2(tmp_path / "blip2")
    with pytest.raises(ConeSepError, match="an image tower with a text tower, and this is a blip-2 model"):
        Backbone(f"hf:{tmp_path / 'blip2'}", 0).load(CPU)


def test_a_naflex_model_and_pickled_weights_are_refused_by_their_cause(tmp_path, monkeypatch):
    Siglip2Config().save_pretrained(tmp_path / "naflex")
    pickled = write_tiny_hf_clip(tmp_path / "clip")
    (tmp_path / "clip/model.safetensors").rename(tmp_path / "clip/pytorch_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled"))
    for name, cause in ((f"hf:{tmp_path / 'naflex'}", "NaFlex model"), (pickled, r"only \.bin weights")):
        with pytest.raises(ConeSepError, match=cause) as refusal:
            Backbone(name, 0).load(CPU)
        assert "connection" not in str(refusal.value)


@pytest.mark.parametrize("write", [write_tiny_hf_clip, write_tiny_siglip2])
def test_siglip2_alone_gets_lower_case_and_its_older_runs_keep_their_capitals(write, tmp_path, monkeypatch):
    root, name, changes = write_shoes(tmp_path / "data"), write(tmp_path / "model"), write is write_tiny_siglip2
    config = Config(dataset="shoes", data_root=root, backbone=name, batch_size=7, epochs=1)
    image, texts = root / "womens_boots/0/t0.jpg", ["Is RED", "is red"]
    with monkeypatch.context() as released:
        released.setitem(FAMILIES, "hf:", replace(FAMILIES["hf:"], version=1))
        old_run, old = train(prepare(config.replace(run_dir=tmp_path / "old"))), FeatureCache(Backbone(name, 0), CPU)
        as_typed, queries = old.texts(texts)[torch.arange(2)], old_run.embed_queries([image] * 2, texts)
    description = read_json(path := next(cache_root().glob("*/*/backbone.json")))
    del description["checksum"], description["needs_lower_case"]
    write_json(path, description | {"checksum": digest(repr(description))})

    new = FeatureCache(Backbone(name, 0), CPU)
    assert new.backbone.key() == old.backbone.key() and (new.fingerprint != old.fingerprint) == changes
    assert (as_typed[0] - as_typed[1]).norm().gt(1e-4) == changes and (
        abs(queries[0] - queries[1]).max() > 1e-5
    ) == changes
    assert_close(new.texts(texts)[torch.arange(2)], as_typed[[1, 1]])
    assert_close(*train(prepare(config)).embed_queries([image] * 2, texts), atol=1e-6, rtol=0)
    assert_close(load_run(old_run.path).embed_queries([image] * 2, texts), queries)
    assert len(load_run(old_run.path).search(image, "Is RED", root, top=3)) == 3
    monkeypatch.delattr(Backbone, "load")
    assert FeatureCache(Backbone(name, 0), CPU).fingerprint == new.fingerprint
