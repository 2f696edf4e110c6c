"""The entry point."""

from typing import Self, Unpack

from .. import _calls as calls
from ..options import RunOptions, SandboxOptions
from ..results import Capability, Result, SandboxInfo
from .checkpoints import AsyncCheckpoints
from .sandbox import AsyncSandbox
from .stream import AsyncStream
from .transport import Transport


class AsyncNapbox:
    """A client of the server at `url` or NAPBOX_HOST. With neither, it starts a private one on first use."""

    def __init__(self, url: str | None = None, *, key: str | None = None) -> None:
        self._transport = Transport(url, key)
        self.checkpoints = AsyncCheckpoints(self._transport)

    async def execute(self, code: str | None = None, **options: Unpack[RunOptions]) -> Result:
        """Runs code, or else `command`, in a throwaway sandbox or in the one that `sandbox` names."""
        return await self._transport.call(calls.run(code, options))

    def stream(self, code: str | None = None, **options: Unpack[RunOptions]) -> AsyncStream:
        """Like `execute`, with events as they happen."""
        return AsyncStream(self._transport, calls.run_stream(code, options))

    async def create(
        self,
        name: str | None = None,
        *,
        from_checkpoint: str | None = None,
        force: bool = False,
        replace: bool = False,
        **options: Unpack[SandboxOptions],
    ) -> AsyncSandbox:
        """Gets a running sandbox that meets or exceeds the options, reusing the one of that name if it can.

        `force` stops what runs, if a new container is needed. `replace` first deletes it, workspace and all.
        """
        call = calls.create(name, from_checkpoint, force, replace, options)
        created = await self._transport.call(call)
        return AsyncSandbox(self._transport, created.name, created, temporary=name is None)

    def sandbox(self, name: str) -> AsyncSandbox:
        """A handle to one that exists. This sends no request."""
        return AsyncSandbox(self._transport, name)

    async def sandboxes(self) -> list[SandboxInfo]:
        return await self._transport.call(calls.sandboxes())

    async def capabilities(self) -> list[Capability]:
        return await self._transport.call(calls.capabilities())

    async def close(self) -> None:
        """Closes this process's connections. Sandboxes stay, and stop by themselves."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
