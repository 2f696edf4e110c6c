"""Keyword arguments as the server's JSON."""

import os
import secrets
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from ._schema import DURATION_OPTIONS, SIZE_OPTIONS
from .options import CommandLine, ExecOptions, RunOptions, SandboxOptions
from .units import duration_text, size_text

_SIZES = {*SIZE_OPTIONS, "max_output"}
_DURATIONS = {*DURATION_OPTIONS, "timeout"}
_SANDBOX = SandboxOptions.__optional_keys__
_EXEC = ExecOptions.__optional_keys__


def as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


def _base64(data: str | bytes) -> str:
    return b64encode(as_bytes(data)).decode()


def _value(name: str, value: object) -> object:
    if name in _SIZES:
        return size_text(name, value)
    if name in _DURATIONS:
        return duration_text(name, value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_value(name, item) for item in value]
    return value


def _fields(given: Mapping[str, object], known: frozenset[str]) -> dict[str, Any]:
    if unknown := given.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return {name: _value(name, value) for name, value in given.items() if value is not None}


def sandbox_body(options: SandboxOptions) -> dict[str, Any]:
    return _fields(options, _SANDBOX)


def exec_body(command: CommandLine | None, options: Mapping[str, object]) -> dict[str, Any]:
    body = _fields(options, _EXEC)
    body |= {"command": _value("command", command), "encoding": "base64"}
    if "stdin" in body:
        body["stdin_base64"] = _base64(body.pop("stdin"))
    return body


def run_body(code: str | None, options: RunOptions) -> dict[str, Any]:
    body = _fields(options, RunOptions.__optional_keys__)
    manner = {name: body.pop(name) for name in _EXEC & body.keys()}
    body["options"] = {name: body.pop(name) for name in _SANDBOX & body.keys()}
    body["exec"] = exec_body(body.pop("command", None), manner)
    body["files"] = [{"path": path, "base64": _base64(data)} for path, data in body.get("files", {}).items()]
    return body | {"code": code}


def temporary_name() -> str:
    return f"temp-{secrets.token_hex(6)}"
