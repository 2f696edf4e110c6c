import asyncio
import inspect
import json
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterable
from contextlib import contextmanager
from pathlib import Path

# The one that the wheel installed.
BINARY = str(Path(sys.executable).with_name("napbox"))
KEY = "a-key-that-only-these-tests-use"


def eventually(condition):
    """Waits for something that happens in another process. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def python(source, *arguments, **env):
    command = [sys.executable, "-c", source, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True, check=True).stdout


def is_sleeping(box):
    return "sleep" in box.exec("cat /proc/[0-9]*/comm").stdout.split()


def remove_sandboxes(home):
    for folder in [home, *home.glob("tenants/*")]:
        env = os.environ | {"NAPBOX_HOME": str(folder)}
        subprocess.run([BINARY, "rm", "--all", "--yes"], env=env, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def serving(*arguments, **env):
    command = [BINARY, "serve", "--json", "--key", KEY, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["address"]
        finally:
            server.kill()


class Blocking:
    """Shows the asyncio client as the blocking one, so that each test covers both."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _wrap(self, value):
        if inspect.isawaitable(value):
            return self._wrap(self._loop.run_until_complete(asyncio.ensure_future(value, loop=self._loop)))
        if inspect.ismethod(value):
            return lambda *args, **kwargs: self._wrap(value(*args, **kwargs))
        is_async = type(value).__name__.startswith("Async") or isinstance(value, AsyncIterable)
        return Blocking(value, self._loop) if is_async else value

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __enter__(self):
        return self.__aenter__()

    def __exit__(self, *details):
        return self.__aexit__(*details)

    def __iter__(self):
        items = aiter(self._target)

        # Inside the loop, which then knows to finalize the iterator.
        async def step():
            return await anext(items, None)

        while (item := self._wrap(step())) is not None:
            yield item
