"""A sandbox's workspace."""

from collections.abc import AsyncGenerator, AsyncIterable

from .. import _calls as calls
from ..options import LocalPath
from ..results import Entry
from .transport import Transport


class AsyncFiles:
    """Paths are relative to the workspace. These work on a stopped sandbox too."""

    def __init__(self, transport: Transport, sandbox: str) -> None:
        self._transport, self._sandbox = transport, sandbox

    async def read(self, path: str) -> bytes:
        return await self._transport.call(calls.read_file(self._sandbox, path))

    async def read_text(self, path: str) -> str:
        return (await self.read(path)).decode()

    def read_chunks(self, path: str) -> AsyncGenerator[bytes, None]:
        return self._transport.chunks(calls.read_file(self._sandbox, path))

    async def write(
        self, path: str, data: str | bytes | AsyncIterable[bytes], *, mode: int | None = None
    ) -> None:
        """Makes missing folders, and replaces an old file only once the new one is whole."""
        content = data.encode() if isinstance(data, str) else data
        await self._transport.call(calls.write_file(self._sandbox, path, mode), content)

    async def upload(self, source: LocalPath, path: str, *, mode: int | None = None) -> None:
        """Copies a local file in, in flat memory."""
        await self._transport.upload(calls.write_file(self._sandbox, path, mode), source)

    async def download(self, path: str, destination: LocalPath) -> None:
        """Copies a file out, in flat memory."""
        await self._transport.download(calls.read_file(self._sandbox, path), destination)

    async def symlink(self, target: str, path: str) -> None:
        await self._transport.call(calls.write_file(self._sandbox, path, symlink=target))

    async def mkdir(self, path: str, *, mode: int | None = None) -> None:
        await self._transport.call(calls.mkdir(self._sandbox, path, mode))

    async def stat(self, path: str) -> Entry:
        return await self._transport.call(calls.stat(self._sandbox, path))

    async def remove(self, path: str) -> None:
        """Removes a file, a symlink or a whole folder."""
        await self._transport.call(calls.remove_file(self._sandbox, path))

    async def list(self, path: str = ".") -> list[Entry]:
        return await self._transport.call(calls.list_folder(self._sandbox, path))
