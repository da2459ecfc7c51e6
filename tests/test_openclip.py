import json

import huggingface_hub.constants
import open_clip
import pytest
import torch
from PIL import Image
from tiny_datasets import edit_json, named, own_cache, write_shoes  # noqa: F401
from tiny_models import CLIP_CONTEXT, IMAGE_SIZE, write_tiny_clip

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones.base import Backbone
from conesep_lib.backbones.cache import FeatureCache
from conesep_lib.datasets.files import inspect_files

CPU = torch.device("cpu")
SUGGESTION = "(?s)could not load the weights.*-p backbone siglip or -p backbone small"


@pytest.fixture
def config(tmp_path):
    root, backbone = write_shoes(tmp_path / "data"), write_tiny_clip(tmp_path / "clip")
    return Config(dataset="shoes", data_root=root, backbone=backbone, sigma=0, batch_size=7, epochs=2, device="cpu")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def search(run, tmp_path):
    return run.search(tmp_path / "data/womens_boots/0/t0.jpg", "has 0 straps", tmp_path / "data", top=3)


def test_the_features_equal_open_clips_own(config):
    experiment = prepare(config)
    batch = experiment.data.batch(torch.arange(7))

    stock, _, transform = open_clip.create_model_and_transforms(config.backbone)
    files = dict(zip(experiment.dataset.images.names, experiment.dataset.images.paths, strict=True))
    references, texts, targets = zip(*named(experiment.dataset, experiment.data.triplets), strict=True)

    def images(names):
        pixels = torch.stack([transform(Image.open(files[name])) for name in names])
        return stock.eval().encode_image(pixels, normalize=True)

    text = stock.eval().encode_text(open_clip.get_tokenizer(config.backbone)(list(texts)), normalize=True)
    torch.testing.assert_close([batch.reference, batch.text, batch.target], [images(references), text, images(targets)])
    assert experiment.composer_class.knows_alignment


def test_a_trained_run_finds_its_target(config, tmp_path):
    experiment = prepare(config.replace(method="infonce", epochs=25, learning_rate=1e-2))
    run = load_run(train(experiment).path, "cpu")
    assert run.history[-1]["losses"]["infonce"] < run.history[0]["losses"]["infonce"] / 3
    assert "t1.jpg" in [match.path.name for match in search(run, tmp_path)]


