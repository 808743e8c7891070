"""Which GGUF files a name means: a file, `folder`, `owner/name/file.gguf`, or either of those two with `:Q4_K_M`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from framework.contract.errors import InvalidRequestError, LoadError
from framework.pipeline.loading.files import HUB_ID, ModelFiles, list_hub_files

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf)|:([\w./-]+))", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|^\._", re.IGNORECASE)  # the last are what macOS leaves on other disks
_OTHER_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")


class GgufLocation(NamedTuple):
    paths: list[Path]  # of its splits, in order
    revision: str | None = None


def locate_gguf(model: str | os.PathLike[str], revision: str | None) -> GgufLocation | None:
    """None where the name means a checkpoint of transformers' kind. Files on the hub are downloaded."""
    name = os.fspath(model)
    if paths := local_gguf(name):
        if revision is not None:
            raise InvalidRequestError(f"revision applies to hub models, and {name} is on this machine")
        return GgufLocation(paths)
    if os.path.isdir(path := Path(name).expanduser()):  # noqa: PTH112 (it never raises)
        return None
    on_hub = _ON_HUB.fullmatch(name) if isinstance(model, str) else None
    if _is_gguf(name) and not (on_hub and not os.path.isdir(path.parent)):  # noqa: PTH112
        raise LoadError(f"cannot load {name}: there is no such file (one on the hub is named owner/name/file.gguf)")
    if on_hub and on_hub[2]:
        return _download(on_hub[1], revision, on_hub[2])
    if on_hub:
        return _download(on_hub[1], revision, _choose(on_hub[1], list_hub_files(on_hub[1], revision), on_hub[3]))
    # Such repositories often have a config.json too, which therefore tells nothing.
    if isinstance(model, str) and HUB_ID.fullmatch(name) and "gguf" in name.lower():
        return locate_in_repository(name, revision)
    return None


def locate_in_repository(repository: str, revision: str | None) -> GgufLocation | None:
    files = list_hub_files(repository, revision)
    return _download(repository, revision, _choose(repository, files)) if _has_only_gguf(files) else None


def local_gguf(name: str) -> list[Path]:
    """Empty where the name means no GGUF file on this machine."""
    path = Path(name).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (it never raises)
        with path.open("rb") as file:  # Ollama's files are named by their digests
            if not (_is_gguf(name) or file.read(4) == b"GGUF"):
                return []
    elif name and os.path.isdir(path):  # noqa: PTH112
        if not _has_only_gguf(files := [each.name for each in path.iterdir()]):
            return []
        path /= _choose(name, files)
    else:
        given, _, tag = name.rpartition(":")
        if not (given and re.fullmatch(r"[\w.-]+", tag) and os.path.isdir(folder := Path(given).expanduser())):  # noqa: PTH112
            return []
        found = (each.relative_to(folder).as_posix() for pattern in ("*", "*/*") for each in folder.glob(pattern))
        path = folder / _choose(given, found, tag)
    paths = [path.with_name(each) for each in _splits(path.name)]
    for each in paths:
        if not each.is_file():
            raise LoadError(f"cannot load {name}: {each.name} is missing")
    return paths


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _has_only_gguf(files: list[str]) -> bool:
    return any(map(_is_gguf, files)) and not ("config.json" in files and any(map(_OTHER_WEIGHTS.fullmatch, files)))


def _splits(file: str) -> list[str]:
    if not (split := _SPLIT.fullmatch(file)):
        return [file]
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)] or [file]


def _choose(place: str, files: Iterable[str], tag: str | None = None) -> str:
    """The only model among the files, or the only one with this file name or quantisation."""
    every = sorted({_splits(file)[0] for file in files if _is_gguf(file)})
    models = [file for file in every if not _NOT_A_MODEL.search(PurePosixPath(file).name)] or every
    chosen = models
    if tag is not None:
        ending = re.compile(rf"(^|[-._/]){re.escape(tag)}((-\d+-of-\d+)?\.gguf)?$", re.IGNORECASE)
        chosen = [file for file in models if file == tag] or [file for file in models if ending.search(file)]
    if len(chosen) == 1:
        return chosen[0]
    if not models:
        raise LoadError(f"cannot load {place}: it has no GGUF file")
    listed = chosen or models
    names = ", ".join(listed[:30]) + (", ..." if len(listed) > 30 else "")
    problem = "several GGUF files" if chosen else f"no GGUF file for {tag}"
    raise LoadError(f"cannot load {place}: it has {problem}; choose as in {place}/{listed[0]}, from {names}")


def _download(repository: str, revision: str | None, file: str) -> GgufLocation:
    splits = _splits(file)
    files = ModelFiles(repository, revision, splits[0])
    return GgufLocation([*map(files.require, splits)], files.revision)
