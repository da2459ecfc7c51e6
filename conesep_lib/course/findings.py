"""Hold a lesson's sentences to its numbers, without stopping a reader who experiments."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def finding(sentence: str) -> Iterator[None]:
    """Around the assertions behind a quoted sentence. Under `make test`, which sets CONESEP_STRICT, they must hold."""
    try:
        yield
    except Exception as error:  # other settings may also remove what an assertion looks up
        if os.environ.get("CONESEP_STRICT"):
            raise AssertionError(f"The lesson says “{sentence}”, and its numbers do not.") from error
        print(f"With your settings, the text beside this cell is wrong where it says: “{sentence}”")
