"""The `napbox serve` that clients with no URL share. It ends when this process and its forks all have."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading

from . import errors
from ._binary import find_binary
from ._endpoint import Endpoint

# A socket's whole path must fit in 108 bytes.
_LONGEST_TEMP_FOLDER = 70


class PrivateServer:
    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = ""
        self.endpoint: Endpoint | None = None

    def ensure_running(self) -> Endpoint:
        with self._lock:
            if self.endpoint is None or not self._is_listening():
                self._discard()
                self.endpoint = self._start()
            return self.endpoint

    def _is_listening(self) -> bool:
        # A fork cannot wait for its parent's child, but it can knock.
        with socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(f"{self._folder}/socket")
            except (ConnectionRefusedError, FileNotFoundError):
                return False
        return True

    def _discard(self) -> None:
        if self._process:
            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                pipe.close()
            self._process.poll()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process, self._folder, self.endpoint = None, "", None

    def _start(self) -> Endpoint:
        binary, key = find_binary(), secrets.token_hex(32)
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_FOLDER
        self._folder = tempfile.mkdtemp(prefix="napbox-", dir=None if is_short else "/tmp")
        env = os.environ | self._settings | {"NAPBOX_KEY": key}
        try:
            self._process = subprocess.Popen(
                [binary, "serve", "--private", "--socket", f"{self._folder}/socket", "--json"],
                env={
                    name: value
                    for name, value in env.items()
                    if name not in ("NAPBOX_HOST", "NAPBOX_KEY_FILE")
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                # A signal to the whole group must leave the server for the client's own clean-up.
                start_new_session=True,
            )
        except OSError as error:
            self._discard()
            raise errors.ConnectionFailed(f"cannot start napbox: {error}", "check NAPBOX_BINARY") from error
        assert self._process.stdout
        line = self._process.stdout.readline()
        try:
            return Endpoint(json.loads(line)["address"], key)
        except (ValueError, KeyError, TypeError):
            self._discard()
            raise errors.from_answer("napbox serve did not start", line) from None


_servers: dict[frozenset[tuple[str, str]], PrivateServer] = {}


def private_server() -> PrivateServer:
    """One for each set of settings, so that a new client costs no new process."""
    settings = {name: value for name, value in os.environ.items() if name.startswith(("NAPBOX_", "DOCKER_"))}
    return _servers.setdefault(frozenset(settings.items()), PrivateServer(settings))


def locate(url: str | None, key: str | None) -> Endpoint | PrivateServer:
    url = url or os.environ.get("NAPBOX_HOST")
    return Endpoint(url, key or os.environ.get("NAPBOX_KEY")) if url else private_server()


def _renew_locks() -> None:
    # The thread that held one does not exist in a fork.
    for server in _servers.values():
        server._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
