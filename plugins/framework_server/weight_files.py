"""Weights that a client uploads or names. They are read here, as safetensors only: a loader given a client's folder
would follow its configs to pickles, code, the hub and other folders."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from framework import InvalidRequestError
from framework.backend import one_line
from framework_server.failures import HttpError
from framework_server.receiving import body_parts, media_type

_INDEX = "model.safetensors.index.json"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_WRITE_BYTES = 4 << 20


def is_upload(request: Request) -> bool:
    return media_type(request) == "application/octet-stream"


@contextlib.asynccontextmanager
async def uploaded(request: Request) -> AsyncIterator[Path]:
    """The whole body in a temporary file, so that the engine sees nothing of an upload that is cut."""
    room = shutil.disk_usage(tempfile.gettempdir()).free // 2
    too_large = HttpError(413, f"the upload is above {room} bytes, which is half the free space in the server's TMPDIR")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and (len(length) > 20 or int(length) > room):
        raise too_large
    with tempfile.NamedTemporaryFile(prefix="framework-upload-", suffix=".safetensors") as file:
        held = bytearray()
        async for part in body_parts(request):
            held += part
            if file.tell() + len(held) > room:
                raise too_large
            if len(held) >= _WRITE_BYTES:
                await run_in_threadpool(file.write, held)
                held.clear()
        file.write(held)
        file.flush()
        yield Path(file.name)


def checkpoint_files(path: str, allowed: Sequence[Path]) -> list[Path]:
    """`path` is one safetensors file, or a folder that `save_pretrained` wrote."""
    if (found := _inside(path, allowed)).is_file():
        return [found]
    names = ["model.safetensors"]
    if not (found / names[0]).exists() and (found / _INDEX).exists():
        try:
            names = sorted(set(json.loads(_inside(found / _INDEX, allowed).read_bytes())["weight_map"].values()))
            return [_inside(found / name, allowed) for name in names]
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError, UnicodeDecodeError, RecursionError, OSError):
            raise InvalidRequestError(f"{_INDEX} is damaged") from None
    return [_inside(found / names[0], allowed)]


def adapter_folder(path: str, allowed: Sequence[Path]) -> Path:
    folder = _inside(path, allowed)
    for name in _ADAPTER_FILES:
        _inside(folder / name, allowed)
    if os.path.lexists(folder / "adapter_model.bin"):  # which an engine would compare with the other
        raise InvalidRequestError("this server reads no pickles; move adapter_model.bin out of the adapter's folder")
    return folder


def _inside(path: str | Path, allowed: Sequence[Path]) -> Path:
    """A relative path starts at the first folder. What is missing and what is outside get the same answer."""
    if not allowed:
        raise HttpError(403, "this server reads weights by their path only with --weights-dir; upload them")
    with contextlib.suppress(OSError, ValueError):
        found = Path(os.path.realpath(allowed[0] / path, strict=True))
        if any(found.is_relative_to(each) for each in allowed) and (found.is_file() or found.is_dir()):
            return found
    raise InvalidRequestError(f"there is no {str(path)!r:.300} within the server's --weights-dir")


def read_tensors(files: Sequence[Path]) -> dict[str, Any]:
    """They are mapped from the files, and take no memory of their own."""
    tensors: dict[str, Any] = {}
    for file in files:
        with _opened(file) as opened:
            names = opened.keys()
            if twice := tensors.keys() & names:
                raise InvalidRequestError(f"{min(twice)!r:.200} is in two of the files")
            tensors |= {name: opened.get_tensor(name) for name in names}
    return tensors


def read_metadata(file: Path) -> dict[str, str]:
    with _opened(file) as opened:
        return dict(opened.metadata() or {})


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise InvalidRequestError(f"the weights are not a whole safetensors file ({one_line(error)})") from None
