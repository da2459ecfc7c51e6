"""Tables of pairs as the field publishes them: no row vanishes, and no wrong column is taken in silence."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from colour_table import prepared  # noqa: F401

from conesep_lib import ConeSepError, Config
from conesep_lib._support.digests import digest, file_digest
from conesep_lib.audit import Review, audit, compare, prepare_table, write_audit, write_cleaned
from conesep_lib.audit.review import row_ids
from conesep_lib.datasets import load_dataset

PAIRS = [(f"{number}.png", f"shade {number}") for number in range(24)]
TWICE = [(image, caption) for image, text in PAIRS for caption in (text, f"a square of {text}")]
SPLITS = ["train"] * 12 + ["restval"] * 4 + ["val"] * 5 + ["test"] * 3


@pytest.fixture
def read(prepared, tmp_path):
    """Writes a table, whose images lie in the folder above unless a test puts them elsewhere, and reads it."""

    def read(content, name="table.csv", **settings):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_text(content)
        return load_dataset(Config(dataset="table", data_root=path, **settings))

    return read


def lines(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [header.split(), *rows])


def pairs_of(dataset):
    assert dataset.of_pairs
    return [(dataset.images.paths[image].name, dataset.texts[text]) for image, text, _ in dataset.rows.tolist()]


def move_images(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    for image, _ in PAIRS:
        shutil.move(tmp_path / image, tmp_path / folder)


def karpathy(**extra):
    sentences = [[{"raw": text, "tokens": text.split()} for _, text in TWICE[at : at + 2]] for at in range(0, 48, 2)]
    listed = zip(PAIRS, SPLITS, sentences, strict=True)
    return {"images": [{"filename": pair[0], "split": split, "sentences": own} | extra for pair, split, own in listed]}


def with_classes(labels, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = pa.table({"image": [image for image, _ in PAIRS], "label": labels})
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
@pytest.mark.parametrize("ending", ["", ".jfif", ".dat"])
@pytest.mark.parametrize("column", [1, 2])
def test_stray_quotes_never_swallow_rows(read, tmp_path, separator, ending, column):
    rows = [[shutil.copy(tmp_path / image, tmp_path / (image[:-4] + ending)).name, text, "x"] for image, text in PAIRS]
    rows[2][column] = '"Lucky day'
    rows[9][column] = 'a bag of 15"'
    with pytest.raises(ConeSepError, match="line 4: a stray quotation mark has swallowed.*double those inside"):
        read(lines("filepath title note", rows, separator))
    rows[2][column] = '"""Lucky day"'
    rows[9][column] = '"a bag of 15"""'
    assert len(read(lines("filepath title note", rows, separator)).rows) == 24


def test_a_text_of_several_lines_is_no_stray_quote(read):
    text = "Red, soft\nCotton, as in front.jpg"
    assert pairs_of(read(lines("image text", [("0.png", f'"{text}"'), *PAIRS[1:]])))[0] == ("0.png", text)


def test_descriptions_win_over_labels_and_the_choice_is_said(read, capsys):
    table = lines("image description label", [(*pair, at % 2) for at, pair in enumerate(PAIRS)])
    assert pairs_of(read(table)) == PAIRS
    assert "the column 'description' is taken for the text" in capsys.readouterr().err
    assert set(read(table, columns="image,label").texts) == {"0", "1"}
    assert read(table.replace("description", "wording")).texts[0] in "01"
    assert "the column 'label' is taken for the text" in capsys.readouterr().err


@pytest.mark.parametrize("header", ["image label caption_1 caption_2", "image label caption Caption2"])
def test_every_numbered_column_gives_a_caption(read, header):
    table = lines(header, [(image, 0, text, f"a square of {text}") for image, text in PAIRS])
    assert pairs_of(read(table)) == TWICE
    assert pairs_of(read(table.replace(",a square of shade 0", ","))) == [TWICE[0], *TWICE[2:]]
    assert pairs_of(read(table, columns=f"image,{header.split()[2]}")) == PAIRS


def test_class_names_come_from_parquets_schema(read, capsys):
    dataset = read(with_classes([0, 1, -1] * 8, ["cat", "dog"]), "table.parquet")
    assert [text for _, text in pairs_of(dataset)] == dataset.sheet.column("text") == ["cat", "dog", ""] * 8
    assert "8 pairs are left out" in capsys.readouterr().err


def test_a_class_has_one_spelling_but_a_caption_keeps_its_own(read):
    def texts(column, written):
        return set(read(lines(f"image {column}", zip(dict(PAIRS), written, strict=True))).texts)

    written = ["Dog", "dog", "dog", "DOG", "1", "1.0", "1", "01", "1.5", "10", "a", "A"] * 2
    assert texts("label", written) == {"dog", "1", "01", "1.5", "10", "a", "A"}
    assert texts("caption", written) == set(written)
    assert texts("text", ["dog", "Dog", "cat", "cat"] * 6) == {"dog", "cat"}


@pytest.mark.parametrize("written", [["dog", "Dog", "dog", "cat"] * 6, [0, 1, -1] * 8])
def test_a_row_id_is_made_from_the_label_as_it_was_written(read, tmp_path, written):
    if isinstance(written[0], int):
        dataset = read(with_classes(written, ["cat", "dog"]), "table.parquet")
    else:
        dataset = read(lines("image label", zip(dict(PAIRS), written, strict=True)))
    images = [file_digest(tmp_path / image) for image, _ in PAIRS]
    released = [f"r{digest(image, str(label), image)[:15]}" for image, label in zip(images, written, strict=True)]
    assert dataset.spellings and row_ids(dataset) == released


