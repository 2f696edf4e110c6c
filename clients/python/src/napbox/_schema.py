"""The server's types. scripts/generate-clients writes this file from its OpenAPI document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypeAlias, TypedDict

from ._bases import Ending, Environment, LocalPath
from .units import Duration, SizeLike

Runtime: TypeAlias = Literal["python", "node", "bun", "deno", "bash", "node-python", "media", "browser"]
Language: TypeAlias = Literal["python", "node", "bun", "deno", "bash"]
Network: TypeAlias = Literal["none", "filtered", "open"]
Isolation: TypeAlias = Literal["container", "gvisor", "microvm"]
User: TypeAlias = Literal["sandbox", "root"]
SIZE_OPTIONS = ("disk", "memory", "shm")
DURATION_OPTIONS = ("grace", "idle", "lifetime")


class SandboxOptions(Environment, total=False):
    """The options of a sandbox. What is left out means no change to `update`. To `create` it means the
    default, but for the deadlines, variables and labels of a sandbox that exists, which stay."""

    allow: Sequence[str]
    """A host that a filtered network may reach: a name, *.suffix or an address, with an optional :port"""
    clear: Sequence[Literal["mount", "allow", "deny", "install", "env", "label"]]
    """Empty a list first: mount, allow, deny, install, env or label"""
    cpus: float
    """CPUs, whole or not (default 1)"""
    deny: Sequence[str]
    """A host that it may not reach, whatever is allowed"""
    disk: SizeLike
    """A limit on all that it writes or is sent, but for :rw mounts (default 10g)"""
    grace: Duration
    """Time between TERM and KILL at a stop (default 10s)"""
    idle: Duration
    """Stop when nothing has run for this long, or off. An open shell or a background process counts as
    running (default 5m)"""
    image: str
    """Any other image"""
    install: Sequence[str]
    """A package to have installed; a prefix of pip:, npm: or system: picks the manager"""
    isolation: Isolation
    """One of container (the default), gvisor or microvm"""
    labels: Mapping[str, str]
    """A label of your own, by which to select sandboxes"""
    lifetime: Duration
    """Stop this long after creation once nothing runs, and one idle timeout later whatever runs; or off
    (default 1h)"""
    memory: SizeLike
    """Memory, with no swap (default 512m)"""
    mounts: Sequence[str]
    """A host path to show inside, read-only unless it ends in :rw"""
    network: Network
    """One of none (the default), filtered or open"""
    no_self_stop: bool
    """Leave the deadlines to `napbox sweep`"""
    oci_runtime: str
    """Another OCI runtime of the engine's, for which napbox claims nothing"""
    pids: int
    """Processes and threads (default 512)"""
    read_only: bool
    """Make the root filesystem read-only"""
    require_isolation: bool
    """Fail unless the sandbox has hardware isolation"""
    runtime: Runtime
    """One of python, node, bun, deno, bash, node-python (the default), media or browser"""
    shm: SizeLike
    """The size of /dev/shm (default 64m)"""
    unset_env: Sequence[str]
    """A variable to remove, where the others are kept"""
    user: User
    """Who commands run as: sandbox (the default), or root with no capability"""
    workspace: LocalPath
    """A folder of your own to use as the workspace; it is never deleted"""


class Spec(TypedDict):
    """All that defines a sandbox. `Options` says what each field means."""

    runtime: NotRequired[Runtime]
    """One of napbox's own images."""
    image: NotRequired[str]
    """Any image, by reference."""
    allow: list[str]
    cpus: float
    deny: list[str]
    disk: str
    emulated: bool
    """Whether a microVM runs under software emulation, which is no hardware isolation."""
    env: dict[str, str]
    grace: str
    idle: str
    isolation: Isolation
    labels: dict[str, str]
    lifetime: str
    memory: str
    mounts: list[str]
    network: Network
    oci_runtime: str | None
    packages: list[str]
    pids: int
    read_only: bool
    self_stop: bool
    shm: str
    user: User
    workspace: str | None


