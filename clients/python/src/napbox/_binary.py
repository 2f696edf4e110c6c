"""Where the napbox binary is."""

import os
from pathlib import Path

from .errors import ConnectionFailed


def find_binary() -> str:
    if given := os.environ.get("NAPBOX_BINARY"):
        return given
    # This import is slow, and a client with a URL never needs it.
    from importlib.metadata import distributions

    root = Path(__file__).parent.parent
    recorded = (file for it in distributions(name="napbox", path=[str(root)]) for file in it.files or [])
    places = [Path(file.locate()) for file in recorded if file.name == "napbox"]
    # `pip install --target` moves programs after it has recorded them.
    for place in [*places, root / "bin" / "napbox"]:
        if place.is_file():
            return str(place)
    raise ConnectionFailed("this package carries no napbox binary", "set NAPBOX_BINARY")
