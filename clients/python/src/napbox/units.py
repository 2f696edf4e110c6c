"""Sizes and durations. Each carries its unit, so a bare number is refused."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self, TypeAlias


@dataclass(frozen=True, order=True, kw_only=True)
class Size:
    """A number of bytes, such as `Size.mib(512)`."""

    bytes: int

    @classmethod
    def kib(cls, count: float) -> Self:
        return cls(bytes=int(count * 2**10))

    @classmethod
    def mib(cls, count: float) -> Self:
        return cls(bytes=int(count * 2**20))

    @classmethod
    def gib(cls, count: float) -> Self:
        return cls(bytes=int(count * 2**30))

    def __str__(self) -> str:
        return f"{self.bytes}B"


SizeLike: TypeAlias = Size | str
"""A `Size`, or text such as "512MiB"."""

Duration: TypeAlias = timedelta | str
"""A `timedelta`, or text such as "30s". A timeout may also be "off"."""


def size_text(name: str, value: object) -> str:
    if not isinstance(value, Size | str):
        raise TypeError(f'{name} needs a unit: write "512MiB" or Size.mib(512), not {value!r}')
    return str(value)


def duration_text(name: str, value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value // timedelta(microseconds=1)}us"
    if not isinstance(value, str):
        raise TypeError(f'{name} needs a unit: write "30s" or timedelta(seconds=30), not {value!r}')
    return value
