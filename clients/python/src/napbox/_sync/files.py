"""A sandbox's workspace."""

from collections.abc import Generator, Iterable

from .. import _calls as calls
from ..options import LocalPath
from ..results import Entry
from .transport import Transport


class Files:
    """Paths are relative to the workspace. These work on a stopped sandbox too."""

    def __init__(self, transport: Transport, sandbox: str) -> None:
        self._transport, self._sandbox = transport, sandbox

    def read(self, path: str) -> bytes:
        return self._transport.call(calls.read_file(self._sandbox, path))

    def read_text(self, path: str) -> str:
        return self.read(path).decode()

    def read_chunks(self, path: str) -> Generator[bytes, None, None]:
        return self._transport.chunks(calls.read_file(self._sandbox, path))

    def write(self, path: str, data: str | bytes | Iterable[bytes], *, mode: int | None = None) -> None:
        """Makes missing folders, and replaces an old file only once the new one is whole."""
        content = data.encode() if isinstance(data, str) else data
        self._transport.call(calls.write_file(self._sandbox, path, mode), content)

    def upload(self, source: LocalPath, path: str, *, mode: int | None = None) -> None:
        """Copies a local file in, in flat memory."""
        self._transport.upload(calls.write_file(self._sandbox, path, mode), source)

    def download(self, path: str, destination: LocalPath) -> None:
        """Copies a file out, in flat memory."""
        self._transport.download(calls.read_file(self._sandbox, path), destination)

    def symlink(self, target: str, path: str) -> None:
        self._transport.call(calls.write_file(self._sandbox, path, symlink=target))

    def mkdir(self, path: str, *, mode: int | None = None) -> None:
        self._transport.call(calls.mkdir(self._sandbox, path, mode))

    def stat(self, path: str) -> Entry:
        return self._transport.call(calls.stat(self._sandbox, path))

    def remove(self, path: str) -> None:
        """Removes a file, a symlink or a whole folder."""
        self._transport.call(calls.remove_file(self._sandbox, path))

    def list(self, path: str = ".") -> list[Entry]:
        return self._transport.call(calls.list_folder(self._sandbox, path))
