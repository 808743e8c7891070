"""A client's images. The engine would take a string for a path or a URL, so it only ever gets data URLs made here."""

import base64
import os
import re
import stat
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

import httpx2

from framework import InvalidRequestError, RequestCancelledError
from framework.backend import download
from framework.bodies import shown
from framework_server.failures import HttpError
from framework_server.options import ServerOptions

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF and WebP begin
_PLACEHOLDER = b"\x89PNG"
_LONGEST_NAME = 8192
_MOST_REDIRECTS = 3
_DOWNLOAD_SECONDS = 20  # for all of a request's images


class ImageReader:
    """For one request, whose images share the limits. It blocks, so it is used off the server's loop.

    `read` gives a placeholder for a URL that is not yet downloaded, and adds it to `missing`.
    """

    def __init__(self, options: ServerOptions, is_over: threading.Event) -> None:
        self._is_over = is_over
        self._options = options
        self.missing: list[str] = []
        self.downloaded_bytes = 0
        self._downloads: dict[str, bytes] = {}
        self._count = 0
        self._room = options.max_body_bytes
        self._deadline = 0.0

    def start_over(self) -> None:
        self._count, self._room = 0, self._options.max_body_bytes

    def download_next(self) -> int:
        """Returns its size."""
        self._deadline = self._deadline or time.monotonic() + _DOWNLOAD_SECONDS
        self._room = self._options.max_body_bytes - self.downloaded_bytes
        url = self.missing.pop(0)
        self._downloads[url] = data = download(
            url,
            max_bytes=self._room,
            deadline=self._deadline,
            max_redirects=_MOST_REDIRECTS,
            check_url=self._require_allowed,
            poll=self._require_wanted,
        )
        self.downloaded_bytes += len(data)
        if len(data) > self._room:
            raise self._too_large()
        return len(data)

    def read(self, value: Any) -> str:
        self._count += 1
        if self._count > self._options.max_images:
            raise InvalidRequestError(f"a request may have {self._options.max_images} images (--max-images)")
        if not isinstance(value, str):
            raise InvalidRequestError(f"an image is a data URL or base64 text, not {shown(value)}")
        data = self._bytes_of(value)
        self._room -= len(data)
        if self._room < 0:
            raise self._too_large()
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"  # the request corrects the type

    def _too_large(self) -> HttpError:
        return HttpError(413, f"the images come to more than {self._options.max_body_bytes} bytes")

    def _bytes_of(self, text: str) -> bytes:
        if (header := _DATA_URL.match(text)) or text.startswith(_BARE_BASE64):
            try:
                return base64.b64decode("".join(text[header.end() if header else 0 :].split()), validate=True)
            except ValueError:
                raise InvalidRequestError("an image's base64 is damaged") from None
        if len(text) > _LONGEST_NAME or text.lower().startswith("data:"):
            raise InvalidRequestError("an image is not a PNG, JPEG, GIF or WebP in base64")
        if not text.lower().startswith(("http://", "https://")):
            return self._read_file(text)
        if text not in self._downloads and text not in self.missing:
            self.missing.append(text)
        return self._downloads.get(text, _PLACEHOLDER)

    def _read_file(self, text: str) -> bytes:
        name = urllib.request.url2pathname(text[len("file://") :]) if text.startswith("file://") else text
        for folder in self._options.image_dirs:
            try:
                path = Path(os.path.realpath(folder / name))  # past every link and `..`
                if path.is_relative_to(folder) and (data := self._regular_file(path)) is not None:
                    return data
            except (OSError, ValueError):
                continue
        # One message for missing and forbidden alike, so that it tells nothing of the files outside.
        raise InvalidRequestError(f"the image {shown(text)} is not a data URL, or a file in a folder of --image-dir")

    def _regular_file(self, path: Path) -> bytes | None:
        flags = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)  # opening a pipe would wait for ever
        with open(path, "rb", opener=lambda name, own: os.open(name, own | flags)) as file:
            return file.read(self._room + 1) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None

    def _require_wanted(self) -> None:
        if self._is_over.is_set():
            raise RequestCancelledError("the request ended during the download")

    def _require_allowed(self, url: httpx2.URL) -> None:
        """A host that is named without a port stands for the schemes' own ports."""
        host, usual_port = url.raw_host.decode().lower(), {"http": 80, "https": 443}.get(url.scheme)
        host = f"[{host}]" if ":" in host else host
        names = {f"{host}:{url.port or usual_port}"} | ({host} if url.port in (None, usual_port) else set())
        if usual_port is None or url.userinfo or names.isdisjoint(self._options.image_hosts):
            raise InvalidRequestError(
                f"this server downloads no image from {shown(min(names))}; send a data URL, or see --image-host"
            )
