"""Prints the median milliseconds of `exec` through both Python clients, and of MCP's `run_code`."""

import argparse
import asyncio
import json
import subprocess
from collections.abc import Callable
from statistics import median
from time import perf_counter

from napbox import AsyncNapbox, Napbox

WARM_UP, ROUNDS = 20, 200


def milliseconds(seconds: list[float]) -> float:
    return round(median(seconds[WARM_UP:]) * 1000, 3)


def measure(succeeds: Callable[[], bool], rounds: int = ROUNDS) -> float:
    seconds = []
    for _ in range(WARM_UP + rounds):
        start = perf_counter()
        if not succeeds():
            raise SystemExit("the measured call failed")
        seconds.append(perf_counter() - start)
    return milliseconds(seconds)


def measure_sync(url: str, key: str, sandbox: str) -> float:
    with Napbox(url, key=key) as napbox:
        return measure(lambda: napbox.sandbox(sandbox).exec(["true"]).ok)


async def measure_async(url: str, key: str, sandbox: str) -> float:
    seconds = []
    async with AsyncNapbox(url, key=key) as napbox:
        for _ in range(WARM_UP + ROUNDS):
            start = perf_counter()
            if not (await napbox.sandbox(sandbox).exec(["true"])).ok:
                raise SystemExit("the measured call failed")
            seconds.append(perf_counter() - start)
    return milliseconds(seconds)


def measure_mcp(binary: str) -> float:
    """Speaks JSON-RPC directly, so that the figure is the server's and not an MCP library's."""
    with subprocess.Popen(
        [binary, "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def send(method: str, **fields: object) -> None:
            print(json.dumps({"jsonrpc": "2.0", "method": method, **fields}), file=server.stdin, flush=True)

        ids = iter(range(1 << 30))

        def ask(method: str, **params: object) -> str:
            send(method, id=next(ids), params=params)
            return server.stdout.readline()

        client = {"name": "bench", "version": "0"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        send("notifications/initialized")
        code = {"code": "true", "language": "bash"}
        return measure(lambda: "exit code 0" in ask("tools/call", name="run_code", arguments=code), 100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "key", "sandbox"):
        parser.add_argument(name)
    parser.add_argument("binary", nargs="?", help="the napbox whose MCP server to measure")
    given = parser.parse_args()
    target = (given.url, given.key, given.sandbox)
    medians = {"python_sync": measure_sync(*target), "python_async": asyncio.run(measure_async(*target))}
    print(json.dumps(medians | ({"mcp": measure_mcp(given.binary)} if given.binary else {})))
