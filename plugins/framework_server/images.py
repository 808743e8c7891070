"""A client's images. The engine would take a string for a path or a URL, so it only ever gets data URLs made here."""

import base64
import os
import re
import stat
import time
import urllib.request
from pathlib import Path
from typing import Any

import httpx2

from framework import InvalidRequestError
from framework_server.bodies import shown
from framework_server.failures import HttpError
from framework_server.guard import is_loopback
from framework_server.options import ServerOptions

_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF and WebP begin
_LONGEST_NAME = 8192
_MOST_REDIRECTS = 3
_DOWNLOAD_SECONDS = 20  # for all of a request's images


class ImageReader:
    """For one request, whose images share the limits. It blocks, so it is used off the server's loop."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._count = 0
        self._room = options.max_body_bytes
        self._deadline = time.monotonic() + _DOWNLOAD_SECONDS

    def read_all(self, value: Any) -> list[str]:
        """Takes none, one or a list."""
        return [self.read(each) for each in (value if isinstance(value, list) else [value] if value else [])]

    def read(self, value: Any) -> str:
        self._count += 1
        if self._count > self._options.max_images:
            raise InvalidRequestError(f"a request may have {self._options.max_images} images (--max-images)")
        if not isinstance(value, str):
            raise InvalidRequestError(f"an image is a data URL or base64 text, not {shown(value)}")
        data = self._bytes_of(value)
        self._room -= len(data)
        if self._room < 0:
            raise HttpError(413, f"the images come to more than {self._options.max_body_bytes} bytes")
        return f"data:image/png;base64,{base64.b64encode(data).decode()}"  # the request corrects the type

    def _bytes_of(self, text: str) -> bytes:
        if (header := _DATA_URL.match(text)) or text.startswith(_BARE_BASE64):
            try:
                return base64.b64decode("".join(text[header.end() if header else 0 :].split()), validate=True)
            except ValueError:
                raise InvalidRequestError("an image's base64 is damaged") from None
        if len(text) > _LONGEST_NAME or text.lower().startswith("data:"):
            raise InvalidRequestError("an image is not a PNG, JPEG, GIF or WebP in base64")
        return self._download(text) if text.lower().startswith(("http://", "https://")) else self._read_file(text)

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

    def _download(self, text: str) -> bytes:
        try:
            url = httpx2.URL(text)
            for _ in range(_MOST_REDIRECTS + 1):
                self._require_allowed(url)
                if isinstance(found := self._get(url), bytes):
                    return found
                url = found
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            raise InvalidRequestError(f"cannot download the image {shown(text)}: {type(error).__name__}") from None
        raise InvalidRequestError(f"the image {shown(text)} redirects more than {_MOST_REDIRECTS} times")

    def _require_allowed(self, url: httpx2.URL) -> None:
        """A host that is named without a port stands for the schemes' own ports."""
        host, usual_port = url.raw_host.decode().lower(), {"http": 80, "https": 443}.get(url.scheme)
        host = f"[{host}]" if ":" in host else host
        names = {f"{host}:{url.port or usual_port}"} | ({host} if url.port in (None, usual_port) else set())
        if usual_port is None or url.userinfo or names.isdisjoint(self._options.image_hosts):
            raise InvalidRequestError(
                f"this server downloads no image from {shown(min(names))}; send a data URL, or see --image-host"
            )

    def _get(self, url: httpx2.URL) -> bytes | httpx2.URL:
        """The body, or where it redirects to."""
        is_local = url.host == "localhost" or is_loopback(url.host)
        with (
            httpx2.Client(trust_env=not is_local, timeout=self._seconds_left()) as client,
            client.stream("GET", url, headers={"accept-encoding": "identity"}) as response,
        ):
            if response.has_redirect_location:
                return url.join(response.headers["location"])
            if not response.is_success:
                raise InvalidRequestError(f"the image {shown(str(url))} was answered with {response.status_code}")
            data = bytearray()
            for part in response.iter_raw():  # never unpacked, so it cannot grow
                data += part
                self._seconds_left()
                if len(data) > self._room:
                    break
            return bytes(data)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise InvalidRequestError(f"the images took more than {_DOWNLOAD_SECONDS} s to download")
        return left
