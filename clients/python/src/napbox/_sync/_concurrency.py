"""All that the blocking client does differently from the asyncio one."""

import subprocess
from collections.abc import Callable
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Loop: TypeAlias = object


def current_loop() -> Loop:
    return None


def is_closed(loop: Loop) -> bool:
    return False


def blocking(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


def run_program(arguments: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(arguments, env=env, stdin=subprocess.DEVNULL, capture_output=True)
