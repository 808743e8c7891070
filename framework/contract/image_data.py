"""A request's images, held as data URLs for the backends that take them."""

import base64
import io
import os
import re
import time
from pathlib import Path
from typing import Any

from framework.contract.download import download
from framework.contract.errors import InvalidRequestError

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 << 20

_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF.{4}WEBP"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_DOWNLOAD_SECONDS = 30
_DATA_URL = re.compile(r"data:[\w.+/-]*;base64,")


def as_data_url(image: Any) -> str:
    """Takes a path, bytes, a data URL, an http(s) URL or a PIL image."""
    data = _bytes_of(image)
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"an image may have at most {MAX_IMAGE_BYTES >> 20} MiB")
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    raise ValueError("this is not a PNG, JPEG, GIF or WebP image")


def _bytes_of(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str) and (header := _DATA_URL.match(image)):
        return base64.b64decode("".join(image[header.end() :].split()), validate=True)
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        deadline = time.monotonic() + _DOWNLOAD_SECONDS
        return download(image, max_bytes=MAX_IMAGE_BYTES, deadline=deadline, max_redirects=20, decompress=True)
    try:
        if isinstance(image, str | os.PathLike):
            with Path(image).expanduser().open("rb") as file:
                return file.read(MAX_IMAGE_BYTES + 1)
        if hasattr(image, "getexif"):
            plain = _fit_for_png(image)
            plain.save(saved := io.BytesIO(), "PNG", exif=image.getexif(), compress_level=1)
            return saved.getvalue()
    except OSError as error:
        shown = repr(image)
        shown = shown if len(shown) <= 120 else f"{shown[:40]}...{shown[-77:]}"  # a path's end says the most
        raise ValueError(f"cannot read the image {shown}: {error.strerror or error}") from None
    except (AssertionError, AttributeError):  # what Pillow raises
        raise ValueError("this PIL image's file was closed before it was loaded") from None
    raise ValueError(f"an image is a path, bytes, a URL or a PIL image, not {type(image).__name__}")


def in_8_bits(image: Any) -> Any:
    """A PIL image of integers. Its mode does not tell their range, so their values must."""
    image = image.convert("I")
    lowest, highest = image.getextrema()
    if lowest < 0 or highest > 0xFFFF or 0xFF < highest <= 0xFFF:  # 10 or 12 bits, or else 16 that are all but black
        raise InvalidRequestError(
            f"an image's pixels run from {lowest} to {highest}, of no known range; convert it to 8 bits"
        )
    return (image if highest <= 0xFF else image.point(lambda value: value / 257)).convert("L")


def _fit_for_png(image: Any) -> Any:
    if image.mode == "F":
        raise ValueError("an image of floating-point pixels has no set range; convert it to 8 bits")
    if image.mode.startswith("I"):
        return in_8_bits(image)
    return image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
