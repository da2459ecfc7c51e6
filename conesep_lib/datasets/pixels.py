"""From an image file to the square of RGB pixels that a person would see."""

import io
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

MAX_PIXELS = 160_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "HEIF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def open_picture(path: Path, size: int | None = None) -> Image.Image:
    """Upright, in RGB and on white. With `size`, a large JPEG is decoded at a fraction of its cost."""
    with Image.open(path, formats=_formats()) as file:
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size:
            scale = size / max(file.size)
            file.draft(None, (max(1, int(file.width * scale)), max(1, int(file.height * scale))))
        return as_seen(file)


def usual_suffix(content: bytes) -> str:
    """For an image that comes without a name, such as ".png"."""
    try:
        return f".{Image.open(io.BytesIO(content), formats=_formats()).format}".lower()
    except Exception:  # the check of the images names the fault
        return ""


@cache
def _formats() -> tuple[str, ...]:
    from pillow_heif import register_heif_opener  # here, so that training on embeddings does without it

    register_heif_opener()
    return FORMATS


def as_seen(picture: Image.Image) -> Image.Image:
    return _as_rgb(ImageOps.exif_transpose(picture))


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("floating-point pixels have no fixed white; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # 16 or 32 bits of grey, which Pillow would clip to white
        grey = np.asarray(picture)
        if grey.min() < 0 or grey.max() >= 2**16:
            raise ValueError("32-bit pixels have no fixed white; save it with 8 or 16 bits")
        in_bytes = picture.mode == "I" and grey.max() < 256  # 32 bits, of which 8 are used
        picture = Image.fromarray((grey if in_bytes else grey >> 8).astype(np.uint8))
    if picture.mode == "CMYK" and (embedded := picture.info.get("icc_profile")):
        profile, srgb = ImageCms.ImageCmsProfile(io.BytesIO(embedded)), ImageCms.createProfile("sRGB")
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
