import struct
import sys
import zlib
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms
from tiny_datasets import edit_json, named, own_cache, write_image, write_shoes  # noqa: F401
from tiny_models import CLIP_CONTEXT, write_tiny_clip

from conesep_lib import ConeSepError, Config, prepare, train
from conesep_lib.datasets import files, load_dataset
from conesep_lib.datasets.assemble import MAX_TEXT_CHARACTERS
from conesep_lib.datasets.files import inspect_files
from conesep_lib.datasets.pixels import MAX_PIXELS, open_picture

CAPTIONS = "relative_captions_shoes.json"
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED, WHITE, GREY = (200, 30, 30), (255, 255, 255), (100, 100, 100)


def image_of(root, name):
    return next(root.glob(f"womens_*/*/{name}"))


def write_truncated(path):
    Image.frombytes("RGB", (64, 64), Random(0).randbytes(64 * 64 * 3)).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


@pytest.fixture
def shoes(tmp_path):
    return write_shoes(tmp_path / "data")


@pytest.fixture
def damaged(shoes):
    image_of(shoes, "t0.jpg").unlink()
    image_of(shoes, "t4.jpg").write_bytes(b"")
    write_truncated(image_of(shoes, "e0.jpg"))
    image_of(shoes, "e7.jpg").write_text("<html>404 Not Found</html>")
    return shoes


def configure(root, **settings):
    backbone = write_tiny_clip(root.parent / "clip")
    return Config(dataset="shoes", data_root=root, backbone=backbone, batch_size=4, epochs=1, **settings)


def test_all_faults_are_reported_at_once(damaged):
    for _ in range(2):  # the second pass remembers the sound images, and must not forgive the others
        with pytest.raises(ConeSepError) as error:
            load_dataset(Config(dataset="shoes", data_root=damaged))
        for part in ("4 of 16", "t0.jpg (missing)", "t4.jpg (empty)", "e0.jpg (truncated", "e7.jpg (not an image)"):
            assert part in str(error.value)
        assert "-p missing_images skip" in str(error.value)


def test_skipping_lists_what_was_dropped_and_marks_the_score(damaged):
    experiment = prepare(configure(damaged, missing_images="skip"))
    run, dataset = train(experiment), experiment.dataset
    assert named(dataset, dataset.train) == [(f"t{i}.jpg", f"has {i} straps", f"t{i + 1}.jpg") for i in (1, 2, 5, 6)]
    assert run.metrics["counts"] == {"train": 4, "queries": 5, "gallery": 6}
    assert run.metrics["comparable"] is False and "not comparable" in run.metrics["protocol"]
    faults = {image: fault.split(":")[0] for image, fault in pd.read_csv(run.path / "dropped.csv").values}
    assert faults == {
        "t0.jpg": "missing",
        "t4.jpg": "empty",
        "e0.jpg": "truncated or damaged",
        "e7.jpg": "not an image",
    }


def test_a_folder_with_no_images_is_refused_even_when_skipping(shoes):
    for path in shoes.glob("womens_*/*/*"):
        path.unlink()
    with pytest.raises(ConeSepError, match="16 of 16.*Check that data_root") as error:
        load_dataset(Config(dataset="shoes", data_root=shoes, missing_images="skip"))
    assert str(error.value).count("(missing)") == 5


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_file_that_was_sound_is_checked_again_once_it_changes(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_image(path)
    inspect_files({"a": path}, "error")
    write_truncated(path)
    with pytest.raises(ConeSepError, match="truncated"):
        inspect_files({"a": path}, "error")


def test_only_an_image_that_is_new_is_decoded(tmp_path, monkeypatch):
    paths = {name: tmp_path / f"{name}.png" for name in "abcd"}
    for path in paths.values():
        write_image(path)
    inspect_files({name: paths[name] for name in "abc"}, "error")
    decoded = []
    monkeypatch.setattr(files, "open_picture", lambda path, size: decoded.append(path))
    for names in ("abcd", "db"):
        inspect_files({name: paths[name] for name in names}, "error")
    assert decoded == [paths["d"]]


def test_heic_is_read_without_changing_pillow(tmp_path):
    path = tmp_path / "phone.heic"
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), RED)).save(path)
    seen = open_picture(path, 16)
    assert seen.size == (64, 32) and "HEIF" not in Image.OPEN
    np.testing.assert_allclose(seen.getpixel((8, 8)), RED, atol=4)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ConeSepError, match="truncated or damaged"):
        inspect_files({"phone": path}, "error")


def test_heic_names_its_extra_and_no_other_file_needs_it(tmp_path, monkeypatch):
    paths = {name: tmp_path / name for name in ("phone.heic", "page.jpg")}
    pillow_heif.from_pillow(Image.new("RGB", (64, 32), RED)).save(paths["phone.heic"])
    paths["page.jpg"].write_text("<html>404 Not Found</html>")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ConeSepError, match=r'phone.heic \(HEIC needs the extra "heic".*page.jpg \(not an image'):
        inspect_files(paths, "error")


