"""A request's images, held as data URLs for the backends that take them."""

import base64
import io
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.contract.errors import InvalidRequestError

MAX_IMAGES = 64
MAX_IMAGE_BYTES = 32 << 20
IMAGE_PART = {"type": "image"}  # in a message, the place of one of the request's images

_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"RIFF.{4}WEBP"}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")
_DOWNLOAD_SECONDS = 30
_TAG = "<image>"  # how ms-swift marks an image's place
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
        return _download(image)
    try:
        if isinstance(image, str | os.PathLike):
            with Path(image).expanduser().open("rb") as file:
                return file.read(MAX_IMAGE_BYTES + 1)
        if hasattr(image, "getexif"):
            plain = _fit_for_png(image)
            plain.save(saved := io.BytesIO(), "PNG", exif=image.getexif(), compress_level=1)
            return saved.getvalue()
    except OSError as error:
        raise ValueError(f"cannot read the image {image!r:.80}: {error.strerror or error}") from None
    except (AssertionError, AttributeError):  # what Pillow raises
        raise ValueError("this PIL image's file was closed before it was loaded") from None
    raise ValueError(f"an image is a path, bytes, a URL or a PIL image, not {type(image).__name__}")


def _fit_for_png(image: Any) -> Any:
    if image.mode == "F":
        raise ValueError("an image of floating-point pixels has no set range; convert it to 8 bits")
    if image.mode.startswith("I"):  # a conversion to RGB would clip it to white
        return image.convert("I").convert("I;16")
    return image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")


def _download(url: str) -> bytes:
    import httpx2

    data, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
    where = re.sub(r"//[^/]*@", "//", url.partition("?")[0])[:200]  # the rest may hold a key
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=_DOWNLOAD_SECONDS) as response:
            if not response.is_success:
                raise ValueError(f"cannot download the image {where}: status {response.status_code}")
            for part in response.iter_bytes():
                data += part
                if len(data) > MAX_IMAGE_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise ValueError(f"cannot download the image {where} within {_DOWNLOAD_SECONDS} s")
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ValueError(f"cannot download the image {where}: {type(error).__name__}") from None
    return bytes(data)


def image_of(part: Any) -> Any | None:
    """The image in one of OpenAI's or transformers' content parts, `IMAGE_PART` for a bare place, or else None."""
    if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url", "input_image"):
        return None
    given = (part[name] for name in ("image_url", "image", "url", "path") if part.get(name) is not None)
    image = next(given, IMAGE_PART)
    return image.get("url", "") if isinstance(image, Mapping) and image is not IMAGE_PART else image


def gather_images(messages: Sequence[Any], listed: Sequence[Any]) -> list[Any]:
    """All of a conversation's images in order, where its parts hold some and leave places for the `listed` ones."""
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    parts = [part for content in contents if isinstance(content, list | tuple) for part in content]
    found = [image for image in map(image_of, parts) if image is not None]
    if found and (places := sum(image is IMAGE_PART for image in found)) != len(listed):
        raise ValueError(f"there are {len(listed)} images besides those in the messages, and {places} places for them")
    rest = iter(listed)
    return [*(next(rest) if image is IMAGE_PART else image for image in found), *rest]


def with_image_parts(messages: Sequence[Mapping[str, Any]], parts: Sequence[Any]) -> list[Mapping[str, Any]]:
    """The conversation with `parts` in the places left for them, or else before the text of its last user message."""
    result, rest = list(messages), iter(parts)
    if not parts:
        return result
    if all(isinstance(message["content"], str) for message in result):
        if (tags := sum(message["content"].count(_TAG) for message in result)) == len(parts):
            result = [{**message, "content": _tags_as_places(message["content"])} for message in result]
        elif tags:
            raise InvalidRequestError(
                f"there are {len(parts)} images, but the messages have {_TAG} {tags} times; "
                "to keep it as text, place the images with content parts"
            )
        else:
            last = max(index for index, message in enumerate(result) if message["role"] == "user")
            text = {"type": "text", "text": result[last]["content"]}
            result[last] = {**result[last], "content": [*[IMAGE_PART] * len(parts), text]}
    for index, message in enumerate(result):
        if not isinstance(content := message["content"], str):
            result[index] = {**message, "content": [next(rest) if part == IMAGE_PART else part for part in content]}
    return result


def _tags_as_places(text: str) -> str | list[dict[str, str]]:
    pieces = filter(None, re.split(f"({_TAG})", text))
    return [IMAGE_PART if each == _TAG else {"type": "text", "text": each} for each in pieces] if _TAG in text else text
