"""The events of a stream."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .results import Exit


@dataclass(frozen=True)
class Output:
    """`data` is byte for byte, `text` has whole characters, and `offset` is where logs would resume."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    offset: int


@dataclass(frozen=True)
class Gap:
    """So many bytes were no longer kept."""

    missed: int
    offset: int


@dataclass(frozen=True)
class Notice:
    """A warning: something that the user may not expect."""

    message: str


@dataclass(frozen=True)
class OutputFiles:
    """A run's `outputs`, and why any is missing. It comes before the exit."""

    files: dict[str, bytes]
    missing: dict[str, str]


Event: TypeAlias = Output | Gap | Notice | OutputFiles | Exit
