"""Where a request's images stand in its messages."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from framework.contract.errors import InvalidRequestError
from framework.contract.ms_swift import IMAGE_TAG

IMAGE_PART = {"type": "image"}  # in a message, the place of one of the request's images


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
        if (tags := sum(message["content"].count(IMAGE_TAG) for message in result)) == len(parts):
            result = [{**message, "content": _tags_as_places(message["content"])} for message in result]
        elif tags:
            raise InvalidRequestError(
                f"there are {len(parts)} images, but the messages have {IMAGE_TAG} {tags} times; "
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
    pieces = filter(None, re.split(f"({IMAGE_TAG})", text))
    return (
        [IMAGE_PART if each == IMAGE_TAG else {"type": "text", "text": each} for each in pieces]
        if IMAGE_TAG in text
        else text
    )
