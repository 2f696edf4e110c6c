"""napbox's own failures. A command that ran and failed is a result, not an error."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar


class NapboxError(Exception):
    """`code` is for programs, `message` for people, and `fix` is the way out where one is known."""

    code: str = "unknown"
    _by_code: ClassVar[dict[str, type["NapboxError"]]] = {}

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message, fix)
        self.message, self.fix = message, fix

    def __init_subclass__(cls) -> None:
        NapboxError._by_code.setdefault(cls.code, cls)

    def __str__(self) -> str:
        return f"{self.message}; {self.fix}" if self.fix else self.message


class NapboxWarning(UserWarning):
    """Something that the user may not expect, from a call whose result has no place for it."""


def warn(message: str) -> None:
    warnings.warn(message, NapboxWarning, stacklevel=2)


def from_json(body: Mapping[str, Any]) -> NapboxError:
    error = NapboxError._by_code.get(body["code"], NapboxError)(body["message"], body.get("fix"))
    # A newer server may have codes that have no class here.
    error.code = body["code"]
    return error


def from_answer(source: str, body: bytes) -> NapboxError:
    try:
        return from_json(json.loads(body))
    except (ValueError, KeyError, TypeError):
        return ConnectionFailed(f"{source}: {body[:200].decode(errors='replace').strip() or 'no answer'}")


class ConnectionFailed(NapboxError):
    """The server could not be started or reached, or broke off. A command may have run."""

    code = "connection_failed"


class InvalidInput(NapboxError):
    """An argument or a setting is malformed, or cannot be honoured."""

    code = "invalid_input"


class NotFound(NapboxError):
    """No sandbox, command or file has that name."""

    code = "not_found"


class Busy(NapboxError):
    """The change would cut off running work."""

    code = "busy"


class EngineUnavailable(NapboxError):
    """No container engine answers."""

    code = "engine_unavailable"


class EngineFailed(NapboxError):
    """The engine refused or failed."""

    code = "engine"


class ImageUnavailable(NapboxError):
    """An image could not be pulled or built."""

    code = "image_unavailable"


class InstallFailed(NapboxError):
    """A package manager failed."""

    code = "install_failed"


class LimitsUnavailable(NapboxError):
    """This host would accept a limit and not enforce it."""

    code = "limits_unavailable"


class CommandNotFound(NapboxError):
    """The program does not exist in the sandbox. It never ran."""

    code = "command_not_found"


class CommandNotRunnable(NapboxError):
    """The program exists and cannot be executed. It never ran."""

    code = "command_not_runnable"


class NotStarted(NapboxError):
    """The command never ran, for another reason."""

    code = "not_started"


class Lost(NapboxError):
    """The sandbox vanished under a command that may have started."""

    code = "lost"


class Unresponsive(NapboxError):
    """The sandbox's watchdog does not answer, or makes no sense."""

    code = "unresponsive"


class OutsideWorkspace(NapboxError):
    """A path leads out of the workspace."""

    code = "outside_workspace"


class PermissionDenied(NapboxError):
    """The sandbox's user may not do that to the file."""

    code = "permission_denied"


class IsAFolder(NapboxError):
    """The call is for a file, and the path is a folder."""

    code = "is_a_folder"


class TooLarge(NapboxError):
    """An input or output is past its size limit."""

    code = "too_large"


class HostFull(NapboxError):
    """`max_sandboxes` or `min_free_disk` forbids another sandbox."""

    code = "host_full"


class IsolationRequired(NapboxError):
    """Hardware isolation is required, and cannot be had."""

    code = "isolation_required"


class IsolationUnavailable(NapboxError):
    """The isolation level that was asked for is not available here."""

    code = "isolation_unavailable"


class Unauthorized(NapboxError):
    """A server got no key, or a wrong one."""

    code = "unauthorized"


class Forbidden(NapboxError):
    """A server's policy forbids the request."""

    code = "forbidden"


class TooManyRequests(NapboxError):
    """A server's queue is full."""

    code = "too_many_requests"


class IoFailed(NapboxError):
    """A file on the host could not be read or written."""

    code = "io"
