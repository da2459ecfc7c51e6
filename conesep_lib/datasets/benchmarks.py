"""The public benchmarks, read from their official annotation files. docs/datasets.md shows each one's folder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from conesep_lib._support.progress import notice
from conesep_lib._support.storage import read_json
from conesep_lib.datasets.assemble import Row, Split, assemble, joined
from conesep_lib.datasets.base import BENCHMARK_PROTOCOL, RECALL_PROTOCOL, SUBSET_PROTOCOL, Dataset, Protocol
from conesep_lib.datasets.pixels import SUFFIXES
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.errors import ConeSepError

Shape = TypeVar("Shape")

SHOES_CAPTIONS = "relative_captions_shoes.json"
FASHIONIQ_CATEGORIES = ("dress", "shirt", "toptee")
FASHIONIQ_FOLDERS = (
    "images",
    *(f"{parent}/{category}" for parent in ("images", ".", "resized_image") for category in FASHIONIQ_CATEGORIES),
)
CIRR_FOLDERS = ("train", "train/*", "dev", "test1")
KARPATHY_FOLDERS = ("", "images", "flickr30k-images", "flickr30k_images")  # beside the file


class _ShoesCaption(BaseModel):
    reference: str = Field(alias="ReferenceImageName")
    text: str = Field(alias="RelativeCaption")
    target: str = Field(alias="ImageName")


def read_shoes(config: DataSettings) -> Dataset:
    """Read the relative captions of Guo et al. (NeurIPS 2018), on the photographs of Berg et al. (ECCV 2010)."""
    root = find_folder(Path(config.data_root), SHOES_CAPTIONS, ["shoes"])
    captions = _read_annotations(root / SHOES_CAPTIONS, list[_ShoesCaption])
    train_names = _read_names(root / "train_im_names.txt")
    gallery = _read_names(root / "eval_im_names.txt")
    found = {path.name: path for path in sorted(root.glob("womens_*/*/*"))}
    paths = {name: found.get(name, root / name) for name in (*train_names, *gallery)}

    in_gallery = set(gallery)
    rows = [Row(caption.reference, caption.text.strip(), caption.target) for caption in captions]
    train = [row for row in rows if row.target not in in_gallery]
    queries = Split([row for row in rows if row.target in in_gallery], gallery)
    return assemble(config, train, [queries], RECALL_PROTOCOL, paths)


def _read_names(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise ConeSepError(f"data_root: could not read {path} as UTF-8 text: {error}") from None


class _FashionIQEntry(BaseModel):
    candidate: str
    target: str
    captions: tuple[str, str]


def read_fashioniq(config: DataSettings) -> Dataset:
    """Read FashionIQ (Wu et al., CVPR 2021), which trains on three categories together and ranks within each."""
    given = Path(config.data_root)
    root = find_folder(given, "captions/cap.dress.train.json", ["fashioniq", "fashion-iq"])

    def rows(category: str, split: str) -> list[Row]:
        entries = _read_annotations(root / "captions" / f"cap.{category}.{split}.json", list[_FashionIQEntry])
        return [Row(entry.candidate, joined(entry.captions), entry.target) for entry in entries]

    train = [row for category in FASHIONIQ_CATEGORIES for row in rows(category, "train")]
    evaluation = []
    for category in FASHIONIQ_CATEGORIES:
        queries = rows(category, "val")
        gallery = _read_annotations(root / "image_splits" / f"split.{category}.val.json", list[str])
        if config.gallery == "val":
            named = {name for row in queries for name in (row.reference, row.target)}
            gallery = [name for name in gallery if name in named]
        evaluation.append(Split(queries, gallery, category))

    found = _images_by_stem(base / folder for base in dict.fromkeys([root, given]) for folder in FASHIONIQ_FOLDERS)
    names = [name for row in train for name in (row.reference, row.target) if name is not None]
    names += [name for split in evaluation for name in split.gallery]
    paths = {name: found.get(name) or root / "images" / f"{name}.jpg" for name in names}
    note = f"{config.gallery} gallery"
    protocol = Protocol((10, 50), ("R@10", "R@50"), exclude_reference=config.exclude_reference, note=note)
    return assemble(config, train, evaluation, protocol, paths)


class _CirrSet(BaseModel):
    members: list[str] = Field(min_length=6, max_length=6)


class _CirrQuery(BaseModel):
    pairid: int
    reference: str
    caption: str
    img_set: _CirrSet


class _CirrTriplet(_CirrQuery):
    target_hard: str


def read_cirr(config: DataSettings) -> Dataset:
    """Read CIRR (Liu et al., ICCV 2021). It is scored on val, and test1 is ranked for the authors' server."""
    given = Path(config.data_root)
    root = find_folder(given, "captions/cap.rc2.val.json", ["cirr"])
    bases = dict.fromkeys([root / "img_raw", root, given / "img_raw", given])
    found = _images_by_stem(folder for base in bases for name in CIRR_FOLDERS for folder in sorted(base.glob(name)))

    train = _read_cirr_split(root, "train")
    val = _read_cirr_split(root, "val")
    test = _read_cirr_split(root, "test1") if (root / "captions/cap.rc2.test1.json").exists() else None
    if test and found.keys().isdisjoint(test.gallery):
        notice("cirr: no image of test1 was found, so no files will be written for the test server.")
        test = None
    names = [name for split in (train, val, test) if split for name in split.gallery]
    paths = {name: found.get(name) or root / "img_raw" / f"{name}.png" for name in names}
    triplets = [row._replace(subset=()) for row in train.rows]  # training never looks at the rest of a set
    dataset = assemble(config, triplets, [val], SUBSET_PROTOCOL, paths, test)
    if test and not dataset.dropped.keys().isdisjoint(test.gallery):
        notice("cirr: images of test1 were skipped, so the files for the test server will be incomplete.")
    return dataset


