"""The one look of every figure, and how a figure reaches the notebook and figures/."""

import io
import os
import warnings
from base64 import b64encode
from html import escape
from pathlib import Path

import matplotlib
from cycler import cycler
from IPython.display import DisplayHandle, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text

# Okabe and Ito's colour-blind-safe palette. These four mean a kind of noise, and nothing else.
KIND_COLOURS = {"clean": "#009E73", "reference": "#56B4E9", "text": "#D55E00", "target": "#CC79A7"}
KIND_COLOURS |= {  # the realistic kinds take the colour of a part that they spoil
    "wrong_word": KIND_COLOURS["text"],
    "vague_text": KIND_COLOURS["text"],
    "near_target": KIND_COLOURS["target"],
    "reversed": KIND_COLOURS["reference"],
    "several": KIND_COLOURS["reference"],
}
KIND_LABELS = {"clean": "clean", "reference": "wrong reference", "text": "wrong text", "target": "wrong target"}
KIND_LABELS |= {"wrong_word": "one wrong word", "vague_text": "says nothing", "near_target": "a near neighbour"}
KIND_LABELS |= {"reversed": "reversed", "several": "several parts wrong"}
BLUE = "#0072B2"  # this and the next three are for everything else
AMBER = "#E69F00"
INK = "#222222"
GREY = "#8C8C8C"
WIDTH = 9.0  # inches

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=[BLUE, AMBER, INK, GREY]),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "figure.titlesize": 12,
        "figure.titleweight": "bold",
        "font.size": 10,
        "image.cmap": "cividis",
        "legend.fontsize": 9,
        "legend.frameon": False,
        "lines.linewidth": 2,
    }
)


def panels(title: str, columns: int = 1, rows: int = 1, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    """Return a figure whose title states its finding, and its axes row by row."""
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(title, wrap=True)
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def as_png(figure: Figure, dpi: int = 90, description: str | None = None) -> bytes:
    buffer = io.BytesIO()
    metadata = {"Software": None, "Description": description}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `outputs` spells such texts out
        figure.savefig(buffer, format="png", dpi=dpi, facecolor="white", metadata=metadata)
    return buffer.getvalue()


def described(figure: Figure) -> str:
    """Describe a figure for a screen reader, by its title and then those of its panels."""
    titles = [figure.get_suptitle(), *(axes.get_title(side) for axes in figure.axes for side in ("left", "center"))]
    return ". ".join(" ".join(title.split()).rstrip(".") for title in dict.fromkeys(titles) if title) + "."


def outputs(figure: Figure, name: str) -> dict[str, object]:
    """Return the figure by MIME type. Texts that its font cannot draw stand under it, for the browser to draw."""
    png = as_png(figure, description=described(figure))  # the website reads it from there
    known = get_font(findfont(FontProperties())).get_charmap()
    texts = dict.fromkeys(text.get_text().replace("\n", " ") for text in figure.findobj(Text))
    bundle: dict[str, object] = {"image/png": png, "text/plain": f"<figure {name}>"}
    undrawn = [text for text in texts if any(ord(sign) not in known for sign in text)]
    if undrawn:
        listed = "".join(f'<li dir="auto">{escape(text)}</li>' for text in undrawn)
        image = f'<img alt="{escape(described(figure))}" src="data:image/png;base64,{b64encode(png).decode()}">'
        bundle["text/html"] = f'{image}<div class="mathjax_ignore">The texts with boxes read:<ol>{listed}</ol></div>'
    return bundle


def show(figure: Figure, name: str, handle: DisplayHandle | None = None) -> None:
    """Display a figure, through a `handle` if it is to be redrawn. Under `make figures`, also write NAME.png."""
    folder = os.environ.get("CONESEP_FIGURES")
    if folder:
        Path(folder, f"{name}.png").write_bytes(as_png(figure, dpi=140))
    send = handle.display if handle else display
    send(outputs(figure, name), metadata={"image/png": {"alt": described(figure)}}, raw=True)
