"""Features on disk and in use.

On disk, rows are stored by key in memory-mapped files, the shards, each named after its own checksum. A `FeatureTable`
hands them to training: it holds them on the device where they fit, and streams them from the shards where they do not.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from conesep_lib._support.devices import to_device
from conesep_lib._support.digests import digest
from conesep_lib._support.progress import notice, progress_bar
from conesep_lib._support.storage import remove_scratch, write_tensors
from conesep_lib.errors import ConeSepError

SHARD_ROWS = 1024  # the most work that an interruption loses
SHARD_BYTES = 256 * 2**20
HOST_BUDGET = 2**30  # bytes
CARD_SHARE = 0.25  # of its free memory; the rest is left for activations
DAMAGED = "A file of the feature cache is damaged and will be rebuilt: {.name}"

Location = tuple[Tensor, int]  # a mapped shard, and a row of it
Compute = Callable[[list[int]], Iterator[Tensor]]  # positions among the keys -> their rows, in batches


class FeatureTable:
    """Index it with a tensor of row numbers on the CPU; rows come on the device, as float32 or int64."""

    def __init__(self, locations: Sequence[Location], device: torch.device, stream: bool | None = None) -> None:
        self.device = device
        self._locations = locations
        example = locations[0][0][0]
        self.shape = (len(locations), *example.shape)
        if stream is None:
            budget = CARD_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_BUDGET
            stream = example.nbytes * len(locations) > budget
        self._held: Tensor | None = None
        if not stream:
            self._held = example.new_empty(self.shape, device=device)
            for rows in torch.arange(len(locations)).split(256):
                self._held[rows] = to_device(self._gathered(rows), device)
            self._locations = ()  # lets go of the mapped files

    @classmethod
    def of(cls, rows: Tensor, device: torch.device, stream: bool | None = None) -> "FeatureTable":
        """Make a table of features that are already in memory."""
        return cls([(rows, row) for row in range(len(rows))], device, stream)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.deliver(self.read(rows))

    @property
    def streams(self) -> bool:
        return self._held is None

    def read(self, rows: Tensor) -> Tensor:
        """Do the host's half of indexing, which another thread may do ahead of time. Pass the result to `deliver`."""
        return self._gathered(rows) if self.streams else rows

    def deliver(self, read: Tensor, keep_half: bool = False) -> Tensor:
        values = to_device(read, self.device)
        values = values if self._held is None else self._held.index_select(0, values)
        if keep_half and values.dtype == torch.float16:
            return values
        return values.float() if values.is_floating_point() else values.long()

    def _gathered(self, rows: Tensor) -> Tensor:
        values = torch.stack([shard[row] for shard, row in (self._locations[i] for i in rows.tolist())])
        return values.pin_memory() if self.device.type == "cuda" else values


def fetch_rows(folder: Path, keys: Sequence[str], compute: Compute, label: str) -> list[Location]:
    """Return where each key's row lies, after computing and storing those that `folder` lacks."""
    found: dict[str, Location] = {}
    wanted = set(keys)
    _scan(folder, wanted, found)
    if len(found) < len(wanted):
        with exclusive(folder):
            remove_scratch(folder)
            _scan(folder, wanted, found)  # another run may have done the work while this one waited
            missing = {key: position for position, key in enumerate(keys) if key not in found}
            if missing:
                _store(folder, list(missing), compute(list(missing.values())), label)
                _scan(folder, wanted, found)
    return [found[key] for key in keys]


def exclusive(folder: Path) -> FileLock:
    """Return a lock on part of the cache. The system frees it if its holder is killed."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock.acquire(timeout=0):
            pass
    except Timeout:
        notice("Waiting for another run that is filling the feature cache.")
    except OSError as error:
        raise ConeSepError(
            f"Could not write to the feature cache: {error}. Set CONESEP_CACHE to a folder with room."
        ) from error
    return lock


def _scan(folder: Path, wanted: set[str], found: dict[str, Location]) -> None:
    for path in sorted(folder.glob("*.safetensors")):
        useful = _useful_rows(path, wanted, found)
        if useful is not None:
            found.update(useful)
            continue
        notice(DAMAGED.format(path))
        with suppress(OSError):  # a cache that cannot be written says so when the rows are stored
            path.unlink()  # only now that it is no longer mapped, or Windows would refuse


def _useful_rows(path: Path, wanted: set[str], found: dict[str, Location]) -> dict[str, Location] | None:
    """Return the shard's rows that are wanted and not yet found, or None if the file is damaged."""
    try:
        with safe_open(path, "pt") as file:
            listing = file.metadata()["keys"]
            useful = {key: row for row, key in enumerate(listing.split()) if key in wanted and key not in found}
            if not useful:
                return {}
            rows = file.get_tensor("rows")
    except FileNotFoundError:
        return {}  # another run found it damaged first
    except (SafetensorError, KeyError, TypeError, ValueError):
        return None
    return {key: (rows, row) for key, row in useful.items()} if _checksum(listing, rows) == path.stem else None


def _store(folder: Path, keys: list[str], batches: Iterator[Tensor], label: str) -> None:
    pending: list[Tensor] = []
    stored = computed = 0
    first = next(batches)  # before the bar starts its clock
    _check_room(folder, first[0].nbytes * len(keys))
    with progress_bar(len(keys), label, show=len(keys) > len(first)) as bar:
        for batch in chain([first], batches):
            pending.append(batch)
            computed += len(batch)
            bar.update(len(batch))
            if computed - stored >= min(SHARD_ROWS, SHARD_BYTES / batch[0].nbytes) or computed == len(keys):
                listing = " ".join(keys[stored:computed])
                rows = torch.cat(pending)
                write_tensors(folder / f"{_checksum(listing, rows)}.safetensors", {"rows": rows}, {"keys": listing})
                pending = []
                stored = computed


def _checksum(listing: str, rows: Tensor) -> str:
    return digest(listing, f"{rows.dtype} {tuple(rows.shape)}", rows)


def _check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ConeSepError(
            f"The features need {needed / 1e9:.3g} GB of disk, and {folder} has {free / 1e9:.3g} GB free. "
            "Free some space, or set CONESEP_CACHE to a larger disk."
        )
