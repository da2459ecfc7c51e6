"""Cut wardrobe's garments.npz from Fashion-MNIST: python benchmarks/cut_garments.py FOLDER_WITH_THE_GZ_FILES

Debian's dataset-fashion-mnist puts them in /usr/share/datasets/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

GARMENTS = Path(__file__).parents[1] / "conesep_lib/datasets/assets/garments.npz"
PER_CATEGORY = 300
LEAST_BRIGHTNESS = 120  # a dark garment has no clear outline on the black ground, and takes no dye


def cut(folder: Path) -> np.ndarray:
    """The first bright garments of each category: [10, 300, 28, 28] uint8."""
    pixels = gzip.decompress((folder / "train-images-idx3-ubyte.gz").read_bytes())
    photographs = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
    labels = np.frombuffer(gzip.decompress((folder / "train-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    bright = np.array([np.median(photograph[photograph > 10]) >= LEAST_BRIGHTNESS for photograph in photographs])
    return np.stack([photographs[bright & (labels == label)][:PER_CATEGORY] for label in range(10)])


if __name__ == "__main__":
    np.savez_compressed(GARMENTS, garments=cut(Path(sys.argv[1])))
