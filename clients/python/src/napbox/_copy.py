"""Copying folders, by the napbox binary, which keeps modes and links and confines what a sandbox sends."""

import os
import subprocess
from dataclasses import dataclass

from ._binary import find_binary
from ._endpoint import Endpoint
from .errors import from_answer, warn
from .options import LocalPath

_WARNING = "napbox: "


@dataclass(frozen=True)
class FolderCopy:
    """What the source holds goes into the destination. Both are in the words of `napbox cp`."""

    source: str
    destination: str

    @classmethod
    def upload(cls, source: LocalPath, sandbox: str, path: str) -> "FolderCopy":
        return cls(_contents(os.path.realpath(source)), f"{sandbox}:{path}")

    @classmethod
    def download(cls, sandbox: str, path: str, destination: LocalPath) -> "FolderCopy":
        return cls(f"{sandbox}:{_contents(path)}", os.path.join(os.getcwd(), destination))

    def arguments(self) -> list[str]:
        return [find_binary(), "--json", "cp", "--", self.source, self.destination]


def _contents(folder: str) -> str:
    return os.path.join(folder, ".")


def environment(endpoint: Endpoint) -> dict[str, str]:
    return os.environ | {"NAPBOX_HOST": endpoint.url, "NAPBOX_KEY": endpoint.key or ""}


def conclude(finished: subprocess.CompletedProcess[bytes]) -> None:
    if finished.returncode != 0:
        raise from_answer("napbox cp failed", finished.stdout or finished.stderr)
    for line in finished.stderr.decode(errors="replace").splitlines():
        warn(line.removeprefix(_WARNING))
