"""A user's own vectors."""

from dataclasses import replace

import numpy as np
import pytest
import synthetic
import torch
from tiny_datasets import write_embeddings

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones.base import Backbone
from conesep_lib.datasets import embeddings, load_dataset
from conesep_lib.methods import method_names


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delattr(Backbone, "load")

    def config(settings=None, **arrays):
        return synthetic.on_embeddings(write_embeddings(tmp_path / "own.npz", **arrays), **settings or {})

    return config


@pytest.mark.parametrize("shared_space", [False, True])
@pytest.mark.parametrize("method", [name for name in method_names() if name != "ncr"])  # which is for pairs
def test_every_method_learns(config, method, shared_space):
    experiment = prepare(config({"method": method, "sigma": 0}, shared_space=shared_space))
    trainer = experiment.trainer().fit()
    assert experiment.evaluate(trainer.composer).score > synthetic.LEARNED and trainer.judge().trust.isfinite().all()


@pytest.mark.parametrize(("method", "heeds_them"), [("conesep", False), ("conesep_release", True)])
def test_only_conesep_release_uses_the_vectors_of_noise_images(config, method, heeds_them):
    without, given = (
        prepare(config({"method": method}, noise=noise)).trainer().judge().fidelity
        for noise in (None, np.ones((4, synthetic.WIDTH)))
    )
    assert without.isfinite().all() and without.equal(given) != heeds_them


def test_changed_vectors_are_never_shown_the_old_numbers(config):
    first = train(prepare(config()))
    assert not (first.path / "superseded").exists()
    train(prepare(config(texts=lambda texts: -texts)))
    assert (first.path / "superseded").exists()
    with pytest.raises(ConeSepError, match="trained on embeddings"):
        load_run(first.path).search("a.jpg", "is red", ".")


def test_hard_noise_takes_the_pairs_whose_vectors_are_closest(config):
    experiment = prepare(config({"noise": "hard", "sigma": 0.25}))
    batch, wrong = experiment.data.batch(torch.arange(len(experiment.data))), ~experiment.record.is_clean
    cosine = torch.cosine_similarity(batch.reference, batch.target)
    assert wrong.sum() == 96 and cosine[wrong].min() > cosine[~wrong].max() - 0.02


def test_other_number_types_and_orders_read_the_same(config):
    plain = prepare(config()).dataset.fingerprint
    other = config(images=lambda rows: np.asfortranarray(rows.astype(">f8")), train=lambda rows: rows.astype(float))
    assert prepare(other).dataset.fingerprint == plain


def spoiled(value):
    return lambda array: np.where(np.arange(len(array))[:, None] == 7, value, array)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train": None}, "train is missing"),
        ({"galery": np.arange(9)}, "galery is no array that is read"),
        ({"images": lambda rows: rows[:, None]}, r"images must be numbers .* \[1024, 1, 16\]"),
        ({"texts": np.array(["is red"])}, "texts must be numbers"),
        ({"texts": np.array([{}], dtype=object)}, "texts cannot be read as plain numbers"),
        ({"images": spoiled(np.nan)}, "images holds NaN or infinity in 1 rows, the first of them row 7"),
        ({"images": spoiled(1e25)}, r"images holds values beyond ±1e\+12 in 1 rows, the first of them row 7"),
        ({"texts": lambda rows: rows.astype(float) * -1e300}, "texts holds values beyond"),
        ({"texts": np.zeros_like}, "texts is all zeros"),
        ({"images": lambda rows: rows * 1e-25}, "images is all zeros"),
        ({"train": lambda rows: rows.T}, r"train must have the shape \[N, 3\]"),
        ({"train": spoiled(-1)}, r"train holds -1 at \[7, 0\]"),
        ({"train": spoiled(np.nan)}, "train must hold whole numbers"),
        ({"evaluation": spoiled(512)}, r"evaluation holds 512 at \[7, 1\], where indices run from 0 to 511"),
        ({"gallery": np.arange(900)}, "gallery lacks 124 targets"),
        ({"gallery": np.arange(2048) // 2}, "gallery names an image twice"),
        ({"noise": np.ones((4, 3))}, "noise must share the images' width of 16"),
        ({"texts": lambda rows: rows[:, :5], "shared_space": True}, "texts must share the images' width"),
        ({"shared_space": "false"}, "shared_space must be True or False"),
    ],
)
def test_a_wrong_array_is_refused_by_name(config, arrays, message):
    with pytest.raises(ConeSepError, match=f"own.npz: {message}"):
        prepare(config(**arrays))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.ones_like}, "no change to learn"),
        ({"train": lambda rows: rows[:, [0, 1, 0]]}, "no change to learn"),
        ({"evaluation": synthetic.TRAIN.numpy()}, "no training triplets are left"),
        ({"evaluation": lambda rows: rows[:, [2, 1, 2]]}, "cannot tell .* their own reference"),
        ({"texts": np.ones_like}, "cannot tell .* the same text"),
        ({"evaluation": lambda rows: rows[:1]}, "cannot tell"),
    ],
)
def test_vectors_that_would_give_a_meaningless_score_are_refused(config, arrays, message):
    with pytest.raises(ConeSepError, match=message):
        prepare(config(**arrays))


