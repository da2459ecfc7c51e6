"""Links for lessons that papermill runs. Its output may lie anywhere, so they start from the working folder."""

import os
from pathlib import Path

from IPython.display import Markdown, display


def show_links(*pages: str) -> None:
    """Link to the tour, every lesson and these pages of the docs. Nothing is shown where the course is not at hand."""
    copies = [*Path().glob("04_train.ipynb"), *sorted(Path().glob("*/04_train.ipynb"))]
    if not copies:
        return
    folder = copies[0].parent
    docs = folder / "docs" if (folder / "docs").is_dir() else folder / ".." / "docs"
    notebooks = [*folder.glob("tour.ipynb"), *sorted(folder.glob("[0-9][0-9]_*.ipynb"))]
    text = "Lessons: " + " · ".join(_link(path.stem.partition("_")[0], path) for path in notebooks)
    found = [_link(f"docs/{page}.md", docs / f"{page}.md") for page in pages if (docs / f"{page}.md").exists()]
    display(Markdown(f"{text}. Pages: {' · '.join(found)}" if found else text))


def _link(label: str, path: Path) -> str:
    return f"[{label}](<{os.path.normpath(path).replace(os.sep, '/')}>)"
