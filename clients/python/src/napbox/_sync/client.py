# scripts/generate-clients writes this file from its namesake in _async.
"""The entry point."""

from typing import Self, Unpack

from .. import _calls as calls
from ..options import RunOptions, SandboxOptions
from ..results import Capability, Result, SandboxInfo
from .checkpoints import Checkpoints
from .sandbox import Sandbox
from .stream import Stream
from .transport import Transport


class Napbox:
    """A client of the server at `url` or NAPBOX_HOST. With neither, it starts a private one on first use."""

    def __init__(self, url: str | None = None, *, key: str | None = None) -> None:
        self._transport = Transport(url, key)
        self.checkpoints = Checkpoints(self._transport)

    def execute(self, code: str | None = None, **options: Unpack[RunOptions]) -> Result:
        """Runs code, or else `command`, in a throwaway sandbox or in the one that `sandbox` names."""
        return self._transport.call(calls.run(code, options))

    def stream(self, code: str | None = None, **options: Unpack[RunOptions]) -> Stream:
        """Like `execute`, with events as they happen."""
        return Stream(self._transport, calls.run_stream(code, options))

    def create(
        self,
        name: str | None = None,
        *,
        from_checkpoint: str | None = None,
        force: bool = False,
        replace: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> Sandbox:
        """Gets a running sandbox that meets or exceeds the options, reusing the one of that name if it can.

        `force` stops what runs, if a new container is needed. `replace` first deletes it, workspace and all.
        """
        call = calls.create(name, from_checkpoint, force, replace, options)
        created = self._transport.call(call)
        return Sandbox(self._transport, created.name, created, temporary=name is None)

    def sandbox(self, name: str) -> Sandbox:
        """A handle to one that exists. This sends no request."""
        return Sandbox(self._transport, name)

    def sandboxes(self) -> list[SandboxInfo]:
        return self._transport.call(calls.sandboxes())

    def capabilities(self) -> list[Capability]:
        return self._transport.call(calls.capabilities())

    def close(self) -> None:
        """Closes this process's connections. Sandboxes stay, and stop by themselves."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
