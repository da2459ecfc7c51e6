"""Reading a dataset, and applying noise to it."""

from collections.abc import Callable
from pathlib import Path

from conesep_lib._support.devices import explaining_memory
from conesep_lib._support.storage import explaining_access
from conesep_lib.datasets import benchmarks, embeddings, table, wardrobe
from conesep_lib.datasets.base import Dataset
from conesep_lib.datasets.settings import DataSettings
from conesep_lib.errors import ConeSepError

__all__ = ["Dataset", "load_dataset"]

READERS: dict[str, Callable[[DataSettings], Dataset]] = {
    "wardrobe": wardrobe.read,
    "wardrobe_pairs": wardrobe.read_pairs,
    "shoes": benchmarks.read_shoes,
    "fashioniq": benchmarks.read_fashioniq,
    "cirr": benchmarks.read_cirr,
    "karpathy": benchmarks.read_karpathy,
    "table": table.read,
    "embeddings": embeddings.read,
}


def load_dataset(config: DataSettings) -> Dataset:
    """Read and check the dataset that `config` names. No noise is added and nothing is encoded."""
    with explaining_access(config.data_root), explaining_memory():
        if config.data_root and not Path(config.data_root).exists():
            raise ConeSepError(f"data_root: {config.data_root} does not exist. Name the place that holds the data.")
        return READERS[config.dataset](config)