def _read_cirr_split(root: Path, split: str) -> Split:
    path = root / "captions" / f"cap.rc2.{split}.json"
    shape = list[_CirrQuery] if split == "test1" else list[_CirrTriplet]
    entries: Sequence[_CirrQuery] = _read_annotations(path, shape)
    rows: dict[int, Row] = {}
    for entry in entries:
        target = entry.target_hard if isinstance(entry, _CirrTriplet) else None
        members = entry.img_set.members
        # Either fault would pass unseen: as a lost line of the submission, or as a miss in Rsubset.
        if entry.pairid in rows:
            raise ConeSepError(f"{path} is not in the official format: pairid {entry.pairid} occurs twice.")
        if split == "val" and target not in members:
            raise ConeSepError(f"{path} is not in the official format: pairid {entry.pairid}'s set lacks its target.")
        rows[entry.pairid] = Row(entry.reference, entry.caption.strip(), target, members, str(entry.pairid))
    listing = _read_annotations(root / "image_splits" / f"split.rc2.{split}.json", dict[str, str])
    return Split(list(rows.values()), list(listing))


class _KarpathySentence(BaseModel):
    raw: str | None


class _KarpathyImage(BaseModel):
    filename: str
    filepath: str = ""  # COCO's train2014 or val2014
    split: Literal["train", "restval", "val", "test"]
    sentences: list[_KarpathySentence]

    @property
    def name(self) -> str:
        return Path(self.filepath, self.filename).as_posix()


class _KarpathyFile(BaseModel):
    images: list[_KarpathyImage]


def read_karpathy(config: DataSettings) -> Dataset:
    """Read the pairs of Karpathy's dataset_flickr30k.json or dataset_coco.json, and score on its test split."""
    path = Path(config.data_root)
    if path.is_dir():
        raise ConeSepError(f"data_root: {path} is a folder. Name Karpathy's file in it, such as dataset_coco.json.")
    images = _read_annotations(path, _KarpathyFile).images

    def rows(*splits: str) -> list[Row]:
        chosen = (image for image in images if image.split in splits)
        return [Row(image.name, (each.raw or "").strip(), image.name) for image in chosen for each in image.sentences]

    folders = [path.parent / name for name in KARPATHY_FOLDERS]
    folder = max(folders, key=lambda place: sum((place / image.name).is_file() for image in images[:100]))
    paths = {image.name: folder / image.name for image in images}
    test, val = (Split(rows(name), [each.name for each in images if each.split == name]) for name in ("test", "val"))
    dataset = assemble(config, rows("train", "restval"), [test, val] if val.rows else [test], BENCHMARK_PROTOCOL, paths)
    return replace(dataset, evaluation=dataset.evaluation[:1], validation=dataset.evaluation[1] if val.rows else None)


def find_folder(root: Path, marker: str, subfolders: Sequence[str]) -> Path:
    """Return `root` if it holds `marker`, or else the first of its `subfolders` that does."""
    for folder in (root, *(root / subfolder for subfolder in subfolders)):
        if (folder / marker).exists():
            return folder
    raise ConeSepError(
        f"data_root: {root} holds no {marker}. Name the dataset's unpacked folder (see docs/datasets.md)."
    )


def _images_by_stem(folders: Iterable[Path]) -> dict[str, Path]:
    """Of several files with one name, the first that is not empty counts, since a failed download leaves one."""
    found: dict[str, Path] = {}
    for folder in folders:
        for path in sorted(folder.glob("*"), key=str):
            earlier = found.get(path.stem)
            if path.suffix.lower() in SUFFIXES and not (earlier and earlier.is_file() and earlier.stat().st_size):
                found[path.stem] = path
    return found


def _read_annotations(path: Path, shape: type[Shape]) -> Shape:
    """Read a JSON file, and check it against `shape`."""
    if not path.exists():
        raise ConeSepError(f"data_root: {path} is missing. docs/datasets.md says where to get it.")
    try:
        annotations = TypeAdapter(shape).validate_python(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = " > ".join(map(str, first["loc"])) or "the top level"
        raise ConeSepError(f"{path} is not in the official format. At {where}: {first['msg']}.") from None
    if not annotations:
        raise ConeSepError(f"data_root: {path} is empty. docs/datasets.md says where to get it.")
    return annotations
