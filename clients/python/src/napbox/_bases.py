"""What the generated types build on."""

from collections.abc import Mapping
from os import PathLike
from typing import TypeAlias, TypedDict

LocalPath: TypeAlias = str | PathLike[str]


class Environment(TypedDict, total=False):
    """A run's options have this field twice over, which a TypedDict allows only from a shared base."""

    env: Mapping[str, str]


class Ending:
    exit_code: int
    cancelled: bool
    cut_off: str | None

    @property
    def ok(self) -> bool:
        """Whether it ran to its end and exited with 0."""
        return self.exit_code == 0 and self.cut_off is None and not self.cancelled
