import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, is_sleeping, python

from napbox import ConnectionFailed, InvalidInput

PRELUDE = """
import asyncio, napbox, os, sys
def servers():
    return open(f"/proc/self/task/{os.getpid()}/children").read().split()
client = napbox.Napbox()
box = client.sandbox("shared")
box.touch()
"""


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def start(script):
    command = [sys.executable, "-uc", PRELUDE + script]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_it_ends_with_a_killed_parent_and_leaves_no_socket(shared):
    with start("print(*servers()); input()") as parent:
        server = int(parent.stdout.readline())
        folder = Path(Path(f"/proc/{server}/cmdline").read_text().split("\0")[4]).parent
        assert folder.stat().st_mode & 0o777 == 0o700
        parent.kill()
        eventually(lambda: not is_alive(server))
    assert not folder.exists()


def test_forked_workers_share_it_and_may_close(shared):
    script = """
other = napbox.AsyncNapbox().sandbox("shared")
asyncio.run(other.touch())
before, workers = servers(), []
for worker in range(4):
    if not (pid := os.fork()):
        for n in range(10):
            assert box.exec(f"echo {worker} {n}").stdout == f"{worker} {n}\\n"
        assert asyncio.run(other.exec(f"echo {worker}")).stdout == f"{worker}\\n"
        assert not servers()
        client.close()
        sys.exit()
    workers.append(pid)
print([os.waitpid(pid, 0)[1] for pid in workers], box.exec("true").ok, servers() == before)
"""
    assert python(PRELUDE + script) == "[0, 0, 0, 0] True True\n"


def test_a_worker_keeps_it_after_the_parent_has_gone(shared):
    script = """
print(*servers())
if not os.fork():
    input()
    print(box.exec("true").ok, servers())
"""
    with start(script) as parent:
        server = int(parent.stdout.readline())
        parent.wait()
        assert parent.communicate("\n")[0] == "True []\n"
    eventually(lambda: not is_alive(server))


def test_a_fork_does_not_keep_the_parent_from_cancelling(shared):
    script = """
hold, release = os.pipe()
with box.stream("sleep 600"):
    if not os.fork():
        os.close(release)
        os.read(hold, 1)
        os._exit(0)
    input()
sys.stdin.read()
"""
    with start(script) as parent:
        eventually(lambda: is_sleeping(shared))
        print(file=parent.stdin, flush=True)
        eventually(lambda: not is_sleeping(shared))
        assert parent.poll() is None


@pytest.mark.parametrize(
    "call", ["box.exec('true')", "asyncio.run(napbox.AsyncNapbox().sandbox('shared').exec('true'))"]
)
def test_a_dead_server_is_replaced(shared, call):
    with start(f"print(*servers()); input(); os.wait(); print({call}.ok)") as parent:
        os.kill(int(parent.stdout.readline()), signal.SIGKILL)
        assert parent.communicate("\n")[0] == "True\n"


def test_a_command_that_was_cut_off_is_not_run_again(shared):
    script = """
print(*servers())
try:
    box.exec("echo ran >> count; sleep 600")
except napbox.ConnectionFailed:
    os.wait()
    print(box.files.read("count"))
"""
    with start(script) as parent:
        server = int(parent.stdout.readline())
        eventually(lambda: is_sleeping(shared))
        os.kill(server, signal.SIGKILL)
        assert parent.communicate()[0] == "b'ran\\n'\n"
    # A command outlives a server that crashes, and other tests look for a sleep of their own.
    shared.stop()


def test_threads_share_a_client(shared):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: int(shared.exec(f"echo {n}").stdout), range(40))) == list(range(40))


def test_a_missing_binary_is_explained(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("NAPBOX_BINARY", str(tmp_path / "absent"))
    with pytest.raises(ConnectionFailed, match="NAPBOX_BINARY"):
        connect().sandboxes()


def test_a_server_that_cannot_start_says_why(connect, monkeypatch):
    monkeypatch.setenv("NAPBOX_IDLE", "soon")
    with pytest.raises(InvalidInput, match="soon"):
        connect().sandboxes()


def test_an_unnamed_sandbox_goes_with_a_crashed_client(shared, home):
    with start("print(client.create(runtime='bash').name); input()") as parent:
        folder = home / "sandboxes" / parent.stdout.readline().strip()
        assert folder.is_dir()
        parent.kill()
    eventually(lambda: not folder.exists())
    assert (home / "sandboxes/shared").is_dir()
