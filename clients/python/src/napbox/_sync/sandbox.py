# scripts/generate-clients writes this file from its namesake in _async.
"""One sandbox."""

from contextlib import suppress
from typing import Self, Unpack

from .. import _calls as calls
from ..errors import NotFound
from ..options import CommandLine, ExecOptions, SandboxOptions
from ..results import Checkpoint, CommandInfo, Converged, Result, SandboxInfo
from .command import Command
from .files import Files
from .stream import Stream
from .transport import Transport


class Sandbox:
    """Leaving its block stops it and keeps its files. Only one that was made with no name is removed."""

    def __init__(
        self, transport: Transport, name: str, created: Converged | None = None, *, temporary: bool = False
    ) -> None:
        self._transport, self._temporary = transport, temporary
        self.name, self.created, self.files = name, created, Files(transport, name)

    def exec(self, command: CommandLine, **options: Unpack[ExecOptions]) -> Result:
        """Runs a command to its end, starting the sandbox again if it has stopped."""
        return self._transport.call(calls.exec(self.name, command, options))

    def stream(self, command: CommandLine, **options: Unpack[ExecOptions]) -> Stream:
        return Stream(self._transport, calls.exec_stream(self.name, command, options))

    def detach(self, command: CommandLine, **options: Unpack[ExecOptions]) -> Command:
        """Starts a command that nobody has to read."""
        answer = self._transport.call(calls.detach(self.name, command, options))
        started = self.command(answer.id)
        started.warnings = answer.warnings
        return started

    def command(self, id: str) -> Command:
        return Command(self._transport, self.name, id)

    def commands(self) -> list[CommandInfo]:
        """Those that run, and the latest that ended unattended."""
        return self._transport.call(calls.commands(self.name))

    def inspect(self) -> SandboxInfo:
        return self._transport.call(calls.inspect(self.name))

    def update(self, *, force: bool = False, **options: Unpack[SandboxOptions]) -> Converged:
        """Sets exactly these options. `force` stops what runs, if a new container is needed."""
        return self._transport.call(calls.update(self.name, force, options))

    def checkpoint(self, tag: str) -> Checkpoint:
        return self._transport.call(calls.checkpoint(self.name, tag))

    def fork(self, name: str) -> "Sandbox":
        """Makes an independent copy."""
        return Sandbox(self._transport, name, self._transport.call(calls.fork(self.name, name)))

    def touch(self) -> list[str]:
        """Restarts the idle clock. Returns any warnings, such as that it needed a new container."""
        return self._transport.call(calls.touch(self.name))

    def stop(self) -> None:
        self._transport.call(calls.stop(self.name))

    def remove(self) -> None:
        """Removes it, with its workspace."""
        self._transport.call(calls.remove(self.name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The block may have removed it.
        with suppress(NotFound):
            (self.remove() if self._temporary else self.stop())
