# scripts/generate-clients writes this file from its namesake in _async.
"""A sandbox's files."""

from collections.abc import Generator, Iterable

from .. import _calls as calls
from .._copy import FolderCopy
from .._local_files import is_folder, mode_of
from ..errors import InvalidInput, NotFound
from ..options import LocalPath
from ..results import Entry
from .transport import Transport


class Files:
    """A path is absolute, or below `~`, or relative to the workspace."""

    def __init__(self, transport: Transport, sandbox: str) -> None:
        self._transport, self._sandbox = transport, sandbox

    def read(self, path: str) -> bytes:
        return self._transport.call(calls.read_file(self._sandbox, path))

    def read_text(self, path: str) -> str:
        return (self.read(path)).decode()

    def read_chunks(self, path: str) -> Generator[bytes, None]:
        return self._transport.chunks(calls.read_file(self._sandbox, path))

    def write(self, path: str, data: str | bytes | Iterable[bytes], *, mode: int | None = None) -> None:
        """Makes missing folders, and replaces an old file only once the new one is whole."""
        content = data.encode() if isinstance(data, str) else data
        self._transport.call(calls.write_file(self._sandbox, path, mode), content)

    def upload(self, source: LocalPath, path: str, *, mode: int | None = None) -> None:
        """Copies a local file or folder in, as `path`, in flat memory."""
        if not is_folder(source):
            mode = mode_of(source) if mode is None else mode
            self._transport.upload(calls.write_file(self._sandbox, path, mode), source)
        elif mode is None:
            self._transport.copy_folder(FolderCopy.upload(source, self._sandbox, path))
        else:
            raise InvalidInput("a folder's files keep their own modes", "leave out mode")

    def download(self, path: str, destination: LocalPath) -> None:
        """Copies a file or folder out, as `destination`, in flat memory."""
        entry = self.stat(path)
        if entry.kind == "folder":
            self._transport.copy_folder(FolderCopy.download(self._sandbox, path, destination))
        else:
            self._transport.download(calls.read_file(self._sandbox, path), destination, entry.mode)

    def symlink(self, target: str, path: str) -> None:
        self._transport.call(calls.write_file(self._sandbox, path, symlink=target))

    def mkdir(self, path: str, *, mode: int | None = None) -> None:
        self._transport.call(calls.mkdir(self._sandbox, path, mode))

    def stat(self, path: str) -> Entry:
        return self._transport.call(calls.stat(self._sandbox, path))

    def exists(self, path: str) -> bool:
        try:
            self.stat(path)
        except NotFound:
            # Only the file's absence is an answer, not the sandbox's.
            self.stat(".")
            return False
        return True

    def rename(self, path: str, to: str) -> None:
        """Moves a file or folder, in place of any file or empty folder."""
        self._transport.call(calls.rename(self._sandbox, path, to))

    def remove(self, path: str) -> None:
        """Removes a file, a symlink or a whole folder."""
        self._transport.call(calls.remove_file(self._sandbox, path))

    def list(self, path: str = ".", *, recursive: bool = False, glob: str | None = None) -> list[Entry]:
        """What a folder holds; or all below it; or what matches there, such as `**/*.py`."""
        return self._transport.call(calls.list_folder(self._sandbox, path, recursive, glob))
