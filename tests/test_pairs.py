"""Image-text pairs, from the readers to search."""

import json

import numpy as np
import pandas as pd
import pytest
import synthetic
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_datasets import write_pair_embeddings
from tiny_models import write_tiny_hf_clip

from conesep_lib import ConeSepError, Config, load_run, prepare, train
from conesep_lib.backbones.feature_table import FeatureTable
from conesep_lib.composers.features import Features
from conesep_lib.datasets import corruption, load_dataset, wardrobe
from conesep_lib.datasets.base import Queries
from conesep_lib.evaluation import pair_scores
from conesep_lib.studies.grid import Grid
from conesep_lib.studies.plans import Selection
from conesep_lib.studies.tables import write_latex

ON_PAIRS = ["infonce", "robust", "small_loss", "ncr", "conesep", "conesep_plus", "conesep_one_column"]
ON_PAIRS += ["conesep_random", "conesep_one_column_random", "oracle", "infonce_early"]


def vectors(folder, **settings):
    return synthetic.on_embeddings(write_pair_embeddings(folder / "pairs.npz"), **{"learning_rate": 3e-3} | settings)


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Writes 20 images, and returns a function that writes a table of them and reads it."""
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    for number in range(20):
        Image.new("RGB", (32, 32), (12 * number, 90, 250 - 12 * number)).save(tmp_path / f"{number}.png")

    def read(header, rows, **settings):
        pd.DataFrame(rows, columns=header).to_csv(tmp_path / "t.csv", index=False)
        return load_dataset(Config(dataset="table", data_root=tmp_path / "t.csv", **settings))

    return read


ROWS = [(f"{number}.png", f"{words} {number % 15}") for number in range(20) for words in ("shade", "a square of")]
SPLIT_HEADER = ["image", "text", "split"]
SPLIT_ROWS = [(*row, "train" if at < 30 else "val") for at, row in enumerate(ROWS)]


class AsGiven(torch.nn.Module):
    inference_batch = 7

    def query(self, reference, text):
        assert reference is None
        return text

    def target(self, image):
        return image


@given(st.integers(0, 10**6))
def test_the_scores_equal_those_of_sorting_every_ranking(seed):
    """With several captions to an image, several images to a caption, and ties, which go to the first."""
    random = np.random.default_rng(seed)
    images, texts = (random.integers(-2, 3, size=(count, 3)).astype("float32") for count in (25, 30))
    pairs = sorted({(int(random.integers(22)), int(random.integers(30))) for _ in range(45)})
    captions, similarity, expected = list(dict.fromkeys(text for _, text in pairs)), texts @ images.T, {}
    for k in (1, 5, 10):
        top_texts = {i: sorted(captions, key=lambda t, i=i: -similarity[t, i])[:k] for i, _ in pairs}
        top_images = [(t, sorted(range(25), key=lambda i, t=t: -similarity[t, i])[:k]) for _, t in pairs]
        expected[f"i2t R@{k}"] = 100 * np.mean([any((i, t) in pairs for t in top) for i, top in top_texts.items()])
        expected[f"t2i R@{k}"] = 100 * np.mean([any((i, t) in pairs for i in top) for t, top in top_images])
    tables = (FeatureTable.of(torch.from_numpy(each), torch.device("cpu")) for each in (images, texts))
    queries = Queries(torch.tensor(pairs)[:, [0, 1, 0]], torch.arange(25))
    assert pair_scores(AsGiven(), Features(*tables, {}, True), queries).recall == pytest.approx(expected)


@pytest.mark.parametrize("method", ON_PAIRS)
def test_each_method_learns_under_noise_and_never_pushes_a_right_pair_apart(method, tmp_path):
    experiment = prepare(vectors(tmp_path, method=method, sigma=0.2))
    trainer = experiment.trainer().fit()
    assert experiment.evaluate(trainer.composer).score > 60 > 3 * experiment.untrained.score
    assert trainer.judge().trust[experiment.record.is_clean].mean() > trainer.judge().trust.mean()

    clean = experiment.replace(sigma=0, zeta=0, kappa=0).trainer()
    clean.method.epoch = 1
    two_captions_of_one_image = clean.data.batch(torch.tensor([0, 1]))
    assert two_captions_of_one_image.reference is None
    terms = clean.method(clean.composer.eval(), two_captions_of_one_image)
    assert sum(terms.values()) < 1e-3  # log 2 if each were the other's negative


def test_noise_moves_only_texts_and_another_right_caption_is_no_noise(tmp_path):
    experiment = prepare(vectors(tmp_path, sigma=1.0))
    clean, noisy = experiment.dataset.train, experiment.data.triplets
    assert noisy[:, [0, 2]].equal(clean[:, [0, 2]]) and experiment.record.of_kind("text").sum() > 470
    assert experiment.record.is_clean.equal(noisy[:, 1] // 2 == noisy[:, 2])
    _, moved, record = corruption.corrupt(experiment.dataset, lambda rows, *_: rows.roll(1, 0), 1, 0)
    assert record.is_clean.all() and moved.equal(clean)  # whole pairs were moved, and none is wrong


def test_a_run_reports_rsum_resumes_with_two_networks_and_lends_its_noise(tmp_path):
    config = vectors(tmp_path, method="ncr", sigma=0.5, epochs=2, run_dir=tmp_path / "run")

    def stop(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(prepare(config), stop)
    experiment = prepare(config)
    run = train(experiment)
    assert list(run.metrics["recall"]) == [f"{way} R@{k}" for way in ("i2t", "t2i") for k in (1, 5, 10)]
    assert run.metrics["rsum"] == pytest.approx(6 * run.metrics["score"])
    unbroken = experiment.evaluate(experiment.trainer().fit().composer)
    assert experiment.evaluate(load_run(run.path, "cpu").composer) == unbroken
    again = experiment.replace(noise=run.path / "noise.csv", seed=5)
    assert again.data.triplets.equal(experiment.data.triplets)
    tuning = again.replace(holdout=0.25)
    assert (len(tuning.data), len(tuning.record.kind), tuning.dataset.counts["queries"]) == (360, 360, 120)


def test_no_image_is_both_tuned_on_and_trained_on(tmp_path):
    dataset = prepare(vectors(tmp_path, holdout=0.25)).dataset
    assert dataset.of_pairs and not torch.isin(dataset.train[:, 2], dataset.evaluation[0].gallery).any()


@pytest.mark.parametrize(
    "settings",
    [{"method": name} for name in ("tme", "sprc", "habit", "intent", "conesep_release")] + [{"noise": "hard"}],
)
def test_what_needs_a_reference_says_so_in_one_line(settings, tmp_path):
    with pytest.raises(ConeSepError, match=r"^[^\n]*needs? a reference image[^\n]*$"):
        prepare(vectors(tmp_path, **settings))


@pytest.mark.parametrize("header", ["image text", "filepath title", "file_name caption", "Path Label"])
def test_usual_names_give_pairs_with_no_image_on_both_sides(header, table):
    dataset = table([*header.split(), "source"], [(*row, "web") for row in ROWS])
    assert dataset.of_pairs and dataset.counts == {"train": 32, "queries": 8, "gallery": 4}
    assert not torch.isin(dataset.train[:, 2], dataset.evaluation[0].gallery).any()
    assert table(["a", "b"], [row[::-1] for row in ROWS], columns="b,a").fingerprint == dataset.fingerprint


def test_a_list_of_captions_gives_a_pair_for_each(table):
    listed = [(ROWS[at][0], json.dumps([ROWS[at][1], ROWS[at + 1][1]])) for at in range(0, 40, 2)]
    assert table(["image", "caption"], listed).fingerprint == table(["image", "caption"], ROWS).fingerprint


def test_a_training_image_that_is_also_scored_is_left_out_with_a_notice(table, capsys):
    dataset = table(["image", "text", "split"], [(*row, "val" if at < 5 else "train") for at, row in enumerate(ROWS)])
    assert dataset.counts == {"train": 34, "queries": 5, "gallery": 3}
    assert "1 training pairs are left out" in capsys.readouterr().err


def test_a_renamed_copy_of_a_scored_image_is_left_out_too(table, tmp_path):
    (tmp_path / "copy.png").write_bytes((tmp_path / "19.png").read_bytes())
    assert table(SPLIT_HEADER, [*SPLIT_ROWS, ("copy.png", "another", "train")]).counts["train"] == 30
    # The first file with some content stands for its copies, so only a second copy needs to be mapped to it.
    (tmp_path / "again.png").write_bytes((tmp_path / "19.png").read_bytes())
    copies = [(name, "another", "train") for name in ("copy.png", "again.png")]
    assert table(SPLIT_HEADER, [*SPLIT_ROWS, *copies]).counts["train"] == 30


def spelt(dataset):
    names, (queries,) = dataset.images.names, dataset.evaluation
    parts = [[(names[i], dataset.texts[t]) for i, t, _ in rows.tolist()] for rows in (dataset.train, queries.triplets)]
    return parts, sorted(names[image] for image in queries.gallery)


@pytest.mark.parametrize("empty", ["", " ", None, "[]", '[""]', "[null]", "['', ' ']"])
def test_empty_captions_are_left_out_but_keep_their_rows(empty, table, capsys):
    emptied = {0, 1, 2, 37, 38, 39}
    kept = [row for at, row in enumerate(SPLIT_ROWS) if at not in emptied]
    rows = [(image, empty if at in emptied else text, split) for at, (image, text, split) in enumerate(SPLIT_ROWS)]
    dataset = table(SPLIT_HEADER, rows)
    assert "6 pairs are left out, since their captions are empty" in capsys.readouterr().err
    assert spelt(dataset) == spelt(table(SPLIT_HEADER, kept))
    assert len(dataset.rows) == len(dataset.sheet.cells) == 40  # so that a review can give them a caption


def test_the_padding_of_lists_of_captions_is_left_out(table, capsys):
    padded = table(SPLIT_HEADER, [(image, json.dumps([text, "", " "]), split) for image, text, split in SPLIT_ROWS])
    assert "80 entries of its lists of captions are left out" in capsys.readouterr().err
    assert padded.fingerprint == table(SPLIT_HEADER, SPLIT_ROWS).fingerprint and len(padded.rows) == 40


def with_text_vectors(folder, rows, value):
    config = vectors(folder)
    arrays = dict(np.load(config.data_root))
    arrays["texts"][rows] = value
    np.savez(config.data_root, **arrays)
    return load_dataset(config)


def test_a_text_vector_of_zeros_is_an_empty_caption(tmp_path):
    assert with_text_vectors(tmp_path, [0, 598, 599], 0).counts == {"train": 479, "queries": 118, "gallery": 59}


def test_equal_text_vectors_are_one_text(tmp_path):
    dataset = with_text_vectors(tmp_path, slice(590, 600), 1)
    for scored in (dataset.evaluation[0].triplets, dataset.rows[dataset.held_out]):  # the audit reads the second
        assert scored[:, 1].tolist() == [*range(480, 590), *[590] * 10]
    with pytest.raises(ConeSepError, match="cannot tell one model from another.*the same text"):
        with_text_vectors(tmp_path, slice(480, 600), 1).check_evaluation()


@pytest.mark.parametrize(
    ("scored", "problem"),
    [
        ([(f"{number}.png", "-1") for number in range(15, 20)], "the same text, '-1'"),
        ([(f"{number}.png", "") for number in range(15, 20)], "none of them has a text"),
        ([("19.png", "a"), ("19.png", "b")], "the same image"),
        ([(image, text) for image in ("18.png", "19.png") for text in "ab"], "every image .* is a right answer"),
    ],
)
def test_pairs_that_cannot_tell_models_apart_are_read_but_not_scored(scored, problem, table):
    table(SPLIT_HEADER, SPLIT_ROWS).check_evaluation()
    dataset = table(SPLIT_HEADER, [*SPLIT_ROWS[:30], *((*row, "test") for row in scored)])
    with pytest.raises(ConeSepError, match=f"cannot tell one model from another.*{problem}"):
        dataset.check_evaluation()


def test_triplets_are_never_taken_for_pairs(table):
    triplets = [(image, text, f"{(at // 2 + 1) % 20}.png") for at, (image, text) in enumerate(ROWS)]
    assert not table(["reference", "text", "target", "image"], [(*row, row[0]) for row in triplets]).of_pairs
    for header in (["image", "text", "result"], ["image", "text", "target"]):
        with pytest.raises(ConeSepError, match="both name images"):
            table(header, triplets)
    with pytest.raises(ConeSepError, match="no column named image.*IMAGE,TEXT"):
        table(["before", "text", "after"], triplets)


def test_wardrobes_captions_fit_exactly_the_images_that_they_are_paired_with():
    dataset, looks = load_dataset(Config(dataset="wardrobe_pairs")), wardrobe.looks()
    pairs = torch.cat([dataset.train, dataset.evaluation[0].triplets]).tolist()
    described = {(looks[image], text) for image, text, _ in pairs}
    assert len(described) == len(dataset.texts) == 2 * len({look for look, _ in described})


def test_the_grid_takes_the_methods_that_suit_pairs_and_writes_the_fields_table(tmp_path):
    base = vectors(tmp_path, epochs=1, warmup_epochs=0, batch_size=128)
    planned = Selection().trials(base, False, "pairs")
    assert list(planned) == ["main", "choices"] and {trial.label for trial in planned["main"]} == set(ON_PAIRS)
    assert {trial.config.noise for trial in planned["main"]} == {"mixed"}
    runs = Grid(base, tmp_path / "grid").run(Selection("main", "infonce,oracle", 0.8, 0))["main"]
    write_latex(tmp_path / "main.tex", runs)
    lines = {line.split(" & ")[1]: line for line in (tmp_path / "main.tex").read_text().splitlines() if " & " in line}
    assert "i2t R@1 & i2t R@5 & i2t R@10 & t2i R@1 & t2i R@5 & t2i R@10 & rSum" in lines["method"]
    assert lines["infonce"].count("textbf") == 7 and "textbf" not in lines["oracle"]


@pytest.mark.slow
def test_a_run_searches_both_ways(table, tmp_path):
    table(["image", "text"], ROWS)
    settings = {"backbone": write_tiny_hf_clip(tmp_path / "clip"), "epochs": 1, "batch_size": 8, "device": "cpu"}
    run = train(prepare(Config(dataset="table", data_root=tmp_path / "t.csv", **settings)))
    files, texts = [tmp_path / f"{number}.png" for number in range(20)], ["red", "blue", "green"]
    similarity = run.embed_queries(None, texts) @ run.embed_images(files).T
    assert [match.path for match in run.index(files).search(None, "blue", 3)] == [
        files[at] for at in np.argsort(-similarity[1])[:3]
    ]
    assert [text for text, _ in run.search_texts(files[4], texts)] == [
        texts[at] for at in np.argsort(-similarity[:, 4])
    ]
    with pytest.raises(ConeSepError, match="trained on pairs, so a query takes no reference"):
        run.search(files[0], "blue", files)
