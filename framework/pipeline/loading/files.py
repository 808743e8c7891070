"""A model's files, in a folder or on the hub."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from framework.contract.errors import InvalidRequestError, LoadError, one_line
from framework.pipeline.loading.failures import causes, explain_failures, is_disk_full

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class ModelFiles:
    """`anchor` is a file that must be there. On the hub, its commit becomes the revision of every other."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None, anchor: str) -> None:
        self.name = os.fspath(name)
        self.revision = revision
        self._is_unreachable = False
        folder = Path(self.name).expanduser()
        self.folder = folder if self.name and folder.is_dir() else None
        if self.folder is None:
            self.revision = self._find_on_hub(anchor, may_be_id=isinstance(name, str))
        elif revision is not None:
            raise InvalidRequestError(f"revision applies to hub models, and {self.name} is a folder")

    def find(self, filename: str) -> Path | None:
        return self._find(filename, is_rare=False)

    def find_rare(self, filename: str) -> Path | None:
        """For a file that few models have: where the hub gives no answer at all, the cache decides."""
        return self._find(filename, is_rare=True)

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise LoadError(f"cannot load {self.name}: {filename} is missing")
        return path

    def read_json(self, path: Path) -> dict[str, Any]:
        with explain_failures(f"{path.name} of {self.name}"):
            return dict(json.loads(path.read_bytes()))

    def _find(self, filename: str, is_rare: bool) -> Path | None:
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError

        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        if cached is not None or (is_rare and self._is_unreachable):
            return Path(cached) if isinstance(cached, str) else None
        with explain_failures(f"{filename} of {self.name}"):
            try:
                return Path(hf_hub_download(self.name, filename, revision=self.revision))
            except EntryNotFoundError as error:
                self._is_unreachable = _status(error) is None
                if _status(error) == 404 or _offline() or (is_rare and self._is_unreachable):
                    return None
                # A failed download must not pass for a file that the model lacks, or its defaults would be lost.
                raise LoadError(
                    f"cannot download {filename} of {self.name} ({_root_cause(error)}); "
                    "HF_HUB_OFFLINE=1 uses only what is already here"
                ) from error

    def _find_on_hub(self, anchor: str, may_be_id: bool) -> str:
        if self.name.lower().endswith(".gguf"):
            raise LoadError(f"cannot load {self.name!r}: a folder or a hub id is needed here, and not a GGUF file")
        if not may_be_id or not HUB_ID.fullmatch(self.name):
            raise LoadError(f"cannot load {self.name!r}: it is neither a folder nor a hub id such as owner/name")
        from huggingface_hub import hf_hub_download

        with explain_failures(self.name):
            try:
                return Path(hf_hub_download(self.name, anchor, revision=self.revision)).parents[anchor.count("/")].name
            except Exception as error:
                if is_disk_full(error) or isinstance(error, PermissionError):
                    raise
                if is_missing_file(error):
                    raise LoadError(f"cannot load {self.name}: {anchor} is missing") from error
                raise _not_on_hub(self.name, self.revision, error) from error


def list_hub_files(repository: str, revision: str | None) -> list[str]:
    """Where the hub gives no answer at all, those in the cache."""
    from huggingface_hub import constants, list_repo_files, scan_cache_dir

    try:
        return list(list_repo_files(repository, revision=revision))
    except Exception as error:
        if _status(error) is None:
            with contextlib.suppress(Exception):
                cached = scan_cache_dir(constants.HF_HUB_CACHE).repos
                commits = next(each.revisions for each in cached if each.repo_id == repository)
                commit = next(each for each in commits if (revision or "main") in (each.commit_hash, *each.refs))
                return [file.file_path.relative_to(commit.snapshot_path).as_posix() for file in commit.files]
        raise _not_on_hub(repository, revision, error) from error


def is_missing_file(error: BaseException) -> bool:
    """Whether the hub said that a repository which it has lacks a file."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    return any(isinstance(cause, RemoteEntryNotFoundError) for cause in causes(error))


def _not_on_hub(name: str, revision: str | None, error: BaseException) -> LoadError:
    at = f" at revision {revision}" if revision else ""
    if _status(error) in (401, 403, 404):
        reason = f"the hub has no such model{at}, or it needs a login (hf auth login)"
    else:
        reason = f"the hub cannot be reached ({_root_cause(error)})"
    return LoadError(f"cannot load {name!r}: it is not a folder, and {reason}")


def _status(error: BaseException) -> int | None:
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error))
    return next((status for status in statuses if status is not None), None)


def _root_cause(error: BaseException) -> str:
    return one_line(list(causes(error))[-1])


def _offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)
