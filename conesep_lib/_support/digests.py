"""Short digests of data, which tell a cache or a run folder that something has changed, and seeds made from them."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor


def digest(*parts: str | bytes | Tensor) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            data = memoryview(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    return digest(*(weights[name] for name in sorted(weights)))


def derived_seed(*parts: object) -> int:
    """Make the seed of one stream of random numbers from its purpose, so that resuming needs no generator's state."""
    return int(digest(repr(parts))[:15], 16)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, the CPU's and the device's, and afterwards put them back as they were."""
    kind = device.type if device else "cpu"
    on_gpu = kind == "cuda" or (kind == "mps" and torch.backends.mps.is_built())
    with torch.random.fork_rng([device], device_type=kind) if on_gpu else torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every GPU
        if on_gpu:
            getattr(torch, kind).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
