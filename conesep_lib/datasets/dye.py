"""Turn a grey 28 px garment into a dyed, patterned 64 px image on white."""

import colorsys
from typing import NamedTuple

import numpy as np
from PIL import Image

SIZE = 64
COLOURS = {  # hue in degrees, saturation, value
    "red": (0, 0.88, 0.85),
    "orange": (28, 0.90, 0.98),
    "yellow": (53, 0.88, 0.95),
    "green": (120, 0.75, 0.62),
    "teal": (180, 0.85, 0.62),
    "blue": (222, 0.85, 0.85),
    "purple": (278, 0.72, 0.65),
    "pink": (330, 0.48, 0.98),
    "brown": (24, 0.72, 0.48),
    "grey": (0, 0.0, 0.58),
    "black": (0, 0.0, 0.16),
}
PATTERNS = ("plain", "horizontal stripes", "vertical stripes", "dots", "checks")


class Dye(NamedTuple):
    colour: str
    pattern: str
    hue_shift: float  # degrees
    period: float  # pixels
    phase: tuple[float, float]  # down and across, in periods


def dye_garment(garment: np.ndarray, dye: Dye) -> Image.Image:
    """`garment` is [28, 28] uint8, bright on black. Its folds and seams survive as shading."""
    enlarged = Image.fromarray(garment).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    grey = np.asarray(enlarged, dtype=np.float32)[..., None]  # [64, 64, 1]
    cover = np.clip((grey - 15) / 50, 0, 1)
    shading = np.clip(0.55 + 0.45 * grey / np.median(garment[garment > 10]), 0, 1.1)

    hue, saturation, value = COLOURS[dye.colour]
    base = np.array(colorsys.hsv_to_rgb((hue + dye.hue_shift) / 360 % 1, saturation, value))
    cloth = np.where(_motif(dye)[..., None], 0.25 * base + 0.75, base) * shading  # [64, 64, 3]
    return Image.fromarray((255 * np.clip(cover * cloth + 1 - cover, 0, 1)).round().astype(np.uint8))


def _motif(dye: Dye) -> np.ndarray:
    """Where the pattern lightens the cloth: [64, 64] bool."""
    rows, columns = np.indices((SIZE, SIZE)) / dye.period
    down, across = (rows + dye.phase[0]) % 1, (columns + dye.phase[1]) % 1
    match dye.pattern:
        case "horizontal stripes":
            return down < 0.35
        case "vertical stripes":
            return across < 0.35
        case "dots":
            return np.hypot(down - 0.5, across - 0.5) < 0.25
        case "checks":
            return (down < 0.5) ^ (across < 0.5)
    return np.zeros((SIZE, SIZE), dtype=bool)