def halves(mode, left, right):
    picture = Image.new(mode, (32, 16), right)
    picture.paste(Image.new(mode, (16, 16), left))
    return picture


def with_palette():
    picture = halves("P", 0, 1)
    picture.putpalette([*RED, *GREY])
    return picture


def sixteen_bit():
    return Image.fromarray(np.asarray(halves("L", 100, 255)).astype(np.uint16) * 257)


def lying_on_its_side():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned a quarter clockwise
    return halves("RGB", RED, WHITE).transpose(Image.Transpose.ROTATE_90), {"exif": exif}


FORMS = {  # file name: the picture, how it is saved, and the two halves that a person sees
    "grey.jpg": (halves("L", 100, 255), {}, GREY, WHITE),
    "one-bit.png": (halves("1", 0, 1), {}, (0, 0, 0), WHITE),
    "palette.png": (with_palette(), {}, RED, GREY),
    "transparent-palette.gif": (with_palette(), {"transparency": 1}, RED, WHITE),
    "transparent.png": (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), {}, RED, WHITE),
    "half-transparent-grey.png": (halves("LA", (100, 255), (0, 128)), {}, GREY, (127, 127, 127)),
    "cmyk.jpg": (halves("CMYK", (55, 225, 225, 0), (0, 0, 0, 155)), {}, RED, GREY),
    "sixteen-bit.png": (sixteen_bit(), {}, GREY, WHITE),
    "sixteen-bit.tiff": (sixteen_bit(), {}, GREY, WHITE),
    "thirty-two-bit.tiff": (halves("I", 100, 255), {}, GREY, WHITE),
    "cmyk-tagged-srgb.jpg": (halves("CMYK", (55, 225, 225, 0), (0, 0, 0, 155)), {"icc_profile": SRGB}, RED, GREY),
    "rotated.jpg": (*lying_on_its_side(), RED, WHITE),
    "png-inside.jpg": (halves("RGB", RED, GREY), {"format": "PNG"}, RED, GREY),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_model_sees_what_a_person_sees(tmp_path, name):
    picture, options, left, right = FORMS[name]
    picture.save(tmp_path / name, **options)
    images, _ = inspect_files({name: tmp_path / name}, "error")
    seen = images.open(0, size=32)
    assert (seen.mode, seen.size) == ("RGB", (32, 16))
    np.testing.assert_allclose([seen.getpixel((4, 8)), seen.getpixel((28, 8))], [left, right], atol=4)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [MAX_PIXELS // 10_000 + 1, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path, height):
    path = tmp_path / "huge.png"
    write_image(path)
    png = bytearray(path.read_bytes())
    png[16:24] = struct.pack(">II", 10_000, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    path.write_bytes(png)
    with pytest.raises(ConeSepError, match=f"over the limit of {MAX_PIXELS:,} pixels"):
        inspect_files({"huge": path}, "error")


def test_empty_and_long_texts_are_counted_and_endless_ones_refused(shoes):
    def set_text(row, text):
        edit_json(shoes / CAPTIONS, lambda captions: captions[row].update(RelativeCaption=text))

    for row, text in enumerate([" ", "red " * CLIP_CONTEXT, "ab " * (MAX_TEXT_CHARACTERS // 3) + "c"]):
        set_text(row, text)
    config = configure(shoes)
    assert train(prepare(config)).metrics["texts"] == {"empty": 1, "over_long": 2}
    set_text(0, "a" * (MAX_TEXT_CHARACTERS + 1))
    with pytest.raises(ConeSepError, match="10,001 characters; the limit is 10,000"):
        prepare(config)


def test_a_dataset_folder_may_be_read_only(shoes):
    def listing():
        return {path: path.stat().st_mtime_ns for path in (shoes, *shoes.rglob("*"))}

    before = listing()  # compared too, because permissions do not stop root
    for path in before:
        path.chmod(0o555)
    try:
        run = train(prepare(configure(shoes, noise="hard")))
        assert len(run.search(image_of(shoes, "e0.jpg"), "is red", shoes, top=3)) == 3
    finally:
        for path in before:
            path.chmod(0o755)
    assert listing() == before
    assert run.metrics["comparable"] and not (run.path / "dropped.csv").exists()


def test_too_little_memory_is_not_called_damage(shoes, monkeypatch):
    monkeypatch.setattr(Image.Image, "copy", lambda picture: bytearray(2**60))
    with pytest.raises(ConeSepError, match="not enough memory to decode"):
        load_dataset(Config(dataset="shoes", data_root=shoes))


def test_a_full_cache_that_cannot_be_written_serves_part_of_its_dataset(shoes, monkeypatch):
    config = configure(shoes)
    prepare(config)
    image_of(shoes, "t0.jpg").unlink()

    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "mkdir", refuse)  # every write begins with it, and permissions do not stop root
    assert len(prepare(config.replace(missing_images="skip")).data) == 6
