"""Sandboxes that stop themselves."""

from ._async.checkpoints import AsyncCheckpoints
from ._async.client import AsyncNapbox
from ._async.command import AsyncCommand
from ._async.files import AsyncFiles
from ._async.sandbox import AsyncSandbox
from ._async.stream import AsyncStream
from ._sync.checkpoints import Checkpoints
from ._sync.client import Napbox
from ._sync.command import Command
from ._sync.files import Files
from ._sync.sandbox import Sandbox
from ._sync.stream import Stream
from .errors import (
    Busy,
    CommandNotFound,
    CommandNotRunnable,
    ConnectionFailed,
    EngineFailed,
    EngineUnavailable,
    Forbidden,
    HostFull,
    ImageUnavailable,
    InstallFailed,
    InvalidInput,
    IoFailed,
    IsAFolder,
    IsolationRequired,
    IsolationUnavailable,
    LimitsUnavailable,
    Lost,
    NapboxError,
    NapboxWarning,
    NotFound,
    NotStarted,
    OutsideWorkspace,
    PermissionDenied,
    TooLarge,
    TooManyRequests,
    Unauthorized,
    Unresponsive,
)
from .events import Event, Gap, Notice, Output, OutputFiles
from .options import ExecOptions, RunOptions, SandboxOptions
from .results import Capability, Checkpoint, CommandInfo, Converged, Entry, Exit, Result, SandboxInfo, Spec
from .units import Size

__all__ = [
    "AsyncCheckpoints",
    "AsyncCommand",
    "AsyncFiles",
    "AsyncNapbox",
    "AsyncSandbox",
    "AsyncStream",
    "Busy",
    "Capability",
    "Checkpoint",
    "Checkpoints",
    "Command",
    "CommandInfo",
    "CommandNotFound",
    "CommandNotRunnable",
    "ConnectionFailed",
    "Converged",
    "EngineFailed",
    "EngineUnavailable",
    "Entry",
    "Event",
    "ExecOptions",
    "Exit",
    "Files",
    "Forbidden",
    "Gap",
    "HostFull",
    "ImageUnavailable",
    "InstallFailed",
    "InvalidInput",
    "IoFailed",
    "IsAFolder",
    "IsolationRequired",
    "IsolationUnavailable",
    "LimitsUnavailable",
    "Lost",
    "Napbox",
    "NapboxError",
    "NapboxWarning",
    "NotFound",
    "NotStarted",
    "Notice",
    "Output",
    "OutputFiles",
    "OutsideWorkspace",
    "PermissionDenied",
    "Result",
    "RunOptions",
    "Sandbox",
    "SandboxInfo",
    "SandboxOptions",
    "Size",
    "Spec",
    "Stream",
    "TooLarge",
    "TooManyRequests",
    "Unauthorized",
    "Unresponsive",
]
