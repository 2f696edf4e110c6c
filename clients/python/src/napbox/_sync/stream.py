# scripts/generate-clients writes this file from its namesake in _async.
"""A command's events as they happen."""

from collections.abc import Iterator
from typing import Self

from .. import _calls as calls
from .._bodies import as_bytes
from .._decoder import Decoder
from ..events import Event
from .transport import Transport


class Stream:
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

    def write(self, data: str | bytes) -> None:
        """Writes to the standard input of a command with `open_stdin`."""
        self._input(as_bytes(data))

    def close_stdin(self) -> None:
        self._input(b"", close=True)

    def resize(self, rows: int, columns: int) -> None:
        self._input(b"", rows=rows, columns=columns)

    def close(self) -> None:
        # After a `break` in a block, both the loop's finalizer and the block close it, in different tasks.
        if not self._is_closed:
            self._is_closed = True
            self._chunks.close()

    def __iter__(self) -> Iterator[Event]:
        try:
            while True:
                yield from self._decoder.drain()
                if not self._receive():
                    self._finish()
                    return
        finally:
            self.close()

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self) -> None:
        if not self._is_closed:
            self._decoder.finish()

    def _receive(self) -> bool:
        chunk = next(self._chunks, None)
        self._decoder.feed(chunk or b"")
        return chunk is not None

    def _begin(self) -> None:
        while not self._decoder.has_begun and self._receive():
            pass

    def _input(self, data: bytes, **query: int) -> None:
        self._begin()
        self._transport.call(calls.write_input(self._decoder, **query), data)
