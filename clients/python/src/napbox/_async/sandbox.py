"""One sandbox."""

from contextlib import suppress
from typing import Self, Unpack

from .. import _calls as calls
from ..errors import NotFound
from ..options import CommandLine, ExecOptions, SandboxOptions
from ..results import Checkpoint, CommandInfo, Converged, Result, SandboxInfo
from .command import AsyncCommand
from .files import AsyncFiles
from .stream import AsyncStream
from .transport import Transport


class AsyncSandbox:
    """Leaving its block stops it and keeps its files. Only one that was made with no name is removed."""

    def __init__(
        self, transport: Transport, name: str, created: Converged | None = None, *, temporary: bool = False
    ) -> None:
        self._transport, self._temporary = transport, temporary
        self.name, self.created, self.files = name, created, AsyncFiles(transport, name)

    async def exec(self, command: CommandLine, **options: Unpack[ExecOptions]) -> Result:
        """Runs a command to its end, starting the sandbox again if it has stopped."""
        return await self._transport.call(calls.exec(self.name, command, options))

    def stream(self, command: CommandLine, **options: Unpack[ExecOptions]) -> AsyncStream:
        return AsyncStream(self._transport, calls.exec_stream(self.name, command, options))

    async def detach(self, command: CommandLine, **options: Unpack[ExecOptions]) -> AsyncCommand:
        """Starts a command that nobody has to read."""
        answer = await self._transport.call(calls.detach(self.name, command, options))
        started = self.command(answer.id)
        started.warnings = answer.warnings
        return started

    def command(self, id: str) -> AsyncCommand:
        return AsyncCommand(self._transport, self.name, id)

    async def commands(self) -> list[CommandInfo]:
        """Those that run, and the latest that ended unattended."""
        return await self._transport.call(calls.commands(self.name))

    async def inspect(self) -> SandboxInfo:
        return await self._transport.call(calls.inspect(self.name))

    async def update(self, *, force: bool = False, **options: Unpack[SandboxOptions]) -> Converged:
        """Sets exactly these options. `force` stops what runs, if a new container is needed."""
        return await self._transport.call(calls.update(self.name, force, options))

    async def checkpoint(self, tag: str) -> Checkpoint:
        return await self._transport.call(calls.checkpoint(self.name, tag))

    async def fork(self, name: str) -> "AsyncSandbox":
        """Makes an independent copy."""
        return AsyncSandbox(self._transport, name, await self._transport.call(calls.fork(self.name, name)))

    async def touch(self) -> list[str]:
        """Restarts the idle clock. Returns any warnings, such as that it needed a new container."""
        return await self._transport.call(calls.touch(self.name))

    async def stop(self) -> None:
        await self._transport.call(calls.stop(self.name))

    async def remove(self) -> None:
        """Removes it, with its workspace."""
        await self._transport.call(calls.remove(self.name))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # The block may have removed it.
        with suppress(NotFound):
            await (self.remove() if self._temporary else self.stop())
