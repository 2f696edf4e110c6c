"""A server's address and key, as httpcore wants them."""

import json
import socket
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import httpcore

from ._calls import Call
from .errors import ConnectionFailed, InvalidInput, warn


class Endpoint:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self.key = key.strip() if key else None
        self.socket = url.removeprefix("unix://") if url.startswith("unix://") else None
        self._base = urlsplit("http://localhost" if self.socket else url.rstrip("/"))
        if self._base.scheme not in ("http", "https") or not self._base.hostname:
            raise InvalidInput(f"{url!r} is not a server's URL", "start it with http://, https:// or unix://")
        self._headers = [("Host", self._base.netloc)]
        if self.key:
            self._headers.append(("Authorization", f"Bearer {self.key}"))

    def pool_options(self) -> dict[str, Any]:
        return {
            "uds": self.socket,
            # A cap would make a kill wait behind the very commands that it should end.
            "max_connections": None,
            "max_keepalive_connections": 64,
            # Nothing is sent twice, so leave a connection before a proxy is likely to drop it.
            "keepalive_expiry": None if self.socket else 30,
            "socket_options": None if self.socket else [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        }

    def request(
        self, call: Call[Any], content: bytes | Iterable[bytes] | AsyncIterable[bytes]
    ) -> httpcore.Request:
        kind = "application/octet-stream"
        if call.json is not None:
            kind, content = "application/json", json.dumps(call.json).encode()
        framing = ("Content-Length", str(len(content))) if isinstance(content, bytes) else _CHUNKED
        base = self._base
        url = httpcore.URL(
            scheme=base.scheme, host=base.hostname or "", port=base.port, target=base.path + call.target
        )
        headers: list[tuple[str | bytes, str | bytes]] = [*self._headers, ("Content-Type", kind), framing]
        return httpcore.Request(
            call.method, url, headers=headers, content=content, extensions={"timeout": {"connect": 30}}
        )


_CHUNKED = ("Transfer-Encoding", "chunked")


def show_warnings(response: httpcore.Response) -> None:
    for name, value in response.headers:
        if name.lower() == b"napbox-warning":
            # A proxy may have joined several.
            for warning in value.decode().split(","):
                warn(unquote(warning.strip()))


@contextmanager
def network_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
        reason = str(error) or type(error).__name__
        raise ConnectionFailed(f"the connection to the server failed: {reason}") from error
