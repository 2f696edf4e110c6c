"""Saved sandboxes."""

from .. import _calls as calls
from ..options import LocalPath
from ..results import Checkpoint
from .transport import Transport


class AsyncCheckpoints:
    """A sandbox's `checkpoint` makes one, and `create(from_checkpoint=...)` starts from one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def remove(self, tag: str) -> None:
        await self._transport.call(calls.remove_checkpoint(tag))

    async def export(self, tag: str, destination: LocalPath) -> None:
        """Writes it to one local archive."""
        await self._transport.download(calls.export_checkpoint(tag), destination)

    async def import_(self, source: LocalPath, *, tag: str | None = None) -> Checkpoint:
        """Reads a local archive, under `tag` or else the archive's own."""
        return await self._transport.upload(calls.import_checkpoint(tag), source)

    async def list(self) -> list[Checkpoint]:
        return await self._transport.call(calls.checkpoints())
