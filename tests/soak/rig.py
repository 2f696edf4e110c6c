"""The soak's own engine and small filesystem, and the three ways of reaching napbox."""

import contextlib
import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

PATIENCE = 120
# What a call that was killed answers: nothing is known of its outcome.
UNKNOWN = {"code": "killed"}


class Rig:
    def __init__(self, programs):
        self.root = Path(tempfile.mkdtemp(prefix="napbox-soak-"))
        self.disk, self.home = self.root / "disk", self.root / "disk/state"
        self.disk.mkdir()
        self.napbox = shutil.copy(programs / "napbox", self.root)
        self.worker = shutil.copy(programs / "examples/worker", self.root)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "soak", self.disk], check=True)
        tags = self.docker(
            "images", "napbox/bash", "--format", "{{.Repository}}:{{.Tag}}", env=os.environ
        ).split()
        self.docker("save", "-o", self.root / "image.tar", *tags, env=os.environ)
        self.env = os.environ | {
            "DOCKER_HOST": f"unix://{self.root}/docker.sock",
            "NAPBOX_HOME": str(self.home),
            "NAPBOX_KEY": "KEY",
            "NAPBOX_IDLE": "2s",
            "NAPBOX_LIFETIME": "15s",
            "NAPBOX_HOUSEKEEPING": "3s",
        }
        self.lock, self.controllers, self.server = threading.Lock(), set(), None
        self.start_engine()
        self.docker("load", "-i", self.root / "image.tar")

    def docker(self, *words, env=None):
        done = subprocess.run(
            ["docker", *words], env=env or self.env, capture_output=True, text=True, timeout=PATIENCE
        )
        return done.stdout if done.returncode == 0 else ""

    def start_engine(self):
        # In a network namespace of its own, or it would delete the main engine's bridge.
        words = f"""unshare --net dockerd --data-root {self.root}/data --exec-root {self.root}/run
            --pidfile {self.root}/pid -H {self.env["DOCKER_HOST"]} --bridge none --iptables=false
            --containerd-namespace {self.root.name.replace("_", "x")}
            --containerd-plugins-namespace soak-plugins"""
        with (self.root / "engine.log").open("a") as log:
            self.engine = subprocess.Popen(words.split(), stdout=log, stderr=log)
        deadline = time.monotonic() + PATIENCE
        while not self.docker("info", "--format", "{{.ServerVersion}}").strip():
            assert time.monotonic() < deadline and self.engine.poll() is None, "the engine did not start"
            time.sleep(0.2)

    def stop_engine(self):
        self.engine.terminate()
        self.engine.wait(PATIENCE)

    def spawn(self, *words):
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            words, env=self.env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
        )
        with self.lock:
            self.controllers = {known for known in self.controllers if known.returncode is None} | {process}
        return process

    def kill_one(self, chance: random.Random):
        with self.lock:
            alive = sorted((it for it in self.controllers if it.poll() is None), key=lambda it: it.pid)
        if alive:
            chance.choice(alive).kill()
        return bool(alive)

    def kill_all(self):
        for process in self.controllers:
            process.kill()
            process.wait()

    def cli(self, *words):
        process = self.spawn(self.napbox, "--json", *words)
        output, _ = process.communicate("", timeout=PATIENCE)
        return UNKNOWN if process.returncode < 0 else json.loads(output or "{}")

    def http(self, method, path, body):
        with self.lock:
            is_down = self.server is None or self.server.poll() is not None
        if is_down:
            # Of two that start at once, one finds the socket taken and exits.
            server = self.spawn(self.napbox, "serve", "--private", "--socket", self.root / "server.sock")
            if server.stdout.readline():
                self.server = server
        connection = http.client.HTTPConnection("localhost")
        try:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(str(self.root / "server.sock"))
            connection.request(
                method, path, body if isinstance(body, bytes) else json.dumps(body), {"Authorization": "KEY"}
            )
            return json.loads(connection.getresponse().read() or "{}")
        except (ConnectionError, FileNotFoundError, http.client.HTTPException):
            return UNKNOWN
        finally:
            connection.close()

    def close(self):
        self.kill_all()
        self.stop_engine()
        for line in reversed(Path("/proc/mounts").read_text().splitlines()):
            if str(self.root) in line.split()[1]:
                subprocess.run(["umount", "-l", line.split()[1]], check=False)
        shutil.rmtree(self.root)


class Library:
    """One long-lived process that uses the library, started again whenever it has been killed."""

    def __init__(self, rig):
        self.rig, self.process = rig, None

    def exec(self, name, script):
        if self.process is None or self.process.poll() is not None:
            self.process = self.rig.spawn(self.rig.worker)
        with contextlib.suppress(BrokenPipeError):
            print(name, script, file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        return json.loads(line) if line.endswith("\n") else UNKNOWN
