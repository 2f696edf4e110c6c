"""What the server answers. Times are in RFC 3339."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ._schema import Capability, Checkpoint, CommandInfo, Converged, Entry, Exit, Result, SandboxInfo, Spec

__all__ = [
    "Capability",
    "Checkpoint",
    "CommandInfo",
    "Converged",
    "Entry",
    "Exit",
    "Result",
    "SandboxInfo",
    "Spec",
    "build",
]

T = TypeVar("T")


def build(kind: type[T], body: Mapping[str, Any], **decoded: object) -> T:
    """Ignores unknown fields, so that a newer server can add some."""
    known = vars(kind)["__dataclass_fields__"]
    return kind(**{name: value for name, value in body.items() if name in known} | decoded)
