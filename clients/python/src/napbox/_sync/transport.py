# scripts/generate-clients writes this file from its namesake in _async.
"""Sends calls over kept-alive connections."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, BinaryIO, NamedTuple, TypeAlias, TypeVar

import httpcore

from .. import _copy
from .._calls import Call
from .._endpoint import Endpoint, network_errors, show_warnings
from .._forks import withhold_from_forks
from .._local_files import CHUNK, open_source, replacing
from .._private_server import PrivateServer, locate
from ..errors import from_answer
from ..options import LocalPath
from ._concurrency import Loop, blocking, current_loop, is_closed, run_program

T = TypeVar("T")
Content: TypeAlias = bytes | Iterable[bytes]


class _Owner(NamedTuple):
    """A connection works only in the process and the event loop that made it."""

    pid: int
    loop: Loop
    endpoint: Endpoint


def _read(file: BinaryIO) -> Iterator[bytes]:
    while chunk := blocking(file.read, CHUNK):
        yield chunk


class Transport:
    def __init__(self, url: str | None, key: str | None) -> None:
        self._server = locate(url, key)
        self._pools: dict[_Owner, httpcore.ConnectionPool] = {}

    def call(self, call: Call[T], content: Content = b"") -> T:
        return call.parse(b"".join(list(self.chunks(call, content))))

    def chunks(self, call: Call[Any], content: Content = b"") -> Generator[bytes, None]:
        with network_errors(), closing(self._send(call, content)) as response:
            withhold_from_forks(response)
            show_warnings(response)
            if response.status >= 300:
                raise from_answer(f"HTTP {response.status}", response.read())
            yield from response.iter_stream()

    def upload(self, call: Call[T], source: LocalPath) -> T:
        with open_source(source) as file:
            return self.call(call, _read(file))

    def download(self, call: Call[bytes], destination: LocalPath, mode: int = 0o666) -> None:
        with replacing(destination, mode) as file, closing(self.chunks(call)) as chunks:
            for chunk in chunks:
                blocking(file.write, chunk)

    def copy_folder(self, copy: _copy.FolderCopy) -> None:
        server = self._server
        endpoint = blocking(server.ensure_running) if isinstance(server, PrivateServer) else server
        _copy.conclude(run_program(copy.arguments(), _copy.environment(endpoint)))

    def close(self) -> None:
        for owner in list(self._pools):
            if owner.pid == os.getpid() and owner.loop is current_loop():
                self._pools.pop(owner).close()

    def _send(self, call: Call[Any], content: Content) -> httpcore.Response:
        server = self._server
        if not isinstance(server, PrivateServer):
            return self._send_to(server, call, content)
        endpoint = server.endpoint or blocking(server.ensure_running)
        try:
            return self._send_to(endpoint, call, content)
        except httpcore.ConnectError:
            # Nothing was sent, so nothing can run twice.
            return self._send_to(blocking(server.ensure_running), call, content)

    def _send_to(self, endpoint: Endpoint, call: Call[Any], content: Content) -> httpcore.Response:
        owner = _Owner(os.getpid(), current_loop(), endpoint)
        pool = self._pools.get(owner) or self._new_pool(owner)
        return pool.handle_request(endpoint.request(call, content))

    def _new_pool(self, owner: _Owner) -> httpcore.ConnectionPool:
        for known in list(self._pools):
            if is_closed(known.loop):
                self._pools.pop(known, None)
        # Another thread may have made one meanwhile.
        return self._pools.setdefault(owner, httpcore.ConnectionPool(**owner.endpoint.pool_options()))
