import math

import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings
from torch.testing import assert_close

from conesep_course.parameters import read_config
from conesep_lib import ConeSepError, Config, prepare
from conesep_lib._support.devices import choose_device
from conesep_lib.backbones.base import Backbone
from conesep_lib.config import AUTOMATIC, OWN_DATA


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


def own_data(**settings):
    return Config(dataset="table", data_root="anywhere.csv", **settings)


def test_only_a_users_own_data_gets_no_noise_and_conesep_plus():
    as_the_notebook_sends = dict.fromkeys(AUTOMATIC, "auto") | {"kappa": 0.5, "partition": "mean", "balance": "true"}
    for dataset in OWN_DATA:
        config = Config(dataset=dataset, data_root="anywhere", **as_the_notebook_sends)
        assert (config.sigma, config.method, config.automatic) == (0, "conesep_plus", set(AUTOMATIC))
    for config in (Config(**as_the_notebook_sends), Config(dataset="shoes", data_root="anywhere")):
        assert (config.sigma, config.method, config.batch_size) == (0.2, "conesep", 128)
        assert config.for_rows(100) == config
    assert own_data().backbone == "siglip" and own_data(sigma=0.2).sigma == 0.2


@pytest.mark.parametrize("settings", [{"partition": "share"}, {"kappa": 0}, {"compare_with": "conesep_plus"}])
def test_a_command_that_is_about_conesep_trains_it(settings):
    assert own_data(**settings).method == "conesep"
    assert own_data(**settings, method="robust").method == "robust"


@pytest.mark.parametrize(
    ("rows", "settings", "recipe"),
    [
        (9253, {}, (128, 12, 3)),
        (4096, {"batch_size": 512}, (512, 12, 3)),
        (2400, {}, (128, 21, 5)),
        (480, {}, (32, 26, 6)),
        (100, {}, (25, 96, 24)),
        (2, {}, (2, 96, 24)),
        (480, {"epochs": 4}, (32, 4, 2)),
        (480, {"batch_size": 60, "warmup_epochs": 1}, (60, 48, 1)),
        (480, {"batch_size": 128, "epochs": 12}, (128, 12, 3)),
    ],
)
def test_a_small_table_gets_enough_steps_and_what_is_given_stays(rows, settings, recipe):
    config = own_data(backbone="small", **settings).for_rows(rows)
    assert (config.batch_size, config.epochs, config.warmup_epochs) == recipe
    assert config.for_rows(rows) == config
    assert config.automatic == set(AUTOMATIC) - {"backbone", *settings}
    assert Config.stored(config.model_dump()).for_rows(50).identity == config.identity


def test_a_run_folder_without_balance_was_trained_without_it():
    assert Config().balance and not Config.stored({"partition": "share"}).balance


class Network(torch.nn.Module):
    def __init__(self, image_width, text_width):
        super().__init__()
        self.image = torch.nn.Linear(image_width, 16)
        self.text = torch.nn.Linear(text_width, 16)

    def query(self, reference, text):
        return self.image(reference) + self.text(text)

    def target(self, image):
        return self.image(image)


@pytest.mark.parametrize(("rows", "composer"), [(2, "auto"), (100, "auto"), (100, Network)])
def test_a_table_smaller_than_a_batch_trains_and_says_how(rows, composer, tmp_path, capsys):
    path = write_embeddings(tmp_path / "own.npz", train=lambda train: train[:rows])
    experiment = prepare(Config(dataset="embeddings", data_root=path, composer=composer, epochs=3))
    assert "The method is conesep_plus" in capsys.readouterr().err and experiment.record.is_clean.all()
    trainer = experiment.trainer().fit()
    assert trainer.judge().trust.isfinite().all()
    assert rows == 2 or experiment.evaluate(trainer.composer).score > experiment.untrained.score


def test_the_defaults_come_close_to_infonce_on_a_small_table(tmp_path):
    experiment = prepare(Config(dataset="embeddings", data_root=write_embeddings(tmp_path / "own.npz")))
    ours, infonce = (each.trainer().fit() for each in (experiment, experiment.replace(method="infonce")))
    assert ours.epoch * ours.steps_per_epoch > 300
    assert experiment.evaluate(ours.composer).score > 0.95 * experiment.evaluate(infonce.composer).score > 50


def test_a_new_model_depends_on_its_seed_and_leaves_the_callers_generator_alone(tmp_path):
    experiment = prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz")))
    before = torch.get_rng_state()
    first = experiment.trainer().composer.state_dict()
    assert torch.get_rng_state().equal(before)
    torch.rand(1)
    assert_close(experiment.trainer().composer.state_dict(), first, rtol=0, atol=0)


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