def test_a_source_that_names_no_image_leaves_a_table_of_pairs(read):
    for source in ("shop", "https://example.com/a.jpg", ""):
        assert pairs_of(read(lines("image_name caption source", [(*pair, source) for pair in PAIRS]))) == PAIRS
    assert not read(lines("image_name caption source", [(*pair, "30.png") for pair in PAIRS])).of_pairs


@pytest.mark.parametrize("indent", [None, 1])
def test_cocos_captions_are_read_with_their_images_elsewhere(read, tmp_path, indent):
    move_images(tmp_path, "val2017")
    images = [{"id": 7 * at, "file_name": image} for at, (image, _) in enumerate(PAIRS)]
    annotations = [{"id": at, "image_id": at // 2 * 7, "caption": text + "\n"} for at, (_, text) in enumerate(TWICE)]
    coco = json.dumps({"info": {}, "images": images[::-1], "annotations": annotations}, indent=indent)
    with pytest.raises(ConeSepError, match="none of its images, such as '0.png'.*-p image_folder FOLDER"):
        read(coco, "annotations/captions.json")
    for folder in ("../val2017", tmp_path / "val2017"):
        assert pairs_of(read(coco, "annotations/captions.json", image_folder=folder)) == TWICE
    with pytest.raises(ConeSepError, match="looks like COCO's captions.*lacks 'caption'"):
        read(coco.replace('"caption"', '"bbox"'), "instances.json")


def test_flickr30ks_pipes_are_read_with_their_bare_quotes(read):
    pairs = [("0.png", '" Stop " , says a sign'), *PAIRS[1:]]
    table = lines("image_name comment_number comment", [(image, 0, text) for image, text in pairs], "| ")
    assert pairs_of(read(table)) == pairs


def test_flickr8ks_tokens_are_read_once_they_have_a_header(read):
    tokens = "".join(f"{image}#{at % 2}\t{text}\n" for at, (image, text) in enumerate(TWICE))
    with pytest.raises(ConeSepError, match="line 1: .*no header. Add a first line .* image and text"):
        read(tokens, "tokens.txt")
    dataset = read("image\ttext\n" + tokens, "tokens.txt")
    assert pairs_of(dataset) == TWICE and len(dataset.images) == 24


def test_images_in_a_subfolder_are_found_unless_two_have_them(read, tmp_path):
    table = lines("image caption", PAIRS)
    beside = read(table).fingerprint
    move_images(tmp_path, "Images")
    assert read(table).fingerprint == beside
    shutil.copytree(tmp_path / "Images", tmp_path / "masks")
    with pytest.raises(ConeSepError, match="-p image_folder Images or masks"):
        read(table)
    assert {path.parent.name for path in read(table, image_folder="Images").images.paths} == {"Images"}


def test_the_hubs_flickr30k_is_scored_on_test_and_watched_on_val(read, tmp_path):
    rows = [
        {
            "image": {"bytes": (tmp_path / image).read_bytes(), "path": image},
            "caption": [text, f"a square of {text}"],
            "sentids": ["0", "1"],
            "split": split,
            "filename": image,
        }
        for (image, text), split in zip(PAIRS, SPLITS, strict=True)
    ]
    dataset = read(pa.Table.from_pylist(rows), "hub/flickr30k.parquet")
    assert [text for _, text in pairs_of(dataset)] == [text for _, text in TWICE]
    assert dataset.counts == {"train": 32, "queries": 6, "gallery": 3} and "test rows" in str(dataset.protocol)
    assert dataset.on_validation().counts == {"train": 32, "queries": 10, "gallery": 5}
    assert dataset.held_out.tolist() == [False] * 32 + [True] * 16


def test_img2datasets_bytes_are_read_and_its_failed_downloads_named(read, tmp_path):
    rows = [
        {"caption": text, "url": f"https://example.com/{image}", "jpg": (tmp_path / image).read_bytes()}
        for image, text in PAIRS
    ]
    table = pa.Table.from_pylist([*rows, rows[0] | {"jpg": None}])
    with pytest.raises(ConeSepError, match=r"an empty path on line 25 \(missing\).*missing_images skip"):
        read(table, "00000.parquet")
    dataset = read(table, "00000.parquet", missing_images="skip")
    found = [(dataset.images.paths[i].read_bytes(), dataset.texts[t]) for i, t, _ in dataset.rows[:24].tolist()]
    assert found == [(row["jpg"], row["caption"]) for row in rows]


def test_karpathys_file_as_a_table_points_to_the_fields_rule(read, tmp_path, capsys):
    move_images(tmp_path, "val2014")
    dataset = read(json.dumps(karpathy(filepath="val2014")), "dataset_coco.json")
    assert pairs_of(dataset) == TWICE and dataset.counts == {"train": 32, "queries": 6, "gallery": 3}
    assert "-p dataset karpathy" in capsys.readouterr().err


def test_karpathys_file_is_audited_cleaned_and_compared_on_val(read, tmp_path):
    move_images(tmp_path, "photos/all")
    (tmp_path / "dataset.json").write_text(json.dumps(karpathy()))
    settings = {"backbone": "small", "method": "infonce", "epochs": 1, "device": "cpu", "image_folder": "photos/all"}
    experiment = prepare_table(data_root=tmp_path / "dataset.json", **settings)
    review = Review(experiment)
    assert sorted(write_audit(experiment, audit(experiment, folds=2), review)["line"]) == list(range(1, 49))
    review.decide({2: "drop", 3: "text: dark"})
    cleaned = write_cleaned(review, tmp_path / "out/cleaned.csv")
    assert pairs_of(load_dataset(Config(dataset="table", data_root=cleaned))) == [
        TWICE[0],
        ("1.png", "dark"),
        *TWICE[3:],
    ]
    assert compare(experiment, cleaned, seeds=2).queries == 10
