"""Vectors, indexes and search with a finished run."""

import re

import numpy as np
import pytest
from colour_table import chain, prepared  # noqa: F401
from lesson_tools import ROOT
from PIL import Image
from pillow_heif import from_pillow
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from conesep_lib import ConeSepError, load_run, train


@pytest.fixture
def run(prepared):
    return load_run(train(prepared(chain(20))).path, "cpu")


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / f"{number}.png" for number in range(30, 50)]


def test_paths_and_pil_images_give_the_same_unit_vectors_and_matches(run, paths):
    pil_images = [Image.open(path).copy() for path in paths]
    images, (query,) = run.embed_images(paths), run.embed_queries(pil_images[0], "text 1")
    assert images.dtype == np.float32 and np.allclose(np.linalg.norm([*images, query], axis=1), 1, atol=1e-5)
    for vectors in (run.embed_images(pil_images), run.index(paths).vectors, run.index(pil_images).vectors):
        assert np.allclose(vectors, images, atol=1e-5)
    best = [place for place in np.argsort(-images @ query) if place != 0][:4]
    assert [match.path for match in run.search(paths[0], "text 1", paths, top=4)] == [paths[place] for place in best]
    assert [match.path for match in run.index(pil_images[1:]).search(pil_images[0], "text 1", 4)] == [
        at - 1 for at in best
    ]


def test_a_query_writes_nothing(run, paths, tmp_path):
    index = run.index(paths)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert all(len(index.search(tmp_path / "60.png", f"new text {number}", 99)) == 20 for number in range(20))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_nothing_is_left_out_in_silence(run, paths, tmp_path, capsys):
    (tmp_path / "gallery").mkdir()
    (tmp_path / "elsewhere").mkdir()
    from_pillow(Image.new("RGB", (64, 64), "red")).save(tmp_path / "gallery" / "phone.HEIC")
    for path in paths:
        path.rename(tmp_path / "elsewhere" / path.name)
    (tmp_path / "gallery" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "gallery")
    (tmp_path / "gallery" / "raw.cr2").write_bytes(b"raw")
    (tmp_path / "gallery" / "empty.png").touch()
    with pytest.raises(ConeSepError, match="empty.png"):
        run.index(tmp_path / "gallery")
    index = run.index(tmp_path / "gallery", missing_images="skip")
    assert len(index) == 21 and {path.name for path in index.left_out} == {"loop", "raw.cr2", "empty.png"}
    assert "1 not named as an image, such as raw.cr2" in capsys.readouterr().err


def test_a_saved_index_opens_only_whole_and_for_its_own_model(run, prepared, paths, tmp_path):
    index, file = run.index(paths), tmp_path / "shop.index"
    index.save(file)
    assert load_run(run.path, "cpu").open_index(file).search(paths[3], "text 2") == index.search(paths[3], "text 2")
    with pytest.raises(ConeSepError, match="another model"):
        train(prepared(chain(20), seed=1, run_dir="")).open_index(file)
    file.write_bytes(file.read_bytes()[:-3000] + bytes(3000))
    with pytest.raises(ConeSepError, match="checksum is wrong"):
        run.open_index(file)


def test_an_index_whose_header_lacks_a_key_says_so(run, paths, tmp_path):
    run.index(paths).save(file := tmp_path / "shop.index")
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
    for key in header:
        save_file(load_file(file), tmp_path / "cut.index", {name: header[name] for name in header.keys() - {key}})
        with pytest.raises(ConeSepError, match=f"cut.index: .*{key}"):
            run.open_index(tmp_path / "cut.index")


def test_bad_input_is_named(run, paths):
    for call, message in [
        (lambda: run.embed_images([]), "the list is empty"),
        (lambda: run.embed_images([3]), "paths or PIL images, not int"),
        (lambda: run.embed_images("absent.png"), "absent.png cannot be used"),
        (lambda: run.embed_queries(paths, "one text"), "one string for each of the 20"),
        (lambda: run.index(paths).search(paths[0], "a", 0), "top: 0"),
    ]:
        with pytest.raises(ConeSepError, match=message):
            call()


@pytest.mark.parametrize("count", [20, 3])
def test_the_faiss_lines_of_the_docs_find_what_the_index_does(run, paths, count, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "your-own-data.md").read_text(encoding="utf-8").partition("## Search with")[2]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir(exist_ok=True)
    run.path.rename(tmp_path / "runs" / "mine")
    (tmp_path / "photos").mkdir()
    for path in paths[:count]:
        path.rename(tmp_path / "photos" / path.name)
    Image.open("9.png").save("coat.jpg")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert names["best"] == [match.path for match in names["index"].search("coat.jpg", "is red", 5)]
