"""The keyword arguments of sandboxes, commands and runs. They mean what the command line's flags do."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ._bases import Environment, LocalPath
from ._schema import Isolation, Language, Network, Runtime, SandboxOptions, User
from .units import Duration, SizeLike

__all__ = [
    "CommandLine",
    "ExecOptions",
    "Isolation",
    "Language",
    "LocalPath",
    "Network",
    "RunOptions",
    "Runtime",
    "SandboxOptions",
    "User",
]

CommandLine: TypeAlias = str | Sequence[str]
"""A line for `sh -c`, or a program and its arguments."""


class ExecOptions(Environment, total=False):
    """How to run one command."""

    secrets: Mapping[str, str]
    cwd: str
    timeout: Duration
    stdin: str | bytes
    open_stdin: bool
    terminal: tuple[int, int]
    max_output: SizeLike


class RunOptions(SandboxOptions, ExecOptions, total=False):
    """One run, of code or else of `command`. Its `env` is for that run alone."""

    command: CommandLine
    language: Language
    filename: str
    args: Sequence[str]
    sandbox: str
    persistent: bool
    fresh: bool
    files: Mapping[str, str | bytes]
    outputs: Sequence[str]
