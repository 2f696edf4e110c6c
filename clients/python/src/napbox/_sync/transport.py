"""Sends calls over kept-alive connections."""

import os
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

import httpcore

from .._calls import Call
from .._endpoint import Endpoint, network_errors
from .._forks import withhold_from_forks
from .._local_files import CHUNK, open_source, replacing
from .._private_server import PrivateServer, locate
from ..errors import from_answer
from ..options import LocalPath

T = TypeVar("T")
Content: TypeAlias = bytes | Iterable[bytes]


class Transport:
    def __init__(self, url: str | None, key: str | None) -> None:
        self._server = locate(url, key)
        self._pools: dict[tuple[int, Endpoint], httpcore.ConnectionPool] = {}

    def call(self, call: Call[T], content: Content = b"") -> T:
        return call.parse(b"".join(self.chunks(call, content)))

    def chunks(self, call: Call[Any], content: Content = b"") -> Generator[bytes, None, None]:
        with network_errors(), closing(self._send(call, content)) as response:
            withhold_from_forks(response)
            if response.status >= 300:
                raise from_answer(f"HTTP {response.status}", response.read())
            yield from response.iter_stream()

    def upload(self, call: Call[T], source: LocalPath) -> T:
        with open_source(source) as file:
            return self.call(call, iter(lambda: file.read(CHUNK), b""))

    def download(self, call: Call[bytes], destination: LocalPath) -> None:
        with replacing(destination) as file, closing(self.chunks(call)) as chunks:
            file.writelines(chunks)

    def close(self) -> None:
        for owner in [owner for owner in self._pools if owner[0] == os.getpid()]:
            self._pools.pop(owner).close()

    def _send(self, call: Call[Any], content: Content) -> httpcore.Response:
        server = self._server
        if not isinstance(server, PrivateServer):
            return self._send_to(server, call, content)
        try:
            return self._send_to(server.endpoint or server.ensure_running(), call, content)
        except httpcore.ConnectError:
            # Nothing was sent, so nothing can run twice.
            return self._send_to(server.ensure_running(), call, content)

    def _send_to(self, endpoint: Endpoint, call: Call[Any], content: Content) -> httpcore.Response:
        owner = (os.getpid(), endpoint)
        if owner not in self._pools:
            self._pools.setdefault(owner, httpcore.ConnectionPool(**endpoint.pool_options()))
        return self._pools[owner].handle_request(endpoint.request(call, content))