@dataclass(frozen=True, kw_only=True)
class Exit(Ending):
    """How a command ended."""

    cancelled: bool
    """Whether it was cancelled."""
    cut_off: Literal["lifetime", "stop", "disk"] | None = None
    """What the sandbox cut it short for."""
    duration_ms: int
    """How long it ran."""
    exit_code: int
    """Its status as a shell gives it: 128 plus the number of a signal that killed it, and 124 for a
    timeout. It is never 0 for a command that was cut short."""
    oom_killed: bool
    """Whether the kernel killed it, or a process of its tree, for lack of memory."""
    output_open: bool = False
    """Whether a process that it left running can still write to its output. What that writes later is not
    included."""
    signal: int | None = None
    """The signal that killed it."""
    timed_out: bool
    """Whether its timeout killed it."""


@dataclass(frozen=True, kw_only=True)
class Result(Exit):
    """How a command or a run ended, and what it printed. Only a run has files."""

    stderr: str
    """Its standard error, likewise."""
    stdout: str
    """Its standard output. Of one that is over the cap there are both ends, and a line that marks the
    gap."""
    truncated: bool
    """Whether any output is missing."""
    files: dict[str, bytes]
    """The contents of the fetched files, by path. In JSON they are base64."""
    missing: dict[str, str]
    """The outputs that could not be had, each with the reason."""
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class SandboxInfo:
    """A sandbox at one moment. Times are in RFC 3339."""

    container_id: str | None = None
    """The engine's id of its container."""
    created_at: str | None = None
    """When its container was made."""
    disk_used: int | None = None
    """Bytes of disk in use, when they were last measured."""
    hard_deadline: str | None = None
    """When it stops whatever runs."""
    idle_deadline: str | None = None
    """When it stops if nothing more runs. There is none while something does."""
    lifetime_deadline: str | None = None
    """When its lifetime ends."""
    limits_enforced: bool
    """Whether the spec's memory, CPU and pids limits are in force."""
    memory_used: int | None = None
    """Bytes of memory in use."""
    name: str
    """Its name."""
    problem: str | None = None
    """What kept napbox from knowing more."""
    running: list[str]
    """What runs in it."""
    spec: Spec
    """Its spec."""
    state: Literal["running", "stopped", "retired"]
    """Its state."""
    stop_reason: str | None = None
    """Why it is not running: `idle`, `lifetime`, `requested`, `oom` or `crashed`."""
    workspace: str
    """Its workspace on the host."""


@dataclass(frozen=True, kw_only=True)
class Converged(SandboxInfo):
    """A sandbox, with what it took to get it."""

    outcome: Literal["created", "reused", "restarted", "adjusted", "rebuilt"]
    reasons: list[str]
    warnings: list[str] = field(default_factory=list)
    """Left out when there are none."""


@dataclass(frozen=True, kw_only=True)
class CommandInfo:
    """One line of `napbox ps`."""

    command: str
    """The start of its command line."""
    exit: Exit | None = None
    """How it ended, if it has and that was recorded."""
    id: str
    """Its id."""
    started_at: str
    """When it started, in RFC 3339."""
    state: Literal["running", "background", "exited", "lost"]
    """Its state."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A name in a sandbox."""

    kind: Literal["file", "folder", "symlink", "other"]
    """What it is."""
    mode: int
    """Its permission bits."""
    modified_ms: int
    """When it last changed, in milliseconds since the Unix epoch."""
    name: str
    """Its last component."""
    path: str = ""
    """Its path below the folder that was listed. Outside a listing it is the name."""
    size: int
    """Its length in bytes."""
    target: str | None = None
    """A symlink's target."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A saved sandbox."""

    created_at: str
    """When, in RFC 3339."""
    problem: str | None = None
    """Why it cannot be used; the other fields then say nothing. Left out if it can."""
    sandbox: str
    """The sandbox that it was taken of."""
    spec: Spec
    """The spec that a sandbox made from it starts with."""
    tag: str
    """Its tag."""


@dataclass(frozen=True, kw_only=True)
class Capability:
    """What one isolation level offers on this host."""

    available: bool
    """Whether a sandbox can have it."""
    checkpoint: bool
    """Whether its sandboxes can be checkpointed."""
    checkpoint_restarts_workload: bool
    """Whether a checkpoint ends the running processes."""
    hardware_isolated: bool
    """Whether the CPU keeps the sandbox from the host: true only for a microVM under KVM that has been seen
    to boot."""
    isolation: Isolation
    """The level."""
    reason: str | None = None
    """Why not."""