@pytest.mark.parametrize("turn", [0, 90])
def test_for_older_run_folders_pictures_are_padded_not_cropped(config, tmp_path, turn):
    tall = Image.new("RGB", (IMAGE_SIZE // 4, IMAGE_SIZE), "blue")
    tall.paste("red", (0, 0, tall.width, 4))  # a centre crop would lose this end
    padded, cropped = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white"), Image.new("RGB", (8, 8), "blue")
    padded.paste(tall, ((IMAGE_SIZE - tall.width) // 2, 0))
    paths = {name: tmp_path / f"{name}.png" for name in ("tall", "padded", "cropped")}
    for picture, path in zip((tall, padded, cropped), paths.values(), strict=True):
        picture.rotate(turn, expand=True).save(path)
    features = FeatureCache(Backbone(config.backbone, 0, version=1), CPU).images(inspect_files(paths, "error")[0])[
        torch.arange(3)
    ]
    torch.testing.assert_close(features[0], features[1])
    assert (features[0] - features[2]).norm() > 0.1


@pytest.mark.parametrize("resizing", [{}, {"resize_mode": "squash", "interpolation": "bilinear"}])
def test_each_model_gets_its_own_preprocessing(tmp_path, resizing):
    backbone = write_tiny_clip(tmp_path / "clip", **resizing)
    Image.effect_mandelbrot((40, 90), (-2, -1, 1, 1), 20).convert("RGB").save(path := tmp_path / "tall.png")
    stock, _, transform = open_clip.create_model_and_transforms(backbone)
    found = FeatureCache(Backbone(backbone, 0), CPU).images(inspect_files({"tall": path}, "error")[0])[torch.arange(1)]
    torch.testing.assert_close(found, stock.eval().encode_image(transform(Image.open(path))[None], normalize=True))


def test_a_text_overflows_only_past_the_context(config):
    texts = ["red " * words for words in (0, CLIP_CONTEXT - 2, CLIP_CONTEXT - 1)]  # two tokens mark the ends
    assert Backbone(config.backbone, 0).load(CPU).overflows(texts).tolist() == [False, False, True]


def test_the_spelling_of_spaces_and_accents_does_not_matter(config):
    texts = ["is réd", "is\N{NO-BREAK SPACE}re\N{COMBINING ACUTE ACCENT}d"]
    torch.testing.assert_close(*Backbone(config.backbone, 0).load(CPU).encode_texts(texts))


@pytest.mark.parametrize("content", [None, b"<html>429</html>"])
def test_a_folder_without_sound_weights_is_an_error(config, tmp_path, content):
    weights = tmp_path / "clip/open_clip_model.safetensors"
    weights.unlink()
    if content:
        weights.write_bytes(content)
    with pytest.raises(ConeSepError, match=SUGGESTION):
        prepare(config)


@pytest.mark.parametrize(
    "backbone", ["ViT-B-32:laion2b_s34b_b79k", "hf-hub:example/absent", "ViT-B-32:no_such_tag", "No-Model:openai"]
)
def test_a_failed_download_or_a_wrong_name_is_an_error(config, offline, backbone):
    with pytest.raises(ConeSepError, match=SUGGESTION):
        prepare(config.replace(backbone=backbone))


def test_a_hub_model_loads_only_if_its_weights_arrive(config, tmp_path, offline):
    """Given the configuration alone, open_clip would go on with random weights."""
    repository, commit = tmp_path / "hub/models--example--tiny", "0" * 40
    write_tiny_clip(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    from_hub = prepare(config.replace(backbone="hf-hub:example/tiny")).features.images[torch.arange(16)]
    torch.testing.assert_close(from_hub, prepare(config).features.images[torch.arange(16)])
    (repository / "snapshots" / commit / "open_clip_model.safetensors").unlink()
    with pytest.raises(ConeSepError, match=SUGGESTION):
        Backbone("hf-hub:example/tiny", 0).load(CPU)


@pytest.mark.parametrize("architecture", ["Tiny-B-16", "Tiny-B/16"])
def test_weights_by_tag_get_the_activation_that_they_were_trained_with(config, tmp_path, monkeypatch, architecture):
    model_config = json.loads((tmp_path / "clip/open_clip_config.json").read_text())["model_cfg"]
    weights = {"file": str(tmp_path / "clip/open_clip_model.safetensors"), "quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny-B-16", model_config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny-B-16", {"openai": weights})
    encoder = Backbone(f"{architecture}:openai", 0).load(CPU)
    assert any(type(layer).__name__ == "QuickGELU" for layer in encoder.model.modules())
    assert encoder.encode_texts(["is red"]).shape == (1, 16)


def test_new_weights_in_the_folder_are_noticed(config, tmp_path):
    first = prepare(config)
    path = train(first).path
    write_tiny_clip(tmp_path / "clip", seed=1)
    with pytest.raises(ConeSepError, match="now has other weights"):
        search(load_run(path, "cpu"), tmp_path)
    second = prepare(config)
    assert not torch.allclose(first.features.images[torch.arange(16)], second.features.images[torch.arange(16)])
    train(second)
    assert len(list((path / "superseded").iterdir())) == 1


def test_new_preprocessing_in_the_folder_is_noticed(config, tmp_path):
    before = prepare(config).features.images[torch.arange(16)]
    edit_json(tmp_path / "clip/open_clip_config.json", lambda file: file["preprocess_cfg"].update(mean=[0, 0, 0]))
    assert not torch.allclose(before, prepare(config).features.images[torch.arange(16)])
