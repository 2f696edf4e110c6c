"""Sends calls over kept-alive connections."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any, BinaryIO, TypeAlias, TypeVar

import httpcore

from .._calls import Call
from .._endpoint import Endpoint, network_errors
from .._forks import withhold_from_forks
from .._local_files import CHUNK, open_source, replacing
from .._private_server import PrivateServer, locate
from ..errors import from_answer
from ..options import LocalPath

T = TypeVar("T")
Content: TypeAlias = bytes | AsyncIterable[bytes]


async def _read(file: BinaryIO) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, CHUNK):
        yield chunk


class Transport:
    def __init__(self, url: str | None, key: str | None) -> None:
        self._server = locate(url, key)
        # A connection works only in the process and the event loop that made it.
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop, Endpoint], httpcore.AsyncConnectionPool] = {}

    async def call(self, call: Call[T], content: Content = b"") -> T:
        return call.parse(b"".join([chunk async for chunk in self.chunks(call, content)]))

    async def chunks(self, call: Call[Any], content: Content = b"") -> AsyncGenerator[bytes, None]:
        with network_errors():
            async with aclosing(await self._send(call, content)) as response:
                withhold_from_forks(response)
                if response.status >= 300:
                    raise from_answer(f"HTTP {response.status}", await response.aread())
                async for chunk in response.aiter_stream():
                    yield chunk

    async def upload(self, call: Call[T], source: LocalPath) -> T:
        with open_source(source) as file:
            return await self.call(call, _read(file))

    async def download(self, call: Call[bytes], destination: LocalPath) -> None:
        with replacing(destination) as file:
            async with aclosing(self.chunks(call)) as chunks:
                async for chunk in chunks:
                    await asyncio.to_thread(file.write, chunk)

    async def close(self) -> None:
        here = (os.getpid(), asyncio.get_running_loop())
        for pool in [self._pools.pop(owner) for owner in list(self._pools) if owner[:2] == here]:
            await pool.aclose()

    async def _send(self, call: Call[Any], content: Content) -> httpcore.Response:
        server = self._server
        if not isinstance(server, PrivateServer):
            return await self._send_to(server, call, content)
        endpoint = server.endpoint or await asyncio.to_thread(server.ensure_running)
        try:
            return await self._send_to(endpoint, call, content)
        except httpcore.ConnectError:
            # Nothing was sent, so nothing can run twice.
            return await self._send_to(await asyncio.to_thread(server.ensure_running), call, content)

    async def _send_to(self, endpoint: Endpoint, call: Call[Any], content: Content) -> httpcore.Response:
        owner = (os.getpid(), asyncio.get_running_loop(), endpoint)
        if owner not in self._pools:
            self._pools = {known: pool for known, pool in self._pools.items() if not known[1].is_closed()}
            self._pools[owner] = httpcore.AsyncConnectionPool(**endpoint.pool_options())
        return await self._pools[owner].handle_async_request(endpoint.request(call, content))
