# scripts/generate-clients writes this file from its namesake in _async.
"""A detached command."""

from .. import _calls as calls
from ..results import Exit
from .stream import Stream
from .transport import Transport


class Command:
    """It runs on whether or not anyone reads it."""

    def __init__(self, transport: Transport, sandbox: str, id: str) -> None:
        self._transport, self._sandbox, self.id = transport, sandbox, id
        self.warnings: list[str] = []
        """What came up as it was started."""

    def logs(self, *, offset: int = 0, follow: bool = False) -> Stream:
        """Its recent output from a byte offset; with `follow`, until it ends."""
        return Stream(self._transport, calls.logs(self._sandbox, self.id, offset, follow))

    def wait(self) -> Exit:
        return self._transport.call(calls.wait(self._sandbox, self.id))

    def kill(self, signal: int | None = None) -> None:
        """Signals its whole tree. With no signal, it is killed and reported as cancelled."""
        self._transport.call(calls.kill(self._sandbox, self.id, signal))
