"""Encodes images beside the engine's thread, so that other requests go on meanwhile."""

import itertools
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future

import torch

from framework import EngineError, InferError
from framework.backend import Background, Generation, ImagePrompts, PromptImage, engine_error
from framework_native.vision.placing import Features, ImageRows, place
from framework_native.vision.tower import Tower

_CACHE_BYTES = 512 << 20


class ImageEncoder:
    """Only its own thread touches the tower and the cache."""

    def __init__(self, tower: Tower, prompts: ImagePrompts, image_span: int) -> None:
        self.tower = tower
        self._prompts = prompts
        self._image_span = image_span
        self._cache: OrderedDict[tuple[str | None, bytes], Features] = OrderedDict()
        self._thread = Background("framework-images")

    def start(self, generation: Generation) -> Future[ImageRows]:
        """If an image cannot be encoded, its request fails."""
        return self._thread.submit(lambda: self._encode(generation))

    def update(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.forget()
        self._thread.submit(lambda: self.tower.update(tensors)).result()

    def forget(self) -> None:
        self._thread.submit(self._cache.clear)

    def close(self) -> None:
        """Waits for the image under way, since torch must not be running when Python exits."""
        self._thread.submit(self._cache.clear).result()

    def _encode(self, generation: Generation) -> ImageRows:
        try:
            wanted = itertools.takewhile(lambda _: not generation.done, generation.request.images)
            salt = generation.request.cache_salt
            return place([(image.positions, self._features(image, salt)) for image in wanted], self._image_span)
        except Exception as error:  # out of memory, say
            generation.fail(error if isinstance(error, InferError) else engine_error("the vision tower failed", error))
            return ImageRows()

    def _features(self, image: PromptImage, cache_salt: str | None) -> Features:
        """Each image alone, so that its features do not depend on its company."""
        features = self._cache.pop((cache_salt, image.digest), None)
        if features is None:
            features = self.tower.features(self._prompts.tensors([image]))
        if len(features.vectors) != len(image.positions):
            raise EngineError(f"an image has {len(features.vectors)} features, but {len(image.positions)} tokens")
        self._cache[cache_salt, image.digest] = features
        while sum(each.vectors.nbytes for each in self._cache.values()) > _CACHE_BYTES:
            self._cache.popitem(last=False)
        return features
