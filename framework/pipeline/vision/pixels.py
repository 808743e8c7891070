"""From an image's bytes to upright RGB pixels."""

import base64
import importlib.util
import io
from typing import TYPE_CHECKING

from framework.contract.errors import InvalidRequestError, missing_extra, one_line
from framework.contract.image_data import as_data_url, in_8_bits

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_ORIENTATION = 0x0112


def has_pillow() -> bool:
    return importlib.util.find_spec("PIL") is not None


def decode_image(data_url: str) -> "Image":
    """Turned as its EXIF says, with white behind what is transparent. Of an animation, the first frame."""
    if not has_pillow():
        raise missing_extra("reading images", "images")
    from PIL import Image, ImageOps

    image = _open(data_url)
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = in_8_bits(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return Image.frombytes("RGB", image.size, image.convert("RGB").tobytes())  # and none of its metadata
    except InvalidRequestError:
        raise
    except Exception as error:  # each decoder fails in its own way
        raise InvalidRequestError(f"an image is damaged: {one_line(error)}") from None


def upright(data_url: str) -> str:
    """For a server, which might ignore an image's orientation, transparency or depth. Any other is left as it is."""
    if not has_pillow():
        return data_url
    try:
        image = _open(data_url)
        is_plain = image.getexif().get(_ORIENTATION, 1) == 1 and not image.has_transparency_data
    except (ValueError, OSError):  # the server has the last word on what it can read
        return data_url
    return data_url if is_plain and not image.mode.startswith("I") else as_data_url(decode_image(data_url))


def _open(data_url: str) -> "Image":
    from PIL import Image

    too_large = InvalidRequestError(f"an image may have at most {MAX_IMAGE_PIXELS:,} pixels")
    try:
        image = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:
        raise InvalidRequestError("an image is damaged: its header cannot be read") from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise too_large
    return image
