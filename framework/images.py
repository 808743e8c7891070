"""A request's images, held as data URLs for the backends that take them."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 << 20

_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF.{4}WEBP"}
_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")


def as_data_url(image: Any) -> str:
    """Takes a path, bytes, a data URL or a PIL image."""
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
        return base64.b64decode(image[header.end() :], validate=True)
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        raise ValueError("an image is not downloaded; pass its bytes or a file")
    try:
        if isinstance(image, str | os.PathLike):
            with Path(image).expanduser().open("rb") as file:
                return file.read(MAX_IMAGE_BYTES + 1)
        if hasattr(image, "getexif"):
            image.save(saved := io.BytesIO(), "PNG", exif=image.getexif())
            return saved.getvalue()
    except OSError as error:
        raise ValueError(f"cannot read the image {image!r:.80}: {error.strerror or error}") from None
    raise ValueError(f"an image is a path, bytes, a data URL or a PIL image, not {type(image).__name__}")


def with_image_parts(messages: Sequence[Mapping[str, Any]], parts: Sequence[Any]) -> list[Mapping[str, Any]]:
    """The conversation with `parts` before the text of its last user message."""
    result = list(messages)
    if parts:
        last = max(index for index, message in enumerate(result) if message["role"] == "user")
        result[last] = {**result[last], "content": [*parts, {"type": "text", "text": result[last]["content"]}]}
    return result
