"""Which device trains, at what precision and on how many threads, and what to say when it runs out of memory."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from conesep_lib.errors import ConeSepError

Result = TypeVar("Result")

ASSUMED_FREE = 8e9  # bytes, on a device that cannot say
AT_IMPORT = torch.get_num_threads()
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Both of torch's pools start with a thread for each core, but on a Mac one leaves out the slow cores.
LOWERED_BEFORE = sys.platform != "darwin" and min(torch.get_num_interop_threads(), _CORES) > AT_IMPORT


def choose_device(name: str) -> torch.device:
    """Return the device of this name, which must be there. "auto" takes CUDA, then Apple's MPS, then the CPU."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise ConeSepError(
            f"device: {name!r} was asked for, but PyTorch sees {gpus} CUDA GPUs. Use -p device auto or cpu."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConeSepError("device: 'mps' was asked for, but PyTorch has no MPS here. Use -p device auto or cpu.")
    return device


def device_setter(device: torch.device) -> Callable[[], None]:
    """Return a function that makes `device` the current GPU of a new thread, which would otherwise use the first."""
    if device.type != "cuda":
        return lambda: None
    return partial(torch.cuda.set_device, torch.cuda.current_device() if device.index is None else device.index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"the GPU {torch.cuda.get_device_name(device)}"
    return "Apple's GPU (MPS)" if device.type == "mps" else "the CPU"


def has_fast_bf16(device: torch.device) -> bool:
    """Say whether the hardware multiplies in bf16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # torch answers for the current GPU
            return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older versions of torch cannot say
    return device.type == "cpu" and capabilities.get("avx512_bf16", False)


def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision == "auto":
        return device.type == "cuda" and has_fast_bf16(device)
    return precision == "bf16"


def free_memory(device: torch.device) -> float:
    """Return the free bytes of the device, with those that torch holds in reserve."""
    if device.type != "cuda":
        return ASSUMED_FREE
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without waiting for a CUDA GPU. MPS must wait, or it may read a tensor that has been freed."""
    return values.to(device, non_blocking=device.type == "cuda")


@contextmanager
def explaining_memory(batch_size: int = 0) -> Iterator[None]:
    """Turn a lack of memory into advice. Give the `batch_size` where a smaller one would help."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError) as error:
        if not batch_size:
            raise ConeSepError(
                "The machine ran out of memory while reading the data. Close other programs, or use fewer rows, "
                "smaller images or a smaller backbone."
            ) from error
        raise ConeSepError(
            f"The device ran out of memory. Lower batch_size, now {batch_size} "
            f"(-p batch_size {max(2, batch_size // 2)}), close other programs, "
            "or share each batch among several GPUs with torchrun (docs/speed.md)."
        ) from error


def _set_by_user() -> bool:
    named = any(name in os.environ for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    return named or LOWERED_BEFORE or torch.get_num_threads() != AT_IMPORT


@contextmanager
def one_thread(wanted: bool = True) -> Iterator[int]:
    """Run torch on one thread, unless the user has chosen a number. Yield how many such threads there is room for.

    torch's threads spin while they wait for each other, so when another program holds a core, a step of many small
    operations takes tens of times as long. A small model gains little from them, and batches can run on plain threads.
    """
    if not wanted or _set_by_user():
        yield 1
        return
    torch.set_num_threads(1)
    try:
        yield AT_IMPORT
    finally:
        torch.set_num_threads(AT_IMPORT)


def side_by_side(work: Callable[[Any], Result], items: Iterable[Any], workers: int) -> Iterator[Result]:
    """Do what `map` does, but on plain threads, and only a little ahead of the reader."""
    waiting: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
