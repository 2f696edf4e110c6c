# scripts/generate-clients writes this file from its namesake in _async.
"""Saved sandboxes."""

from .. import _calls as calls
from ..options import LocalPath
from ..results import Checkpoint
from .transport import Transport


class Checkpoints:
    """A sandbox's `checkpoint` makes one, and `create(from_checkpoint=...)` starts from one."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def remove(self, tag: str) -> None:
        self._transport.call(calls.remove_checkpoint(tag))

    def export(self, tag: str, destination: LocalPath) -> None:
        """Writes it to one local archive."""
        self._transport.download(calls.export_checkpoint(tag), destination)

    def import_(self, source: LocalPath, *, tag: str | None = None) -> Checkpoint:
        """Reads a local archive, under `tag` or else the archive's own."""
        return self._transport.upload(calls.import_checkpoint(tag), source)

    def list(self) -> list[Checkpoint]:
        return self._transport.call(calls.checkpoints())
