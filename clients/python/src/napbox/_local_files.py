"""This machine's side of uploads and downloads."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .options import LocalPath

CHUNK = 512 << 10


def is_folder(path: LocalPath) -> bool:
    return Path(path).is_dir()


def open_source(path: LocalPath) -> BinaryIO:
    return open(path, "rb")


@contextmanager
def replacing(path: LocalPath) -> Iterator[BinaryIO]:
    """A file that takes the path only once it is whole."""
    partial = Path(path).with_name(f".napbox-{secrets.token_hex(8)}")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
