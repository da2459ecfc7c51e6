"""From an image file to the square of RGB pixels that a person would see."""

import io
import re
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 160_000_000
# A file's content decides its format, and its ending only says that it is an image.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # by Pillow's names; HEIF needs an extra
SUFFIXES = {f".{name.lower()}" for name in (*FORMATS, "JPG", "JFIF", "TIF", "HEIC", "HEIF")}
HEIC_START = re.compile(rb"....ftyp(....)*he[iv][cxms]", re.DOTALL)


def open_picture(path: Path, size: int | None = None) -> Image.Image:
    """Read an image as `as_seen` gives it. With `size`, a large JPEG is decoded at a fraction of its cost."""
    with path.open("rb") as file, _identified(file) as picture:
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size:
            scale = size / max(picture.size)
            picture.draft(None, (max(1, int(picture.width * scale)), max(1, int(picture.height * scale))))
        return as_seen(picture)


def usual_suffix(content: bytes) -> str:
    """Find an ending, such as ".png", for an image that comes without a name."""
    try:
        return f".{_identified(io.BytesIO(content)).format}".lower()
    except Exception:  # the check of the images names the fault
        return ""


def _identified(file: IO[bytes]) -> Image.Image:
    """HEIF is opened by its own class, since registering it would change Pillow for the whole process."""
    if not HEIC_START.match(file.read(64)):
        return Image.open(file, formats=FORMATS)
    from pillow_heif import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)


def as_seen(picture: Image.Image) -> Image.Image:
    """Return the picture upright, in RGB and on white."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F":
        raise ValueError("floating-point pixels have no fixed white; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # 16 or 32 bits of grey, which Pillow would clip to white
        grey = np.asarray(picture)
        if grey.min() < 0 or grey.max() >= 2**16:
            raise ValueError("32-bit pixels have no fixed white; save it with 8 or 16 bits")
        in_bytes = picture.mode == "I" and grey.max() < 256  # 32 bits, of which 8 are used
        picture = Image.fromarray((grey if in_bytes else grey >> 8).astype(np.uint8))
    if picture.mode == "CMYK" and picture.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(picture.info["icc_profile"]))
        srgb = ImageCms.createProfile("sRGB")
        if profile.profile.xcolor_space == "CMYK":  # some programs leave the profile of the RGB original
            picture = ImageCms.profileToProfile(picture, profile, srgb, outputMode="RGB") or picture
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def square_pixels(picture: Image.Image, size: int, max_aspect: float = 1.0) -> np.ndarray:
    """Pad with white to an aspect ratio of at most `max_aspect`, and keep the centre: [size, size, 3] uint8.

    At the default of 1, nothing is cropped.
    """
    scale = size / max(min(picture.size), max(picture.size) / max_aspect)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    square = Image.new("RGB", (size, size), "white")
    resized = picture.resize((width, height), Image.Resampling.BICUBIC)
    square.paste(resized, ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)
