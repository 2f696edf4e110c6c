"""What the server answers. Times are in RFC 3339."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

from .options import Isolation, Network, Runtime, User

T = TypeVar("T")


def build(kind: type[T], body: Mapping[str, Any], **decoded: object) -> T:
    """Ignores unknown fields, so that a newer server can add some."""
    known = vars(kind)["__dataclass_fields__"]
    return kind(**{name: value for name, value in body.items() if name in known} | decoded)


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How a command ended. `exit_code` is as a shell gives it, and 124 for a timeout."""

    exit_code: int
    signal: int | None = None
    timed_out: bool
    cancelled: bool
    oom_killed: bool
    cut_off: Literal["lifetime", "stop", "disk"] | None = None
    duration_ms: int
    output_open: bool = False
    """Whether a process that it left running can still write to its output."""

    @property
    def ok(self) -> bool:
        """Whether it ran to its end and exited with 0."""
        return self.exit_code == 0 and self.cut_off is None and not self.cancelled


@dataclass(frozen=True, kw_only=True)
class Result(Exit):
    """An exit with its output. `files` has a run's `outputs`, and `missing` says why any is not there."""

    stdout: str
    stderr: str
    truncated: bool
    files: dict[str, bytes]
    missing: dict[str, str]
    warnings: list[str]


class Spec(TypedDict):
    """All that defines a sandbox."""

    runtime: NotRequired[Runtime]
    image: NotRequired[str]
    memory: str
    cpus: float
    pids: int
    shm: str
    disk: str
    packages: list[str]
    idle: str
    lifetime: str
    grace: str
    env: dict[str, str]
    labels: dict[str, str]
    network: Network
    allow: list[str]
    deny: list[str]
    read_only: bool
    user: User
    mounts: list[str]
    workspace: str | None
    self_stop: bool
    isolation: Isolation
    oci_runtime: str | None
    emulated: bool


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox at one moment."""

    name: str
    state: Literal["running", "stopped", "retired"]
    workspace: str
    spec: Spec
    limits_enforced: bool
    running: list[str]
    container_id: str | None = None
    stop_reason: str | None = None
    created_at: str | None = None
    idle_deadline: str | None = None
    lifetime_deadline: str | None = None
    hard_deadline: str | None = None
    memory_used: int | None = None
    disk_used: int | None = None
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Converged(SandboxInfo):
    """A sandbox, with what it took to get it."""

    outcome: Literal["created", "reused", "restarted", "adjusted", "rebuilt"]
    reasons: list[str]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class CommandInfo:
    """A command that runs, or that ended unattended."""

    id: str
    command: str
    started_at: str
    state: Literal["running", "background", "exited", "lost"]
    exit: Exit | None = None


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A name in a workspace."""

    name: str
    kind: Literal["file", "folder", "symlink", "other"]
    size: int
    mode: int
    modified_ms: int
    target: str | None = None


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A saved sandbox."""

    tag: str
    sandbox: str
    created_at: str
    spec: Spec
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Capability:
    """What one isolation level offers on the server's host."""

    isolation: Isolation
    available: bool
    hardware_isolated: bool
    checkpoint: bool
    checkpoint_restarts_workload: bool
    reason: str | None = None
