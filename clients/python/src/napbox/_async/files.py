"""A sandbox's files."""

from collections.abc import AsyncGenerator, AsyncIterable

from .. import _calls as calls
from .._copy import FolderCopy
from .._local_files import is_folder, mode_of
from ..errors import InvalidInput, NotFound
from ..options import LocalPath
from ..results import Entry
from .transport import Transport


class AsyncFiles:
    """A path is absolute, or below `~`, or relative to the workspace."""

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
        """Copies a local file or folder in, as `path`, in flat memory."""
        if not is_folder(source):
            mode = mode_of(source) if mode is None else mode
            await self._transport.upload(calls.write_file(self._sandbox, path, mode), source)
        elif mode is None:
            await self._transport.copy_folder(FolderCopy.upload(source, self._sandbox, path))
        else:
            raise InvalidInput("a folder's files keep their own modes", "leave out mode")

    async def download(self, path: str, destination: LocalPath) -> None:
        """Copies a file or folder out, as `destination`, in flat memory."""
        entry = await self.stat(path)
        if entry.kind == "folder":
            await self._transport.copy_folder(FolderCopy.download(self._sandbox, path, destination))
        else:
            await self._transport.download(calls.read_file(self._sandbox, path), destination, entry.mode)

    async def symlink(self, target: str, path: str) -> None:
        await self._transport.call(calls.write_file(self._sandbox, path, symlink=target))

    async def mkdir(self, path: str, *, mode: int | None = None) -> None:
        await self._transport.call(calls.mkdir(self._sandbox, path, mode))

    async def stat(self, path: str) -> Entry:
        return await self._transport.call(calls.stat(self._sandbox, path))

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except NotFound:
            # Only the file's absence is an answer, not the sandbox's.
            await self.stat(".")
            return False
        return True

    async def rename(self, path: str, to: str) -> None:
        """Moves a file or folder, in place of any file or empty folder."""
        await self._transport.call(calls.rename(self._sandbox, path, to))

    async def remove(self, path: str) -> None:
        """Removes a file, a symlink or a whole folder."""
        await self._transport.call(calls.remove_file(self._sandbox, path))

    async def list(self, path: str = ".", *, recursive: bool = False, glob: str | None = None) -> list[Entry]:
        """What a folder holds; or all below it; or what matches there, such as `**/*.py`."""
        return await self._transport.call(calls.list_folder(self._sandbox, path, recursive, glob))