def test_a_few_zero_vectors_are_pointed_out(config, capsys):
    load_dataset(config())
    assert capsys.readouterr().err == ""
    load_dataset(config(texts=spoiled(0)))
    assert "1 rows of texts are all zeros, the first of them row 7" in capsys.readouterr().err


def test_scored_rows_are_never_trained_on_even_as_copies(config, capsys):
    doubled = dict.fromkeys(["images", "texts"], lambda rows: np.concatenate([rows, rows]))
    copies = synthetic.TRIPLETS[381:].numpy() + [1024, 512, 1024]
    dataset = load_dataset(config(evaluation=copies, **doubled))
    assert dataset.train.equal(synthetic.TRAIN[:381]) and len(dataset.rows) == 384 + 131
    assert "3 training triplets are left out" in capsys.readouterr().err


@pytest.mark.parametrize("shared_space", [False, True])
def test_the_largest_values_that_are_accepted_still_train(config, shared_space):
    scaled = dict.fromkeys(["images", "texts"], lambda rows: rows / np.abs(rows).max() * embeddings.LARGEST * 0.99)
    experiment = prepare(config({"method": "infonce", "sigma": 0}, shared_space=shared_space, **scaled))
    assert experiment.evaluate(experiment.trainer().fit().composer).score > synthetic.LEARNED


def test_a_wrong_file_or_setting_is_refused(config, tmp_path, monkeypatch):
    for settings, message in (({"backbone": "small"}, "takes none"), ({"noise": "realistic"}, "rewrites texts")):
        with pytest.raises(ConeSepError, match=message):
            config(settings)
    whole = config()
    monkeypatch.setattr(embeddings, "MAX_BYTES", 1000)
    with pytest.raises(ConeSepError, match="over the limit"):
        prepare(whole)
    (tmp_path / "own.npz").write_bytes((tmp_path / "own.npz").read_bytes()[:5000])
    with pytest.raises(ConeSepError, match="cut short"):
        prepare(Config(dataset="embeddings", data_root=tmp_path / "own.npz"))


def test_a_shared_space_starts_from_the_centred_sum(config):
    experiment = prepare(
        config({"sigma": 0}, shared_space=True, images=lambda rows: rows + 5, texts=lambda rows: rows - 2)
    )
    batch, composer = experiment.data.batch(torch.arange(len(experiment.data))), experiment.trainer().composer.eval()
    images, texts = torch.cat([batch.reference, batch.target]), batch.text
    images, texts = ((each - each.mean(0)) / (each - each.mean(0)).square().mean().sqrt() for each in (images, texts))
    expected = torch.cosine_similarity(images[: len(batch)] + 3 * texts, images[len(batch) :])
    found = (composer.query(batch.reference, batch.text) * composer.target(batch.target)).sum(1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_run_says_when_training_made_it_worse(config, capsys):
    def backwards(triplets, sigma, generator):
        return triplets.flip(1)

    for noise, worse in (("mixed", False), (backwards, True)):
        run = train(prepare(config({"noise": noise, "method": "infonce", "learning_rate": 0.02}, shared_space=worse)))
        assert ("Training made it worse" in capsys.readouterr().err) == worse
        assert (run.metrics["score"] < run.metrics["untrained_score"]) == worse


def test_conesep_says_when_gfq_is_blind(config):
    trainer = prepare(config({"method": "conesep"})).trainer()
    verdict = trainer.judge()
    ones = torch.ones_like(verdict.fidelity)
    assert trainer.method.concerns(replace(verdict, fidelity=ones)) == []
    assert "GFQ is blind" in trainer.method.concerns(replace(verdict, fidelity=0 * ones))[0]
