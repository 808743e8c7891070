"""Downloading an image within limits. Which addresses are allowed is the caller's policy."""

import contextlib
import ipaddress
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from framework.contract.errors import InvalidRequestError

if TYPE_CHECKING:
    import httpx2


def download(
    url: str,
    *,
    max_bytes: int,
    deadline: float,
    max_redirects: int,
    decompress: bool = False,
    check_url: Callable[["httpx2.URL"], object] = lambda _: None,
    poll: Callable[[], object] = lambda: None,
) -> bytes:
    """The body, cut off at `max_bytes + 1`. `deadline` is by `time.monotonic`.

    `check_url` sees each address before it is asked, redirects too, and `poll` is called as each part arrives. Either
    may raise to stop the download.
    """
    import httpx2

    def failure(reason: str) -> InvalidRequestError:
        shown = re.sub(r"//[^/]*@", "//", url.partition("?")[0])[:200]  # the rest may hold a key
        return InvalidRequestError(f"cannot download the image {ascii(shown)[1:-1]}: {reason}")

    def seconds_left() -> float:
        poll()
        if (left := deadline - time.monotonic()) <= 0:
            raise failure("it took too long")
        return left

    try:
        address, cookies = httpx2.URL(url), httpx2.Cookies()
        for _ in range(max_redirects + 1):
            check_url(address)
            with (
                httpx2.Client(trust_env=not _is_local(address.host), timeout=seconds_left(), cookies=cookies) as client,
                client.stream("GET", address, headers={"accept-encoding": "identity"}) as response,
            ):
                if response.has_redirect_location:
                    address, cookies = address.join(response.headers["location"]), client.cookies
                    continue
                if not response.is_success:
                    raise failure(f"status {response.status_code}")
                data = bytearray()
                for part in response.iter_bytes() if decompress else response.iter_raw():
                    data += part
                    if len(data) > max_bytes:
                        break
                    seconds_left()
                return bytes(data[: max_bytes + 1])
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise failure(type(error).__name__) from None
    raise failure(f"it redirects more than {max_redirects} times")


def _is_local(host: str) -> bool:
    """A proxy would take such a host for its own."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
