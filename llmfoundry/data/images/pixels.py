"""Decodes an image into the RGB pixels that a viewer shows, and encodes a Pillow image so that it can be stored."""

from __future__ import annotations

import io
import sys
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

from llmfoundry.utils.exceptions import BadImageError

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# Pillow's own default. It is not read from there, since programs often lift it.
MAX_PIXELS = 89_478_485
MAX_BYTES = 2**28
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
    """Returns Pillow's class for the format that these bytes start with, or None if they are no image.

    `PIL.Image.open` would warn about a large image, by a limit that is global.
    """
    import PIL.Image

    PIL.Image.init()
    openers = (PIL.Image.OPEN[name] for name in _FORMATS if name in PIL.Image.OPEN)
    return next((opener for opener, accepts in openers if accepts and accepts(content[:_HEADER_BYTES]) is True), None)


def opened(content: bytes, name: str) -> Pixels:
    """Reads the header of an image, and refuses one that is too large to decode."""
    from PIL.Image import DecompressionBombError

    if not (opener := opener_of(content)):
        raise BadImageError(name, f"is in none of the formats {', '.join(_FORMATS)}")
    try:
        image = opener(io.BytesIO(content))
    except DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:
        raise _damaged(name, error) from None
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name, f"{image.width:,} x {image.height:,}")
    return image


def decoded(content: bytes, name: str) -> Pixels:
    image = opened(content, name)
    try:
        # Decoding does not look at a PNG's checksums.
        opened(content, name).verify()
        image.load()
        return _as_viewed(image)
    except MemoryError:
        raise
    except Exception as error:
        raise _damaged(name, error) from None


def encoded(image: Pixels) -> bytes:
    """Returns the bytes of a file that shows the same as this Pillow image, which is not changed."""
    try:
        # Pillow has not decoded such an image yet, so nothing can have changed it.
        if getattr(image, "tile", None) and image.format in _FORMATS and not image.tell():
            stream = image.fp  # type: ignore[attr-defined]
            stream.seek(0)
            return stream.read()
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(IN_ROW, f"{image.width:,} x {image.height:,}")
        _as_viewed(image.copy()).save(stream := io.BytesIO(), "PNG", compress_level=1)
        return stream.getvalue()
    except (OSError, ValueError, AttributeError, SyntaxError) as error:
        raise BadImageError(IN_ROW, "is closed or damaged", str(error)) from None


def too_many_bytes(name: str) -> BadImageError:
    return BadImageError(name, f"is too large, with over {MAX_BYTES // 2**20} MiB", advice="Make it smaller.")


def _as_viewed(image: Pixels) -> Pixels:
    """Turns an image upright, and puts it on white in 8 bits of RGB. It may change the one that it is given."""
    from PIL import Image, ImageOps

    # A viewer passes over metadata that it cannot read.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        image = _in_eight_bits(image)
    profile = image.info.get("icc_profile")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = _in_srgb(image if image.mode == "CMYK" else image.convert("RGB"), profile)
    image.info.clear()
    return image


def _in_srgb(image: Pixels, profile: bytes | None) -> Pixels:
    """Applies a colour profile, unless it is damaged or for other channels. One of sRGB would only add rounding."""
    with suppress(Exception):
        if profile and (transform := _to_srgb(profile, image.mode)):
            return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(8)
def _to_srgb(profile: bytes, mode: str) -> Any:
    from PIL import ImageCms

    own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    if ImageCms.getProfileDescription(own).startswith(("sRGB", "c2", "IEC 61966-2")):
        return None
    # Threads share the transform, and its cache of the last pixel is not safe for that.
    return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE)


def _in_eight_bits(image: Pixels) -> Pixels:
    """Scales the deep greys that Pillow would clip. Numbers of 32 bits do not say what white is, so that is guessed."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, np.float32))
    brightest = float(values.max())
    if image.mode == "F" and brightest <= 1:
        white = 1.0
    elif image.mode.startswith("I;16") or brightest > 255:
        white = max(65535.0, brightest)
    else:
        white = 255.0
    greys = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    greys[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(greys)


def _too_large(name: str, size: str = "") -> BadImageError:
    return BadImageError(name, f"is too large, with over {MAX_PIXELS:,} pixels", size, "Make it smaller.")


def _damaged(name: str, error: Exception) -> BadImageError:
    return BadImageError(name, "is damaged or cut short", str(error))
