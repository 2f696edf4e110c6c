"""The keyword arguments of sandboxes, commands and runs. They mean what the command line's flags do."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypeAlias, TypedDict

from .units import Duration, SizeLike

Runtime: TypeAlias = Literal["python", "node", "bun", "deno", "bash", "node-python", "media", "browser"]
Language: TypeAlias = Literal["python", "node", "bun", "deno", "bash"]
Network: TypeAlias = Literal["none", "filtered", "open"]
Isolation: TypeAlias = Literal["container", "gvisor", "microvm"]
User: TypeAlias = Literal["sandbox", "root"]
LocalPath: TypeAlias = str | PathLike[str]

CommandLine: TypeAlias = str | Sequence[str]
"""A line for `sh -c`, or a program and its arguments."""


class _Environment(TypedDict, total=False):
    env: Mapping[str, str]


class SandboxOptions(_Environment, total=False):
    """They mean what the flags of `napbox create` do. An empty list clears the list."""

    runtime: Runtime
    image: str
    memory: SizeLike
    cpus: float
    pids: int
    shm: SizeLike
    disk: SizeLike
    idle: Duration
    lifetime: Duration
    grace: Duration
    no_self_stop: bool
    network: Network
    allow: Sequence[str]
    deny: Sequence[str]
    read_only: bool
    user: User
    workspace: LocalPath
    mounts: Sequence[str]
    unset_env: Sequence[str]
    labels: Mapping[str, str]
    install: Sequence[str]
    clear: Sequence[Literal["mount", "allow", "deny", "install", "env", "label"]]
    isolation: Isolation
    require_isolation: bool
    oci_runtime: str


class ExecOptions(_Environment, total=False):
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
