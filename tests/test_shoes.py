import shutil
from statistics import fmean

import pytest
from tiny_datasets import NaiveRanker, edit_json, named, own_cache, recall, write_image, write_shoes  # noqa: F401
from tiny_models import write_tiny_clip

from conesep_lib import ConeSepError, Config, prepare
from conesep_lib.datasets import load_dataset

CAPTIONS = "relative_captions_shoes.json"


def load(root):
    return load_dataset(Config(dataset="shoes", data_root=root))


def zero_shot(root):
    backbone = write_tiny_clip(root.parent / "clip")
    experiment = prepare(Config(dataset="shoes", data_root=root, backbone=backbone, batch_size=2))
    return experiment, experiment.trainer().composer


@pytest.mark.parametrize("given", ["data", "data/shoes"])
def test_the_target_decides_the_split(tmp_path, given):
    root = write_shoes(tmp_path / "data/shoes", size=3)
    write_image(root / "womens_boots/0/unlisted.jpg")
    dataset = load(tmp_path / given)
    (queries,) = dataset.evaluation
    assert named(dataset, dataset.train) == [("t0.jpg", "has 0 straps", "t1.jpg"), ("t1.jpg", "has 1 straps", "t2.jpg")]
    assert [target for _, _, target in named(dataset, queries.triplets)] == ["e1.jpg", "e2.jpg"]
    assert [dataset.images.names[i] for i in queries.gallery] == ["e0.jpg", "e1.jpg", "e2.jpg"]
    assert "unlisted.jpg" not in dataset.images.names


def test_files_saved_on_windows_read_the_same(tmp_path):
    root = write_shoes(tmp_path / "data")
    before = load(root).fingerprint
    for path in [*root.glob("*.txt"), root / CAPTIONS]:
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load(root).fingerprint == before


def test_recalls_equal_a_naive_ranking(tmp_path):
    experiment, composer = zero_shot(write_shoes(tmp_path / "data", size=70))
    rank, gallery = NaiveRanker(experiment, composer), [f"e{i}.jpg" for i in range(70)]
    rankings = [rank(gallery[i], f"has {i} straps", gallery[:i] + gallery[i + 1 :]) for i in range(69)]
    expected = {f"R@{k}": recall(rankings, gallery[1:], k) for k in (1, 10, 50)}
    scores = experiment.evaluate(composer)
    assert scores.recall == pytest.approx(expected)
    assert scores.score == pytest.approx(fmean(expected.values()))


def test_copies_rank_in_the_gallerys_order_and_a_reference_is_never_found(tmp_path):
    root = write_shoes(tmp_path / "data", size=6)
    for path in root.glob("womens_*/*/e[123].jpg"):
        shutil.copyfile(root / "womens_boots/0/e0.jpg", path)
    own_target = {"ReferenceImageName": "e0.jpg", "RelativeCaption": "is the same", "ImageName": "e0.jpg"}
    edit_json(root / CAPTIONS, lambda captions: captions.append(own_target))
    edit_json(root / CAPTIONS, lambda captions: [row.update(RelativeCaption="has straps") for row in captions[:6]])
    experiment, composer = zero_shot(root)
    assert experiment.retrieval(composer).ranks()[:3].diff().tolist() == [
        1,
        1,
    ]  # three equal queries, for e1, e2 and e3
    assert experiment.evaluate(composer).recall["R@50"] == pytest.approx(100 * 5 / 6)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (CAPTIONS, b'[{"ImageName": "t1.j', "as JSON"),
        (CAPTIONS, b'[{"ImageName": "t1.jpg"}]', "0 > ReferenceImageName"),
        ("eval_im_names.txt", b"e0.jpg\n", "'e1.jpg', which its image lists do not name"),
        ("eval_im_names.txt", "e0.jpg".encode("utf-16"), "UTF-8"),
    ],
)
def test_broken_annotations_are_named(tmp_path, file, content, message):
    root = write_shoes(tmp_path / "data")
    (root / file).write_bytes(content)
    with pytest.raises(ConeSepError, match=message):
        load(root)
