"""Each request and how to read its answer, with no I/O, for both the blocking and the asyncio client."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote, urlencode

from ._bodies import exec_body, run_body, sandbox_body, temporary_name
from ._decoder import Decoder, decode_files
from .errors import InvalidInput
from .options import CommandLine, ExecOptions, RunOptions, SandboxOptions
from .results import Capability, Checkpoint, CommandInfo, Converged, Entry, Exit, Result, SandboxInfo, build

T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    method: str
    target: str
    parse: Callable[[bytes], T]
    json: object = None
    ends_with_exit: bool = True
    """For a stream: whether one that ends with no exit was cut short."""


@dataclass(frozen=True)
class Detached:
    id: str
    warnings: list[str]


def _at(*segments: str, **query: str | int | None) -> str:
    given = {k: v if isinstance(v, str) else json.dumps(v) for k, v in query.items() if v is not None}
    path = "/".join(quote(segment, safe="") for segment in segments)
    return f"/v1/{path}?{urlencode(given)}" if given else f"/v1/{path}"


def _nothing(_: bytes) -> None:
    return None


def _warnings(answer: bytes) -> list[str]:
    return list(json.loads(answer or "{}").get("warnings", []))


def _one(kind: type[T]) -> Callable[[bytes], T]:
    return lambda answer: build(kind, json.loads(answer))


def _many(kind: type[T]) -> Callable[[bytes], list[T]]:
    return lambda answer: [build(kind, item) for item in json.loads(answer)]


def _result(answer: bytes) -> Result:
    body = json.loads(answer)
    return build(Result, body, files=decode_files(body))


def _commands(answer: bytes) -> list[CommandInfo]:
    return [
        build(CommandInfo, it, exit=it.get("exit") and build(Exit, it["exit"])) for it in json.loads(answer)
    ]


def run(code: str | None, options: RunOptions) -> Call[Result]:
    return Call("POST", _at("run"), _result, run_body(code, options))


def run_stream(code: str | None, options: RunOptions) -> Call[None]:
    return Call("POST", _at("run", "stream"), _nothing, run_body(code, options))


def write_input(stream: Decoder, **query: int) -> Call[None]:
    if not stream.start.get("input"):
        raise InvalidInput("this stream takes no input", "pass open_stdin=True")
    return Call("POST", _at("inputs", stream.start["input"], **query), _nothing)


def capabilities() -> Call[list[Capability]]:
    return Call("GET", _at("capabilities"), _many(Capability))


def sandboxes() -> Call[list[SandboxInfo]]:
    return Call("GET", _at("sandboxes"), _many(SandboxInfo))


def create(
    name: str | None, tag: str | None, force: bool, replace: bool, options: SandboxOptions
) -> Call[Converged]:
    query = {"force": force, "replace": replace, "from": tag, "temporary": name is None}
    target = _at("sandboxes", temporary_name() if name is None else name, **query)
    return Call("PUT", target, _one(Converged), sandbox_body(options))


def update(name: str, force: bool, options: SandboxOptions) -> Call[Converged]:
    return Call("PATCH", _at("sandboxes", name, force=force), _one(Converged), sandbox_body(options))


def inspect(name: str) -> Call[SandboxInfo]:
    return Call("GET", _at("sandboxes", name), _one(SandboxInfo))


def touch(name: str) -> Call[list[str]]:
    return Call("POST", _at("sandboxes", name, "touch"), _warnings)


def stop(name: str) -> Call[None]:
    return Call("POST", _at("sandboxes", name, "stop"), _nothing)


def remove(name: str) -> Call[None]:
    return Call("DELETE", _at("sandboxes", name), _nothing)


def fork(name: str, new: str) -> Call[Converged]:
    return Call("POST", _at("sandboxes", name, "fork"), _one(Converged), {"sandbox": new})


def exec(name: str, command: CommandLine, options: ExecOptions) -> Call[Result]:
    return Call("POST", _at("sandboxes", name, "exec"), _result, exec_body(command, options))


def exec_stream(name: str, command: CommandLine, options: ExecOptions) -> Call[None]:
    return Call("POST", _at("sandboxes", name, "exec", "stream"), _nothing, exec_body(command, options))


def detach(name: str, command: CommandLine, options: ExecOptions) -> Call[Detached]:
    target = _at("sandboxes", name, "commands")
    body = exec_body(command, options)
    return Call("POST", target, lambda answer: Detached(json.loads(answer)["id"], _warnings(answer)), body)


def commands(name: str) -> Call[list[CommandInfo]]:
    return Call("GET", _at("sandboxes", name, "commands"), _commands)


def logs(name: str, id: str, offset: int, follow: bool) -> Call[None]:
    target = _at("sandboxes", name, "commands", id, "logs", offset=offset, follow=follow, encoding="base64")
    return Call("GET", target, _nothing, ends_with_exit=follow)


def wait(name: str, id: str) -> Call[Exit]:
    return Call("GET", _at("sandboxes", name, "commands", id, "wait"), _one(Exit))


def kill(name: str, id: str, signal: int | None) -> Call[None]:
    return Call("POST", _at("sandboxes", name, "commands", id, "kill", signal=signal), _nothing)


def read_file(name: str, path: str) -> Call[bytes]:
    return Call("GET", _at("sandboxes", name, "files", path=path), bytes)


def write_file(name: str, path: str, mode: int | None = None, symlink: str | None = None) -> Call[None]:
    return Call("PUT", _at("sandboxes", name, "files", path=path, mode=mode, symlink=symlink), _nothing)


def remove_file(name: str, path: str) -> Call[None]:
    return Call("DELETE", _at("sandboxes", name, "files", path=path), _nothing)


def rename(name: str, path: str, to: str) -> Call[None]:
    return Call("POST", _at("sandboxes", name, "rename", path=path, to=to), _nothing)


def list_folder(name: str, path: str, recursive: bool, glob: str | None) -> Call[list[Entry]]:
    target = _at("sandboxes", name, "folders", path=path, recursive=recursive, glob=glob)
    return Call("GET", target, _many(Entry))


def mkdir(name: str, path: str, mode: int | None) -> Call[None]:
    return Call("PUT", _at("sandboxes", name, "folders", path=path, mode=mode), _nothing)


def stat(name: str, path: str) -> Call[Entry]:
    return Call("GET", _at("sandboxes", name, "stat", path=path), _one(Entry))


def checkpoint(name: str, tag: str) -> Call[Checkpoint]:
    return Call("PUT", _at("checkpoints", tag), _one(Checkpoint), {"sandbox": name})


def checkpoints() -> Call[list[Checkpoint]]:
    return Call("GET", _at("checkpoints"), _many(Checkpoint))


def remove_checkpoint(tag: str) -> Call[None]:
    return Call("DELETE", _at("checkpoints", tag), _nothing)


def export_checkpoint(tag: str) -> Call[bytes]:
    return Call("GET", _at("checkpoints", tag, "archive"), bytes)


def import_checkpoint(tag: str | None) -> Call[Checkpoint]:
    return Call("POST", _at("checkpoints", tag=tag), _one(Checkpoint))
