"""Where a request's images stand among its tokens, for a model that runs in this process."""

import hashlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from framework.contract.errors import InferError, InvalidRequestError, one_line
from framework.pipeline.vision.pixels import decode_image

_KEPT_EXPANSIONS = 1024
_MOST_ASPECT = 200  # a processor scales the short side up, so a thin image could grow to gigabytes
_ABOUT_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class PromptImage(NamedTuple):
    """It holds no pixels, since it may wait in a queue."""

    data_url: str
    digest: bytes  # of its pixels
    positions: Sequence[int]  # of the tokens that its features replace


class _Expansion(NamedTuple):
    digest: bytes
    ids: list[int]  # what the model's processor makes of the image's placeholder


class ImagePrompts:
    def __init__(self, processor: Any | InferError, image_token_id: int) -> None:
        """With an error for a processor, the model takes text alone, and that error says why."""
        self.image_token_id = image_token_id
        self._processor: Any = processor
        self._lock = threading.Lock()  # a processor's tokenizer keeps the settings of its last call
        self._expansions: OrderedDict[bytes, _Expansion] = OrderedDict()

    def expand(
        self, prompt: str | list[int], images: Sequence[str], encode: Callable[[str], list[int]], salt: str | None
    ) -> tuple[list[int], tuple[PromptImage, ...]]:
        """The prompt has one placeholder for each image. Ids may also be those that an earlier response reported."""
        expansions = [self._expansion(image, salt) for image in images]
        counts = [each.ids.count(self.image_token_id) for each in expansions]
        mark, tokenizer = str(self._processor.image_token), self._processor.tokenizer
        if isinstance(prompt, str):
            texts = [tokenizer.decode(each.ids, clean_up_tokenization_spaces=False) for each in expansions]
            ids = encode("".join(_between(prompt.split(mark), texts, mark)))
        elif prompt.count(self.image_token_id) == sum(counts):
            ids = prompt
        else:
            pieces = _between(_split(prompt, tokenizer.convert_tokens_to_ids(mark)), [e.ids for e in expansions], mark)
            ids = [token for piece in pieces for token in piece]
        positions = [position for position, token in enumerate(ids) if token == self.image_token_id]
        if len(positions) != sum(counts):
            raise InvalidRequestError(f"the prompt has {len(positions)} image tokens, and its images {sum(counts)}")
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return ids, tuple(
            PromptImage(image, expansion.digest, positions[start:end])
            for image, expansion, (start, end) in zip(images, expansions, edges, strict=True)
        )

    def tensors(self, images: Sequence[PromptImage]) -> dict[str, Any]:
        """What the model's vision tower takes."""
        inputs = self._process([decode_image(image.data_url) for image in images])
        return {name: tensor for name, tensor in inputs.items() if name not in _ABOUT_TOKENS}

    def _expansion(self, data_url: str, salt: str | None) -> _Expansion:
        if isinstance(self._processor, InferError):
            raise type(self._processor)(str(self._processor))
        key = hashlib.sha256(f"{salt!a}{data_url}".encode()).digest()  # a hit is quicker, which others could time
        if (expansion := self._expansions.get(key)) is None:
            image = decode_image(data_url)
            digest = hashlib.sha256(f"{image.size}".encode() + image.tobytes()).digest()
            expansion = _Expansion(digest, self._process([image])["input_ids"][0].tolist())
            with self._lock:
                self._expansions[key] = expansion
                if len(self._expansions) > _KEPT_EXPANSIONS:
                    self._expansions.popitem(last=False)
        return expansion

    def _process(self, images: list[Any]) -> Any:
        if any(max(image.size) > _MOST_ASPECT * min(image.size) for image in images):
            raise InvalidRequestError(f"an image's sides may differ by a factor of {_MOST_ASPECT} at most")
        try:
            with self._lock:
                text = str(self._processor.image_token) * len(images)
                return self._processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt")
        except Exception as error:
            raise InvalidRequestError(f"the model's processor refused an image: {one_line(error)}") from error


def _between(parts: Sequence[Any], fillers: Sequence[Any], mark: str) -> list[Any]:
    if len(parts) - 1 != len(fillers):
        raise InvalidRequestError(f"there are {len(fillers)} images, but the prompt has {mark} {len(parts) - 1} times")
    return [parts[0], *itertools.chain.from_iterable(zip(fillers, parts[1:], strict=True))]


def _split(ids: list[int], mark: int) -> list[list[int]]:
    edges = [-1, *(position for position, token in enumerate(ids) if token == mark), len(ids)]
    return [ids[start + 1 : end] for start, end in itertools.pairwise(edges)]
