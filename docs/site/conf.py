"""Sphinx's settings for `make site`. The README is the front page, and its tables give the order of the docs."""

import re
import shutil
from pathlib import Path
from typing import Any

from docutils import nodes
from PIL import Image

project = html_title = "ConeSep, the course"
extensions = ["myst_nb"]
root_doc = "README"
include_patterns = ["README.md", "docs/*.md", "notebooks/*.ipynb"]
html_theme = "furo"
html_show_copyright = False
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
mathjax4_config = {"output": {"displayOverflow": "linebreak"}}  # a formula wider than the page wraps
nb_execution_mode = "off"
nb_render_markdown_format = "myst"
nb_output_stderr = "remove"
nb_code_prompt_show, nb_code_prompt_hide = "Show the folded code", "Hide the folded code"


def add_contents(app: Any, name: str, source: list[str]) -> None:
    if name != root_doc:
        return
    numbered = sorted(path.stem for path in Path(app.srcdir).glob("notebooks/[0-9][0-9]_*.ipynb"))
    tables = "\n".join(line for line in source[0].splitlines() if line.startswith("|"))
    lessons = [f"notebooks/{lesson}" for lesson in ["tour", *numbered]]
    docs = list(dict.fromkeys(["docs/method", *re.findall(r"\]\((docs/[\w-]+)\.", tables)]))
    for caption, pages in {"Lessons": lessons, "Docs": docs}.items():
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", "", *pages, "```", ""])


def describe_figures(app: Any, page: nodes.document, name: str) -> None:
    """MyST-NB gives a notebook's figures no text for screen readers, so take it from where `show` put it in the PNG."""
    for figure in page.findall(nodes.image):
        if not figure.get("alt"):
            with Image.open(Path(app.srcdir, figure["uri"])) as image:
                figure["alt"] = image.info["Description"]


def drop_empty_boxes(app: Any, page: nodes.document, name: str) -> None:
    """A saved widget leaves an output with no text, which would be drawn as an empty box."""
    for box in list(page.findall(nodes.literal_block)):
        if not box.astext().strip():
            box.parent.remove(box)


def add_index(app: Any, error: Exception | None) -> None:
    if not error:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Any) -> None:
    app.connect("source-read", add_contents)
    app.connect("doctree-resolved", describe_figures)
    app.connect("doctree-resolved", drop_empty_boxes)
    app.connect("build-finished", add_index)
