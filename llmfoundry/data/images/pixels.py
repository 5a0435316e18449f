"""Decodes a picture into the RGB pixels that a viewer shows, and encodes a Pillow image so that it can be stored."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeGuard

from llmfoundry.utils.exceptions import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# Pillow's own default. It is not read from there, since programs often lift it.
MAX_PIXELS = 89_478_485
# Pillow reads many more, and runs Ghostscript for one of them.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
_HEADER_BYTES = 16

SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm"
IN_ROW = "in the row"
"""What messages call an image that has no file."""


def is_pillow(value: object) -> TypeGuard[Pixels]:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def opener_of(content: bytes) -> Any:
    """Returns Pillow's class for the format that these bytes start with, or None if they are no picture.

    `PIL.Image.open` would warn about a large picture, by a limit that is global.
    """
    import PIL.Image

    PIL.Image.init()
    openers = (PIL.Image.OPEN[name] for name in _FORMATS if name in PIL.Image.OPEN)
    return next((opener for opener, accepts in openers if accepts and accepts(content[:_HEADER_BYTES]) is True), None)


def opened(content: bytes, name: str) -> Pixels:
    """Reads the header of a picture, and refuses one that is too large to decode."""
    from PIL.Image import DecompressionBombError

    if not (opener := opener_of(content)):
        raise BadImageError(name, f"is in none of the formats {', '.join(_FORMATS)}")
    try:
        picture = opener(io.BytesIO(content))
    except DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:
        raise _damaged(name, error) from None
    if picture.width * picture.height > MAX_PIXELS:
        raise _too_large(name, f"{picture.width:,} x {picture.height:,}")
    return picture


def decoded(content: bytes, name: str) -> Pixels:
    picture = opened(content, name)
    try:
        # Decoding does not look at a PNG's checksums.
        opened(content, name).verify()
        picture.load()
        return _as_viewed(picture)
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged(name, error) from None


def encoded(picture: Pixels) -> bytes:
    """Returns the bytes of a file that shows the same as this Pillow image, which is not changed."""
    try:
        # Pillow has not decoded such an image yet, so nothing can have changed it.
        if getattr(picture, "tile", None) and picture.format in _FORMATS and not picture.tell():
            stream = picture.fp  # type: ignore[attr-defined]
            stream.seek(0)
            return stream.read()
        if picture.width * picture.height > MAX_PIXELS:
            raise _too_large(IN_ROW, f"{picture.width:,} x {picture.height:,}")
        _as_viewed(picture.copy()).save(stream := io.BytesIO(), "PNG", compress_level=1)
        return stream.getvalue()
    except (OSError, ValueError, AttributeError, SyntaxError) as error:
        raise BadImageError(IN_ROW, "is closed or damaged", str(error)) from None


def _as_viewed(picture: Pixels) -> Pixels:
    """Turns a picture upright, and puts it on white in 8 bits of RGB. It may change the one that it is given."""
    from PIL import Image, ImageOps

    # A viewer passes over metadata that it cannot read.
    with suppress(Exception):
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode[0] in "IF":
        picture = _in_eight_bits(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info.clear()
    return picture


def _in_eight_bits(picture: Pixels) -> Pixels:
    """Scales the deep greys that Pillow would clip. Numbers of 32 bits do not say what white is, so that is guessed."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(picture, np.float32))
    brightest = float(values.max())
    if picture.mode == "F" and brightest <= 1:
        white = 1.0
    elif picture.mode.startswith("I;16") or brightest > 255:
        white = max(65535.0, brightest)
    else:
        white = 255.0
    greys = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    greys[values == picture.info.get("transparency", np.nan)] = 255
    return Image.fromarray(greys)


def _too_large(name: str, size: str = "") -> BadImageError:
    return BadImageError(name, f"is too large, with over {MAX_PIXELS:,} pixels", size, "Make it smaller.")


def _damaged(name: str, error: Exception) -> BadImageError:
    return BadImageError(name, "is damaged or cut short", str(error))
