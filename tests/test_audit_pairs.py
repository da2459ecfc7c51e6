"""The audit of image-text pairs and of plain vectors."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from colour_table import SIDE, audit_csv, prepared  # noqa: F401
from lesson_tools import ROOT
from sklearn.metrics import roc_auc_score
from tiny_datasets import write_pair_embeddings
from torch.nn.functional import normalize

from conesep_course.table_counts import describe_table
from conesep_lib import ConeSepError
from conesep_lib.audit import (
    Review,
    audit,
    clues,
    compare,
    find_wrong,
    folds,
    prepare_table,
    read_cleaned,
    write_audit,
    write_cleaned,
)
from conesep_lib.methods import links

LABELS = [(f"{number}.png", f"red {number // 32}") for number in range(SIDE**2)]


@pytest.mark.slow
def test_the_example_on_plain_vectors_finds_its_wrong_rows():
    page, names = (ROOT / "docs" / "your-own-data.md").read_text(encoding="utf-8"), {}
    exec(page.partition("## Plain vectors")[2].split("```")[1].removeprefix("python"), names)
    assert (names["found"].nlargest(10, "doubt").index < 60).all()


def test_the_lift_equals_plain_loops():
    own, partners = normalize(torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0)), dim=2)
    numbers, rivals, tau = torch.tensor([0, 0, 1, 2, 2, 2, 3, 4, 5]), torch.tensor([0, 3, 4, 6, 8]), 0.07
    expected = []
    for row in range(9):
        others = [math.exp(own[row] @ partners[each] / tau) for each in rivals if numbers[each] != numbers[row]]
        expected.append(math.log(math.exp(own[row] @ partners[row] / tau) / np.mean(others)))
    assert clues.pair_lift(own, partners, numbers, rivals, tau).tolist() == pytest.approx(expected, abs=1e-3)


def test_the_kernel_features_give_the_kernel():
    images = 3 + torch.randn(30, 5, generator=torch.Generator().manual_seed(0))
    found, unit = clues.kernel_features(images), normalize(images - images.mean(0))
    torch.testing.assert_close(found @ found.T, (unit @ unit.T - 1).exp(), atol=1e-2, rtol=0)


def test_the_quick_whitening_gives_the_dot_products_of_the_slow_one():
    features = 3 + torch.randn(30, 8, generator=torch.Generator().manual_seed(0)).cumsum(1)
    quick, slow = clues.quickly_whitened(features, 0.5), links.whitened(features, ridge=0.5)
    torch.testing.assert_close(quick @ quick.T, slow @ slow.T, atol=1e-4, rtol=0)


def test_a_wrong_label_is_found_reviewed_and_cleaned(prepared, tmp_path):
    rows = [("5.png", "red 1") if image == "5.png" else (image, label) for image, label in LABELS]
    experiment = prepared(rows, ("image", "label"), epochs=6)
    assert experiment.config.method == "conesep_plus" and describe_table(experiment)["count"]["different texts"] == 2
    result, review = audit(experiment), Review(experiment)
    worst = write_audit(experiment, result, review).iloc[0]
    assert worst[["image", "problem", "proposal"]].tolist() == ["5.png", "text does not fit", "text: red 0"]
    assert result.mistakes == ("random text", "similar text")

    review.decide({2: "drop", 3: "target: 9.png", worst["line"]: worst["proposal"]})
    with pytest.raises(ConeSepError, match="nothing to exchange"):
        review.decide({4: "exchange"})
    cleaned = write_cleaned(review, tmp_path / "out" / "cleaned.csv")
    expected = [[f"../{image}", label] for image, label in [("9.png", "red 0"), *LABELS[2:]]]
    assert read_cleaned(cleaned).to_numpy().tolist() == expected
    assert set(compare(experiment.replace(epochs=2), cleaned, 2).table.index) == {
        "untrained",
        "infonce",
        "conesep_plus",
    }


def test_each_caption_of_a_list_is_decided_by_itself(prepared, tmp_path):
    rows = [(f"{number}.png", json.dumps([f"first {number}", f"second {number}"])) for number in range(20)]
    experiment = prepared([*rows, ("gone.png", "lost")], ("image", "captions"), missing_images="skip")
    result, review = audit(experiment, 2), Review(experiment)
    assert result.fold[::2].equal(result.fold[1::2]) and "empty phrase" in result.mistakes
    ranked = write_audit(experiment, result, review).set_index("captions")
    assert ranked.loc["lost", ["suspect", "problem"]].tolist() == ["target", "missing image"]
    with pytest.raises(ConeSepError, match="Line 2 lists several captions"):
        review.decide({2: "drop"})
    review.decide({ranked["row_id"]["first 0"]: "drop"})
    assert read_cleaned(write_cleaned(review, tmp_path / "c.csv"))["captions"][:2].tolist() == ["second 0", "first 1"]


def test_a_table_that_was_not_changed_gains_nothing_even_with_empty_captions(prepared, tmp_path):
    rows = [(image, label if at % 8 else "") for at, (image, label) in enumerate(LABELS)]
    experiment = prepared(rows, ("image", "caption"), method="infonce", learning_rate=0.05)
    runs = compare(experiment, write_cleaned(Review(experiment), tmp_path / "cleaned.csv"), 2).runs
    before, after = (runs[runs["table"] == name]["score"].tolist() for name in ("before", "after"))
    assert before == after


def problem(count, with_references):
    """Every fifth row has the text of another."""
    random = np.random.default_rng(0)
    references, texts = random.normal(size=(2, count, 12))
    images, wrong = (
        with_references * references + texts + 0.3 * random.normal(size=texts.shape),
        np.arange(count) % 5 == 0,
    )
    texts[wrong] = np.roll(texts[wrong], 1, axis=0)
    return images, texts, references if with_references else None, wrong


@pytest.mark.parametrize("with_references", [False, True])
def test_find_wrong_ranks_plain_arrays_and_touches_nothing(with_references, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CONESEP_CACHE", str(tmp_path / "cache"))
    *arrays, wrong = problem(520, with_references)
    before = torch.get_rng_state(), arrays[0].copy()
    found = find_wrong(*arrays)
    assert roc_auc_score(wrong, found["doubt"]) > 0.9 and (found["problem"][~wrong] == "").mean() > 0.9
    assert (found["problem"][wrong] == "text does not fit").mean() > 0.7
    assert not list(tmp_path.iterdir()) and torch.get_rng_state().equal(before[0]) and (arrays[0] == before[1]).all()


def test_find_wrong_takes_tensors_and_frames_in_any_mode():
    images, texts, _, _ = problem(24, False)
    images = torch.tensor(images).bfloat16().requires_grad_()
    expected = find_wrong(images.detach().float().numpy(), texts)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            found = find_wrong(images, pd.DataFrame(texts))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    pd.testing.assert_frame_equal(found, expected, check_names=False)


def labelled(count):
    """A frame of vectors in five classes. Every tenth row has the label of the next class."""
    random, classes, wrong = np.random.default_rng(0), np.arange(count) // 10 % 5, np.arange(count) % 10 == 0
    images = random.normal(size=(5, 16))[classes] + 0.5 * random.normal(size=(count, 16))
    return pd.DataFrame({"image": list(images), "label": (classes + wrong) % 5, "wrong": wrong})


def test_find_wrong_takes_class_labels_and_keeps_a_frames_index():
    frame = labelled(200).sample(frac=1, random_state=0)
    found = find_wrong(frame["image"], frame["label"].map("class {}".format))
    frame["doubt"] = found["doubt"]
    assert found.index.equals(frame.index) and roc_auc_score(frame["wrong"], frame["doubt"]) > 0.98
    column = torch.tensor(frame["label"].to_numpy())[:, None]
    assert find_wrong(np.stack(frame["image"]), column)["doubt"].tolist() == found["doubt"].tolist()


def test_a_huge_row_and_a_column_of_ids_do_not_spoil_the_ranking():
    images, texts, _, wrong = problem(300, False)
    images[7] *= 10_000
    ids = 1000 + np.arange(300)[:, None]
    assert roc_auc_score(wrong, find_wrong(np.hstack([ids, images]), np.hstack([texts, ids]))["doubt"]) > 0.98
    ordinary = torch.tensor(problem(300, False)[0]).float()
    assert clues.tamed(ordinary).equal(ordinary)


def test_near_copies_of_a_placeholder_come_first_and_a_repeated_row_does_not():
    frame = labelled(300)
    images, labels = np.stack(frame["image"]), frame["label"].to_numpy(copy=True)
    images[1::10] = 1 + 1e-3 * images[1::10]
    images[2::10], labels[2::10] = images[2], labels[2]
    found = find_wrong(images, labels)
    assert (found["problem"] == "placeholder image").tolist() == [at % 10 == 1 for at in range(300)]
    assert (found.nlargest(30, "doubt").index % 10 == 1).all()


GOOD = np.random.default_rng(0).normal(size=(30, 4))
BAD = {
    "texts has 29 rows, and images has 30": (GOOD, GOOD[1:]),
    r"images must be numbers with a row for each vector, not float64 \[30\]": (GOOD[:, 0], GOOD),
    "texts must be numbers": (GOOD, [["a", "cat"]] * 30),
    "30 different values in 30 rows, which is too many for class labels": (GOOD, GOOD[:, 0]),
    "texts has no label in row 1": (GOOD, pd.Series(["cat", None, "dog"] * 10)),
    "class labels share no space": (GOOD, [0, 1] * 15, None, True),
    "images has one number a row": (GOOD[:, :1], GOOD),
    "the indexes of images and texts differ": (pd.DataFrame(GOOD), pd.DataFrame(GOOD)[::-1]),
    "texts must be one array": (GOOD, [[1, 2], [3]]),
    "images holds NaN or infinity in 1 rows, the first of them row 7": (
        np.where(np.arange(30)[:, None] == 7, np.nan, GOOD),
        GOOD,
    ),
    "has 5 different images, and an audit needs at least 10": (GOOD[:5], GOOD[:5]),
    "the same text in every row": (GOOD, np.ones((30, 3))),
    "references must share the images' width of 4": (GOOD, GOOD, GOOD[:, :3]),
    "references equals images": (GOOD, GOOD, GOOD),
    "texts must share the images' width": (GOOD, GOOD[:, :3], None, True),
}


@pytest.mark.parametrize("message", BAD)
def test_find_wrong_names_what_is_wrong_with_its_input(message):
    with pytest.raises(ConeSepError, match=message):
        find_wrong(*BAD[message])


def test_a_file_of_vectors_is_audited_in_its_own_order(tmp_path):
    arrays = dict(np.load(path := write_pair_embeddings(tmp_path / "pairs.npz")))
    arrays["train"][[3, 200], 1] = arrays["train"][[200, 3], 1]
    np.savez(path, **arrays)
    experiment = prepare_table(data_root=path, run_dir=tmp_path / "run", epochs=3, batch_size=32)
    ranked = write_audit(experiment, audit(experiment, 2))
    assert set(ranked["row"][:2]) == {3, 200} and len(ranked) == len(arrays["train"]) + len(arrays["evaluation"])
    assert audit_csv(tmp_path)[0] == ["row", "doubt", "problem"]
    with pytest.raises(ConeSepError, match="is no table. To rank the rows of vectors, use write_audit"):
        Review(experiment)


def test_a_planted_copy_that_happens_to_be_right_is_not_kept():
    images = torch.arange(200)
    pairs = torch.stack([images, images % 2, images], dim=1)  # with two labels, half the random ones are right
    copies, source, _ = folds._plant(pairs, images // 100, ("random text",), None, torch.Generator().manual_seed(0))
    assert 70 < len(copies) < 130 and copies[:, 1].equal(1 - source % 2)
