"""A user's own network, and the guards against training nothing."""

import re

import pandas as pd
import pytest
import synthetic
import torch
from lesson_tools import ROOT
from PIL import Image
from tiny_datasets import write_embeddings, write_pair_embeddings
from tiny_models import write_tiny_hf_clip
from torch import nn

from benchmarks.stored_numbers import PlainNetwork
from conesep_lib import ConeSepError, Config, Method, Verdict, load_run, prepare, train
from conesep_lib.methods import method_class, method_names
from conesep_lib.methods.baselines import InfoNCE

PAGE = (ROOT / "docs" / "own-code.md").read_text(encoding="utf-8")
NETWORK = re.search(r"## Your own network.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture
def added(tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    return f"{tmp_path / 'net.py'}:Added"


@pytest.fixture
def experiment(tmp_path):
    return prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), method="conesep", sigma=0.2))


@pytest.mark.parametrize("method", method_names())
def test_the_network_in_the_docs_learns_under_every_method(method, added, tmp_path):
    write = write_embeddings if "triplets" in method_class(method).tasks else write_pair_embeddings
    experiment = prepare(synthetic.on_embeddings(write(tmp_path / "own.npz"), composer=added, method=method))
    trainer = experiment.replace(learning_rate=0.01).trainer().fit()
    assert experiment.evaluate(trainer.composer).score > experiment.untrained.score + 30
    assert trainer.judge().trust.isfinite().all()


def test_it_resumes_opens_only_when_given_again_and_an_edit_starts_a_new_run(experiment, added, tmp_path):
    mine = experiment.replace(composer=added)

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(mine, stop)
    run = train(mine)
    assert run.metrics["resumed_from_epoch"] == 1 and run.path != train(experiment).path
    assert run.history == train(mine.replace(run_dir=tmp_path / "unbroken")).history
    assert mine.evaluate(load_run(run.path, composer=added).composer).score == run.metrics["score"]
    assert load_run(run.path).metrics == run.metrics
    with pytest.raises(ConeSepError, match=r"trained net.py:Added.*never run.*composer=CLASS"):
        _ = load_run(run.path).composer
    with pytest.raises(ConeSepError, match="do not fit a newly built PlainNetwork"):
        _ = load_run(run.path, composer=PlainNetwork).composer
    with pytest.raises(ConeSepError, match="trained a built-in composer"):
        load_run(train(experiment).path, composer=added)

    (tmp_path / "net.py").write_text(NETWORK.replace("return self.image(image)", "return 1 / 'typo'"))
    with pytest.raises(ConeSepError, match="Added failed on a reference of"):
        train(experiment.replace(composer=added))
    assert not (run.path / "superseded").exists()
    (tmp_path / "net.py").write_text(NETWORK.replace("+ self.text(text)", "+ 2 * self.text(text)"))
    with pytest.raises(ConeSepError, match="other vectors than the network that was scored"):
        _ = load_run(run.path, composer=added).composer
    assert train(experiment.replace(composer=added)).history != run.history and (run.path / "superseded").exists()


def test_a_method_that_needs_prompts_is_refused(experiment, added):
    with pytest.raises(ConeSepError, match="needs a built-in composer's prompts"):
        experiment.replace(composer=added).trainer(variant=type("Prompted", (InfoNCE,), {"needs_prompts": True}))


class Projected(PlainNetwork):
    """Each subclass keeps, in its own way, a matrix R by which the query is multiplied."""

    def query(self, reference, text):
        return super().query(reference, text) @ self.R


class PlainAttribute(Projected):
    def __init__(self, *widths):
        super().__init__(*widths)
        self.R = torch.randn(8, 8)


class NotPersistent(Projected):
    def __init__(self, *widths):
        super().__init__(*widths)
        self.register_buffer("R", torch.randn(8, 8), persistent=False)


class Drifting(Projected):
    def __init__(self, *widths):
        super().__init__(*widths)
        self.R = torch.eye(8)

    def target(self, image):
        if self.training:
            self.R = self.R + 0.01
        return super().target(image)


class ExtraState(PlainAttribute):
    def get_extra_state(self):
        return {"R": self.R}


