"""This machine's side of uploads and downloads."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .options import LocalPath

CHUNK = 512 << 10


def is_folder(path: LocalPath) -> bool:
    return Path(path).is_dir()


def mode_of(path: LocalPath) -> int | None:
    """The mode for a copy of a file, which its owner can always replace. A pipe has none to pass on."""
    return Path(path).stat().st_mode & 0o777 | 0o600 if Path(path).is_file() else None


def open_source(path: LocalPath) -> BinaryIO:
    return open(path, "rb")


@contextmanager
def replacing(path: LocalPath, mode: int) -> Iterator[BinaryIO]:
    """A file that takes the path only once it is whole. It is no more open than one that it replaces."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder, so name a file in it", str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = mode_of(target) or mode & 0o777 | 0o600
    partial = target.with_name(f".napbox-{secrets.token_hex(8)}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
