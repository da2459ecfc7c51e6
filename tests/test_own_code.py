"""A user's own method and noise, from a cell or a file."""

import json
import re

import pandas as pd
import pytest
import synthetic
import torch
from lesson_tools import ROOT
from tiny_datasets import write_embeddings

from conesep_lib import ConeSepError, Config, Method, load_run, prepare, train
from conesep_lib.methods.baselines import InfoNCE
from conesep_lib.runs import train_baselines

PAGE = (ROOT / "docs" / "own-code.md").read_text(encoding="utf-8")
METHOD, NOISE = (
    re.search(rf"## Your own {what}.*?```python\n(.*?)```", PAGE, re.DOTALL)[1] for what in ("method", "noise")
)


@pytest.fixture
def experiment(tmp_path):
    return prepare(synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz"), method="conesep", sigma=0.2))


@pytest.fixture
def smoothed(tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    return f"{tmp_path / 'mine.py'}:Smoothed"


def test_the_method_in_the_docs_learns_with_its_options_and_is_compared(experiment, smoothed):
    usual, other = (experiment.replace(method=smoothed, options=each) for each in ({}, '{"smoothing": 0.5}'))
    first, second = train(usual), train(other)
    assert first.metrics["score"] > synthetic.LEARNED and first.config.method == "mine.py:Smoothed"
    assert first.path != second.path and second.config.options == {"smoothing": 0.5}
    assert second.history[-1]["losses"]["smoothed"] > first.history[-1]["losses"]["smoothed"]
    assert train_baselines(other)[0].config.method == "infonce"
    assert train_baselines(experiment.replace(compare_with=smoothed))[0].path.name == "mine-Smoothed"


def test_it_resumes_and_a_callback_sees_each_epoch_once(experiment, smoothed, tmp_path):
    mine, seen = experiment.replace(method=smoothed), []

    def stop_after_two(record):
        seen.append(record)
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(mine, on_epoch=stop_after_two)
    resumed = train(mine, on_epoch=seen.append)
    assert resumed.metrics["resumed_from_epoch"] == 2
    assert seen == resumed.history == train(mine.replace(run_dir=tmp_path / "unbroken")).history


def test_its_run_opens_without_the_file_and_never_runs_what_it_names(experiment, smoothed, tmp_path):
    path = train(experiment.replace(method=smoothed)).path
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    manifest = json.loads((path / "run.json").read_text())
    manifest["config"] |= dict.fromkeys(("method", "compare_with", "noise"), smoothed)
    (path / "run.json").write_text(json.dumps(manifest))
    run = load_run(path)
    assert experiment.evaluate(run.composer).score == run.metrics["score"]
    for config in (run.config, run.config.replace(method="infonce")):
        with pytest.raises(ConeSepError, match="is never run"):
            prepare(config)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "mine.py").unlink()
    assert load_run(path).history == run.history


class Counting(InfoNCE):
    def __init__(self, *given):
        super().__init__(*given)
        self.steps = 0

    def forward(self, composer, batch):
        self.steps += 1
        return {"counted": super().forward(composer, batch)["infonce"] / self.steps}


class Queueing(InfoNCE):
    def __init__(self, *given):
        super().__init__(*given)
        self.register_buffer("queue", torch.zeros(0))
        self.register_buffer("first", None)

    def forward(self, composer, batch):
        loss = super().forward(composer, batch)["infonce"]
        self.queue = torch.cat([self.queue, loss.detach()[None]])
        self.first = loss.detach() if self.first is None else self.first
        return {"relative": loss / (self.queue.mean() + self.first)}


class Registering(InfoNCE):
    def start_epoch(self, composer):
        self.register_buffer("late", torch.ones(()))


@pytest.mark.parametrize(("method", "lost"), [(Queueing, ""), (Counting, "method.steps"), (Registering, "method.late")])
def test_a_method_resumes_exactly_or_starts_again_and_says_why(experiment, method, lost, tmp_path, capsys):
    mine = experiment.replace(method=method, epochs=2)

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(mine, stop)
    run = train(mine)
    assert run.history == train(mine.replace(run_dir=tmp_path / "unbroken")).history
    assert run.metrics["resumed_from_epoch"] == (0 if lost else 1) and lost in capsys.readouterr().err


class Unnamed(Method):
    def forward(self, composer, batch):
        return self.similarity(composer, batch).mean()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "absent.py:Mine"}, "there is no file"),
        ({"method": "mine.py"}, "FILE.py:CLASS"),
        ({"method": "mine.py:Smoothd"}, "defines no class or function named Smoothd"),
        ({"method": "broken.py:Mine"}, "could not run .*SyntaxError"),
        ({"method": torch.nn.Linear}, "must be a subclass of conesep_lib.Method"),
        ({"method": Unnamed}, "forward must return named scalar tensors"),
        ({"method": "mine.py:Smoothed", "options": {"smothing": 1}}, "no option 'smothing'. It has smoothing"),
        ({"options": {"smoothing": 1}}, "conesep has no option"),
        ({"options": "smoothing=1"}, "options: .* plain values"),
        ({"noise": lambda triplets: triplets}, r"must take \(triplets, sigma, generator\)"),
        ({"noise": lambda triplets, sigma, generator: triplets[1:]}, r"shape \[384, 3\]"),
        ({"noise": lambda triplets, sigma, generator: triplets - 1}, "triplet 0 came back"),
        ({"noise": "gaussian"}, "choose from mixed, hard, realistic"),
    ],
)
def test_a_mistake_is_named(experiment, smoothed, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("class Mine(")
    with pytest.raises(ConeSepError, match=message):
        train(experiment.replace(**settings))


def test_the_record_follows_the_noise_in_the_docs(experiment, tmp_path):
    (tmp_path / "lazy.py").write_text(NOISE)
    noisy = experiment.replace(noise=f"{tmp_path / 'lazy.py'}:lazy_targets", method="oracle")
    changed = (noisy.data.triplets != experiment.dataset.train).any(1)
    run = train(noisy)
    assert 50 < changed.sum() < 100 and run.record.of_kind("target").equal(changed)
    assert run.verdict.clean.equal(~changed) and run.metrics["detection"]["auroc"] == 1


def by_hand(triplets, sigma, generator):
    triplets[0], triplets[1, :2], triplets[2, 1] = triplets[0].flip(0), 9, 9
    return triplets


@pytest.mark.parametrize("noise", ["mixed", by_hand])
def test_a_runs_noise_is_applied_again_whatever_the_seed_or_order(experiment, noise, tmp_path):
    first = experiment.replace(noise=noise, epochs=1)
    path = train(first).path / "noise.csv"
    pd.read_csv(path).sort_values("kind").to_csv(tmp_path / "sorted.csv", index=False, encoding="utf-8-sig")
    pd.read_csv(path).iloc[:, :3].to_csv(tmp_path / "first_release.csv", index=False)
    for file in [path, tmp_path / "sorted.csv", *[tmp_path / "first_release.csv"] * (noise == "mixed")]:
        again = experiment.replace(noise=file, seed=5, sigma=0.9)
        assert again.data.triplets.equal(first.data.triplets) and again.record.kind.equal(first.record.kind)
        assert again.config.sigma == pytest.approx((~first.record.is_clean).float().mean().item(), abs=1e-4)
    other = write_embeddings(tmp_path / "other.npz", train=lambda rows: rows[::-1])
    with pytest.raises(ConeSepError, match="drawn for other triplets"):
        experiment.replace(noise=path, data_root=other)


def test_each_kind_of_change_is_recorded(experiment):
    record = experiment.replace(noise=by_hand).record
    found = [record.of_kind(kind).nonzero()[:, 0].tolist() for kind in ("reversed", "several", "text")]
    assert found == [[0], [1], [2]] and record.is_clean[3:].all()


def test_replace_gives_what_config_gives():
    for changes in ({"epochs": 3}, {"backbone": "blip2"}, {"dataset": "shoes", "data_root": "shoes"}):
        assert Config().replace(**changes) == Config(**changes)
    assert Config(learning_rate=0.1, epochs=8).replace(backbone="blip2").replace(seed=1).learning_rate == 0.1
