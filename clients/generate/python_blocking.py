"""Writes Python's blocking client from the asyncio one, in the package folder that the argument names."""

import sys
from pathlib import Path

import unasync

# Each client has its own, which holds all that differs between them.
NOT_GENERATED = "_concurrency.py"
NOTE = "# scripts/generate-clients writes this file from its namesake in _async.\n"
CLASSES = ["Checkpoints", "Command", "ConnectionPool", "Files", "Napbox", "Sandbox", "Stream"]
REPLACEMENTS = {f"Async{name}": name for name in CLASSES} | {
    "aclose": "close",
    "aclosing": "closing",
    "aiter_stream": "iter_stream",
    "anext": "next",
    "aread": "read",
    "handle_async_request": "handle_request",
}


def main() -> None:
    package = Path(sys.argv[1])
    sources = [path for path in (package / "_async").glob("*.py") if path.name != NOT_GENERATED]
    rule = unasync.Rule(str(package / "_async"), str(package / "_sync"), REPLACEMENTS)
    unasync.unasync_files(map(str, sources), [rule])
    for source in sources:
        generated = package / "_sync" / source.name
        generated.write_text(NOTE + generated.read_text())


main()
