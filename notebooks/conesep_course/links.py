"""Links for lessons that papermill runs. Its output may lie anywhere, so they start from the working folder."""

import os
from pathlib import Path

from IPython.display import Markdown, display


def show_links(*pages: str) -> None:
    """To the tour, every lesson and these pages of the docs. Nothing is shown where the course is not at hand."""
    folder = next(
        (path.parent for pattern in ("", "*/") for path in sorted(Path().glob(f"{pattern}04_train.ipynb"))), None
    )
    if folder is None:
        return
    docs = next((place for place in (folder / "docs", folder / ".." / "docs") if place.is_dir()), folder)
    notebooks = [*folder.glob("tour.ipynb"), *sorted(folder.glob("[0-9][0-9]_*.ipynb"))]
    lessons = [_link(path.stem.partition("_")[0], path) for path in notebooks]
    found = [_link(f"docs/{page}.md", docs / f"{page}.md") for page in pages if (docs / f"{page}.md").exists()]
    display(Markdown(f"Lessons: {' · '.join(lessons)}" + f". Pages: {' · '.join(found)}" * bool(found)))


def _link(label: str, path: Path) -> str:
    return f"[{label}](<{os.path.normpath(path).replace(os.sep, '/')}>)"
