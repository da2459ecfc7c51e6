"""Flickr30K or COCO, from Karpathy's dataset_flickr30k.json or dataset_coco.json. It scores on the test split."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from conesep_lib._support.storage import read_json
from conesep_lib.datasets.assemble import Row, Split, assemble
from conesep_lib.datasets.base import PAIR_PROTOCOL, Dataset
from conesep_lib.datasets.pairs import as_pairs
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.errors import ConeSepError

FOLDERS = ("", "images", "flickr30k-images", "flickr30k_images")  # beside the file


class _Sentence(BaseModel):
    raw: str


class _Image(BaseModel):
    filename: str
    filepath: str = ""  # COCO's train2014 or val2014
    split: Literal["train", "restval", "val", "test"]
    sentences: list[_Sentence]

    @property
    def name(self) -> str:
        return Path(self.filepath, self.filename).as_posix()


class _File(BaseModel):
    images: list[_Image]


def read(config: DataSettings) -> Dataset:
    path = Path(config.data_root)
    if path.is_dir():
        raise ConeSepError(f"data_root: {path} is a folder. Name Karpathy's file in it, such as dataset_coco.json.")
    try:
        images = _File.model_validate(read_json(path)).images
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its top"
        raise ConeSepError(f"{path.name} is not in Karpathy's format, at {place}: {problem['msg']}.") from None

    def rows(*splits: str) -> list[Row]:
        chosen = (image for image in images if image.split in splits)
        return [Row(image.name, each.raw.strip(), image.name) for image in chosen for each in image.sentences]

    folders = [path.parent / name for name in FOLDERS]
    folder = max(folders, key=lambda place: sum((place / image.name).is_file() for image in images[:100]))
    test = Split(rows("test"), [image.name for image in images if image.split == "test"])
    protocol = replace(PAIR_PROTOCOL, note="on Karpathy's whole test split")
    paths = {image.name: folder / image.name for image in images}
    train = rows("train", "restval")
    return as_pairs(assemble("karpathy", train, [test], protocol, paths=paths, missing_images=config.missing_images))
