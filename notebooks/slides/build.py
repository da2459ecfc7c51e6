"""`make slides`: turn tour.md into one page that needs no network. Each heading starts a slide.

python notebooks/slides/build.py OUT.html
"""

import io
import re
import sys
from base64 import b64encode
from html import escape
from pathlib import Path

from markdown_it import MarkdownIt
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image

FOLDER = Path(__file__).parent


def image(content: bytes, kind: str, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/{kind};base64,{b64encode(content).decode()}">'


def formula(match: re.Match[str]) -> str:
    drawing = io.BytesIO()
    math_to_image(f"${match[1]}$", drawing, FontProperties(size=28, math_fontfamily="stix"), format="svg")
    return image(drawing.getvalue(), "svg+xml", match[1])


def figure(match: re.Match[str]) -> str:
    return image((FOLDER / match[2]).read_bytes(), "png", match[1])


def page() -> str:
    text = (FOLDER / "tour.md").read_text(encoding="utf-8")
    text = re.sub(r"\$\$(.+)\$\$", formula, text)
    text = re.sub(r"!\[(.*)\]\((.+)\)", figure, text)
    slides = re.split(r"(?=<h1>)", MarkdownIt().render(text))[1:]
    sections = (f'<section id="{number}">{slide}</section>' for number, slide in enumerate(slides, 1))
    return (FOLDER / "page.html").read_text(encoding="utf-8").replace("<!-- slides -->", "\n".join(sections))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(), encoding="utf-8")
