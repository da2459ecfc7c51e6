"""When each module was last imported. A file that was saved later may no longer hold the code that runs."""

import sys
import time
from typing import Any

IMPORTED_AT = dict.fromkeys(sys.modules, time.time())


class _Clock:
    """Python asks it about every import. It notes the time, and leaves the finding to the others."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        IMPORTED_AT[name] = time.time()


def install() -> None:
    sys.meta_path.insert(0, _Clock())
