"""Weights as one safetensors file, for a server on another machine."""

import contextlib
import hashlib
import io
import json
import math
import os
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from framework import InvalidRequestError, LoadError, UnsupportedError
from framework.backend import lazy_weights, one_line

_PART_BYTES = 1 << 20
_DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL", "uint8": "U8"}
_DTYPES |= {f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)}


class Upload:
    """A request's body that can be sent any number of times."""

    def __init__(self, file: io.BufferedRandom) -> None:
        self._file = file
        size = os.fstat(file.fileno()).st_size
        self.headers = {"content-type": "application/octet-stream", "content-length": str(size)}

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()[:32]

    async def parts(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while part := self._file.read(_PART_BYTES):
            yield part


@contextlib.contextmanager
def staged(weights: Any, metadata: Mapping[str, str] | None = None) -> Iterator[Upload]:
    """Reads each tensor once and in order, as a sharded model needs, however many servers and retries follow.

    safetensors' own writer would need them all in memory at once.
    """
    import torch

    if not (lazy := lazy_weights(weights)):
        raise InvalidRequestError("the new weights are empty")
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for each in sorted(lazy, key=lambda each: -each.dtype.itemsize):  # which keeps every tensor aligned
        if (dtype := _DTYPES.get(str(each.dtype).removeprefix("torch."))) is None:
            raise UnsupportedError(f"{each.name} cannot be uploaded as {each.dtype}")
        if each.name in header:
            raise InvalidRequestError(f"{each.name} is given twice")
        start, end = end, end + math.prod(each.shape) * each.dtype.itemsize
        header[each.name] = {"dtype": dtype, "shape": each.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with tempfile.TemporaryFile() as file:
        try:
            data_start = file.write(len(text).to_bytes(8, "little") + text)
            for each in lazy:
                file.seek(data_start + header[each.name]["data_offsets"][0])
                file.write(each.read().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
        except OSError as error:
            where = f"an upload is staged in {tempfile.gettempdir()}"
            raise LoadError(f"{where}, which failed ({one_line(error)}); point TMPDIR at another disk") from error
        yield Upload(file)
