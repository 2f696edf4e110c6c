"""Server-sent events, from bytes."""

import codecs
import json
from base64 import b64decode
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from . import errors
from .events import Event, Gap, Notice, Output, OutputFiles
from .results import Exit, build


def decode_files(body: Mapping[str, Any]) -> dict[str, bytes]:
    return {path: b64decode(data) for path, data in body["files"].items()}


class Decoder:
    def __init__(self, awaits_exit: bool) -> None:
        self._awaits_exit = awaits_exit
        self.start: dict[str, Any] = {}
        self._unfinished = bytearray()
        self._bodies: deque[dict[str, Any]] = deque()
        self._text = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

    @property
    def has_begun(self) -> bool:
        return bool(self.start or self._bodies)

    def feed(self, chunk: bytes) -> None:
        self._unfinished += chunk
        if b"\n" in chunk:
            *lines, self._unfinished = self._unfinished.split(b"\n")
            self._bodies.extend(json.loads(line[5:]) for line in lines if line.startswith(b"data:"))
        if self._bodies and self._bodies[0]["type"] == "start":
            self.start = self._bodies.popleft()

    def finish(self) -> None:
        """Call it once the stream has ended, and has been drained."""
        if self._awaits_exit:
            raise errors.ConnectionFailed("the stream ended before the command did")

    def drain(self) -> Iterator[Event]:
        while self._bodies:
            body = self._bodies.popleft()
            match kind := body["type"]:
                case "stdout" | "stderr":
                    data = b64decode(body["data"])
                    yield Output(kind, data, self._text[kind].decode(data), body["offset"])
                case "gap":
                    yield build(Gap, body)
                case "warning":
                    yield build(Notice, body)
                case "files":
                    yield OutputFiles(decode_files(body), body["missing"])
                case "exit":
                    self._awaits_exit = False
                    yield build(Exit, body)
                case "error":
                    raise errors.from_json(body)