@pytest.mark.parametrize(
    ("network", "message", "is_seen_before_training"),
    [
        (PlainAttribute, "would open as another model.*leave out network.R", True),
        (NotPersistent, "would open as another model.*leave out network.R", True),
        (Drifting, "would open as another model.*leave out network.R", False),
        (ExtraState, "network._extra_state is a dict.*get_extra_state", True),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name(network, message, is_seen_before_training, experiment, tmp_path):
    with pytest.raises(ConeSepError, match=message):
        train(experiment.replace(composer=network, run_dir=tmp_path / "run"), lambda _: pytest.fail("it was saved"))
    assert (tmp_path / "run").exists() != is_seen_before_training


class TensorState(PlainAttribute):
    def get_extra_state(self):
        return self.R

    def set_extra_state(self, state):
        self.R = state


class Remembering(PlainNetwork):
    def __init__(self, *widths):
        super().__init__(*widths)
        self.register_buffer("first", None)
        self.register_buffer("means", torch.zeros(1, 8))
        self.register_buffer("constant", torch.arange(8) / 8, persistent=False)

    def target(self, image):
        vectors = super().target(image)
        if self.training:
            self.first = vectors[0].detach().clone() if self.first is None else self.first
            self.means = torch.cat([self.means, vectors.detach().mean(0, keepdim=True)])
        return vectors - self.means.mean(0) + self.constant + (0 if self.first is None else 0.1 * self.first)


class Stochastic(PlainNetwork):
    def target(self, image):
        return nn.functional.dropout(super().target(image), 0.01)


@pytest.mark.parametrize("network", [TensorState, Remembering, Stochastic])
def test_other_state_resumes_and_opens_as_it_was_scored(network, experiment, tmp_path):
    mine = experiment.replace(composer=network, epochs=2)

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(mine, stop)
    run = train(mine)
    assert run.metrics["resumed_from_epoch"] == 1
    assert run.history == train(mine.replace(run_dir=tmp_path / "unbroken")).history
    score = mine.evaluate(load_run(run.path, composer=network).composer).score
    assert score == pytest.approx(run.metrics["score"], abs=5 if network is Stochastic else 0)


def test_under_ncr_a_message_leads_to_the_two_networks(added, tmp_path):
    config = synthetic.on_embeddings(
        write_pair_embeddings(tmp_path / "own.npz"), composer=added, method="ncr", epochs=1
    )
    composer = train(prepare(config)).composer
    with pytest.raises(ConeSepError, match=r"composer.networks\[0\].network"):
        _ = composer.network
    assert [type(each.network).__name__ for each in composer.networks] == ["Added", "Added"]


class Tied(PlainNetwork):
    def __init__(self, image_width, text_width):
        super().__init__(image_width, text_width)
        self.again, self.text = self.image, nn.LazyLinear(self.image.out_features)


@pytest.mark.slow
def test_it_searches_with_tied_and_lazy_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    files = [tmp_path / f"{number}.png" for number in range(12)]
    for number, file in enumerate(files):
        Image.new("RGB", (32, 32), (20 * number, 90, 0)).save(file)
    pd.DataFrame({"image": files, "text": list("abcdefghijkl")}).to_csv(tmp_path / "t.csv", index=False)
    settings = {"backbone": write_tiny_hf_clip(tmp_path / "clip"), "epochs": 1, "batch_size": 4, "composer": Tied}
    run = train(prepare(Config(dataset="table", data_root=tmp_path / "t.csv", **settings)))
    assert load_run(run.path, composer=Tied).search(None, "a", files, 3) == run.search(None, "a", files, 3)


@pytest.mark.parametrize(("method", "calls"), [("conesep", 2), ("conesep_plus", 3), ("sprc", 3)])
def test_random_features_and_stand_ins_never_enter_a_batch_norm(method, calls, experiment, added):
    """`calls` is how often a step shows the network real references or targets."""
    mine = experiment.replace(composer=added, method=method, warmup_epochs=0, boundary_samples=1, epochs=1)
    trainer = mine.trainer().fit()
    assert trainer.composer.network.image[0].num_batches_tracked == calls * trainer.steps_per_epoch


def broken(**members):
    return type("Broken", (PlainNetwork,), members)


def with_a_list(self, *widths):
    PlainNetwork.__init__(self, *widths)
    self.layers = [nn.Linear(2, 2)]


BROKEN = {
    r"Broken.query must return one float tensor of shape \[B, D\]. For B = 3 it gave torch.float32 \[3, 1, 8\]": broken(
        query=lambda self, reference, text: self.text(text)[:, None]
    ),
    "Broken.target must return .* it gave NoneType": broken(target=lambda self, image: None),
    "query gives vectors of width 8, and target of width 2": broken(target=lambda self, image: image[:, :2]),
    "Broken.layers is a plain list": broken(__init__=with_a_list),
    r"built as CLASS\(image_width, text_width\)": broken(__init__=lambda self: None),
    "must be an nn.Module with query": nn.Linear,
    "not an instance": PlainNetwork(2, 2),
    "no parameter to train": lambda *widths: PlainNetwork(*widths).requires_grad_(False),
    "composer got no gradient in epoch 1": broken(
        query=lambda self, reference, text: self.text(text).detach(), target=lambda self, image: self.image(image).data
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_network_is_named(message, experiment):
    with pytest.raises(ConeSepError, match=message):
        experiment.replace(composer=BROKEN[message]).trainer().fit()


class OwnNetworkInside(Method):
    def __init__(self, config, data, composer):
        super().__init__(config, data, composer)
        self.inner = nn.Linear(data.features.texts.shape[1], 1)

    def forward(self, composer, batch):
        return {"mine": self.inner(batch.text).square().mean()}


class SaysSo(OwnNetworkInside):
    def trained_now(self):
        return list(self.inner.parameters()) if self.epoch == 0 else None


class Late(InfoNCE):
    def start_epoch(self, composer):
        if self.epoch == 1:
            self.gain = nn.Parameter(torch.ones(()))


METHODS = {
    "no gradient in epoch 1.*composer=CLASS": OwnNetworkInside,
    "no gradient in epoch 2": SaysSo,
    "no gradient in epoch 1": type("Constant", (Method,), {"forward": lambda *_: {"zero": torch.zeros(())}}),
    "method.gain appeared after the optimiser was built.*__init__": Late,
    r"start_epoch returns must be a tensor of shape \[\d+\].* is \[3\]": type(
        "Few", (InfoNCE,), {"start_epoch": lambda *_: torch.ones(3)}
    ),
    "judge must return a Verdict": type("Bare", (InfoNCE,), {"judge": lambda *_: torch.ones(3)}),
    "the similarity of judge's Verdict": type("Short", (InfoNCE,), {"judge": lambda *_: Verdict(*torch.ones(3, 5))}),
}


@pytest.mark.parametrize("message", METHODS)
def test_a_method_that_would_train_nothing_or_fail_later_is_stopped(message, experiment):
    with pytest.raises(ConeSepError, match=message):
        experiment.replace(method=METHODS[message], epochs=2).trainer().fit().judge()


def test_dropout_and_weight_decay_are_settings_that_leave_earlier_runs_alone(experiment, added):
    assert not {"composer", "dropout", "weight_decay"} & experiment.config.identity.keys()
    for composer, usual in (("auto", 0.25), (added, 0.1)):
        for given, expected in (("auto", usual), (0, 0), ("0.4", 0.4)):
            trained = experiment.replace(composer=composer, dropout=given).trainer().composer
            assert [each.p for each in trained.modules() if isinstance(each, nn.Dropout)] == [expected]
    light, heavy = (experiment.replace(weight_decay=each, epochs=1).trainer().fit().composer for each in (0, 50))
    assert heavy.hidden.weight.norm() < 0.8 * light.hidden.weight.norm()
    with pytest.raises(ConeSepError, match="has no nn.Dropout"):
        experiment.replace(composer=PlainNetwork, dropout=0.1).trainer()
    with pytest.raises(ConeSepError, match=r"^dropout: 1 is not valid; give auto, or a number from 0 to below 1.$"):
        Config(dropout=1)


def test_fidelity_csv_says_that_a_fixed_share_is_never_clean(experiment):
    table = pd.read_csv(train(experiment.replace(sigma=0, epochs=1, partition="share")).path / "fidelity.csv")
    reasons = set(table["why_not_clean"][~table["clean"]])
    assert reasons == {"omega puts 50% of every batch here, even if no row is wrong"}
    assert table["why_not_clean"][table["clean"]].isna().all()


def test_a_run_that_ends_below_the_untrained_model_says_so(experiment):
    worse = experiment.replace(method="infonce", epochs=1)
    worse.untrained = type(experiment.untrained)(101.0, {}, {})
    (concern,) = train(worse).metrics["concerns"]
    assert "Training made it worse: infonce ends at" in concern and "-p method" not in concern
