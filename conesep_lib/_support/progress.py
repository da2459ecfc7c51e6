"""Progress bars and notices that show both in a notebook and in the terminal that runs papermill."""

import io
import os
import sys
from typing import Any

from tqdm import tqdm


def progress_bar(total: int, label: str, *, done: int = 0, unit: str = "it", show: bool = True) -> tqdm:
    file = _NotebookLine() if show and _in_kernel() else sys.stderr
    return tqdm(total=total, initial=done, desc=label, unit=unit, file=file, ncols=100, mininterval=1, disable=not show)


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
    if _in_kernel():
        write_to_terminal(message + "\n")


def _in_kernel() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def write_to_terminal(text: str) -> None:
    try:
        terminal = sys.stderr.fileno()  # a kernel that captures descriptor 2 keeps the original here
    except io.UnsupportedOperation:
        terminal = 2
    os.write(terminal, text.encode())


class _NotebookLine:
    """A file for tqdm that redraws one line of a cell's output, and copies it to the terminal."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self.handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        write_to_terminal(text)
        if text.strip() and self.handle:
            self.handle.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        """Nothing is buffered."""
