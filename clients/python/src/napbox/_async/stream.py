"""A command's events as they happen."""

from collections.abc import AsyncIterator
from typing import Self

from .. import _calls as calls
from .._bodies import as_bytes
from .._decoder import Decoder
from ..events import Event
from .transport import Transport


class AsyncStream:
    """Starts on first use. Leaving the loop or the block early kills the command, unless it is detached."""

    def __init__(self, transport: Transport, call: calls.Call[None]) -> None:
        self._transport = transport
        self._chunks = transport.chunks(call)
        self._decoder = Decoder(call.ends_with_exit)
        self._is_closed = False

    @property
    def id(self) -> str | None:
        """The command's id, once it has started."""
        return self._decoder.start.get("id")

    async def write(self, data: str | bytes) -> None:
        """Writes to the standard input of a command with `open_stdin`."""
        await self._input(as_bytes(data))

    async def close_stdin(self) -> None:
        await self._input(b"", close=True)

    async def resize(self, rows: int, columns: int) -> None:
        await self._input(b"", rows=rows, columns=columns)

    async def close(self) -> None:
        # After a `break` in a block, both the loop's finalizer and the block close it, in different tasks.
        if not self._is_closed:
            self._is_closed = True
            await self._chunks.aclose()

    async def __aiter__(self) -> AsyncIterator[Event]:
        try:
            while True:
                for event in self._decoder.drain():
                    yield event
                if not await self._receive():
                    self._finish()
                    return
        finally:
            await self.close()

    async def __aenter__(self) -> Self:
        await self._begin()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _finish(self) -> None:
        if not self._is_closed:
            self._decoder.finish()

    async def _receive(self) -> bool:
        chunk = await anext(self._chunks, None)
        self._decoder.feed(chunk or b"")
        return chunk is not None

    async def _begin(self) -> None:
        while not self._decoder.has_begun and await self._receive():
            pass

    async def _input(self, data: bytes, **query: int) -> None:
        await self._begin()
        await self._transport.call(calls.write_input(self._decoder, **query), data)
