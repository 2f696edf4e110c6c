"""All that the asyncio client does differently from the blocking one."""

import asyncio
import subprocess
from collections.abc import Callable
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Loop: TypeAlias = asyncio.AbstractEventLoop


def current_loop() -> Loop:
    return asyncio.get_running_loop()


def is_closed(loop: Loop) -> bool:
    return loop.is_closed()


async def blocking(function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.to_thread(function, *arguments)


async def run_program(arguments: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    process = await asyncio.create_subprocess_exec(
        *arguments, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        stdout, stderr = await process.communicate()
    finally:
        if process.returncode is None:
            process.terminate()
    return subprocess.CompletedProcess(arguments, await process.wait(), stdout, stderr)
