import math

import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings

from conesep_course.parameters import read_config
from conesep_lib import ConeSepError, Config, prepare
from conesep_lib._support.devices import choose_device
from conesep_lib.backbones.base import Backbone


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"sigma": value}, "sigma: .* from 0 to 1") for value in (-0.1, 1.5, math.nan, "0,8", "80%", True)],
        ({"method": "conesap"}, "method: .* choose from .*infonce"),
        ({"compare_with": "base"}, "compare_with: .*none"),
        ({"dataset": "mnist"}, "dataset: .*wardrobe"),
        ({"batch_size": 1}, "batch_size: .* 2 or more"),
        ({"batch_size": 6001}, "batch_size: .* at most 6000"),
        ({"epochs": 0}, "epochs: "),
        ({"sigmaa": 0.8}, "sigmaa: .* Did you mean sigma"),
        ({"dataset": "shoes"}, "data_root: .* -p data_root"),
        ({"dataset": "shoes", "data_root": "no/such/place"}, "data_root: .* does not exist"),
        ({"data_root": "."}, "data_root: wardrobe is built in"),
        ({"gallery": "val"}, "only fashioniq"),
        ({"backbone": "ViT-B-32"}, "backbone: .*MODEL:WEIGHTS"),
        ({"device": "gpu"}, "device: .*cuda"),
        ({"device": "cuda:99"}, "device: .* -p device auto"),
    ],
)
def test_bad_settings_stop_before_any_encoding(settings, message, monkeypatch):
    monkeypatch.setattr(Backbone, "key", lambda self: pytest.fail("reached the backbone"))
    with pytest.raises(ConeSepError, match=message):
        prepare(Config(**settings))


def test_values_as_papermill_sends_them():
    config = Config(sigma=1, retrain="false", learning_rate="1e-4", compare_with=None, run_dir=7, epochs="auto")
    assert (config.sigma, config.retrain, config.learning_rate) == (1.0, False, 1e-4)
    assert (config.compare_with, config.run_dir, config.epochs) == ("none", "7", 20)


def test_defaults_suit_the_backbone_and_dataset():
    def recipe(**settings):
        config = Config(data_root="anywhere", **settings)
        return config.backbone, config.epochs, config.warmup_epochs, config.learning_rate

    assert recipe(dataset="shoes") == ("siglip", 8, 2, 2e-3)
    assert recipe(dataset="shoes", backbone="ViT-B-32:openai") == ("ViT-B-32:openai", 12, 3, 1e-3)
    assert recipe(dataset="shoes", backbone="small", epochs=2) == ("small", 2, 1, 2e-3)
    assert recipe(dataset="fashioniq", backbone="blip2") == ("blip2", 20, 2, 2e-5)
    assert recipe(dataset="cirr", backbone="blip2") == ("blip2", 20, 2, 1e-5)


def test_prepare_and_not_config_reads_the_files(tmp_path):
    (tmp_path / "noise.csv").write_text("no noise record")
    config = synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"))
    with_bad_noise = config.replace(noise=tmp_path / "noise.csv")
    with pytest.raises(ConeSepError, match="noise.csv"):
        prepare(with_bad_noise)


def test_only_the_injected_cell_is_checked_for_typos():
    with pytest.raises(ConeSepError, match="Did you mean sigma"):
        read_config({"In": ["", "# Parameters\nsigmaa = 0.8\n", "read_config(globals())"]})
    rerun = {"In": ["", "# Parameters\nsigmaa = 0.8\n", "sigmas = [1]", "read_config(globals())"], "sigmas": [1]}
    assert read_config(rerun | {"sigma": 0.5}).sigma == 0.5


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_auto_prefers_cuda_then_mps(cuda, mps, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(cuda))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto").type == chosen
