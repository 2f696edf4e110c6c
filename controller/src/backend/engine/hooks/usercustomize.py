"""Reports the environment as the code found it and as it left it, for a session to carry over."""

import atexit
import os


def _snapshot() -> bytes:
    return b"".join(b"%s=%s\0" % variable for variable in os.environb.items())


def _report(path: str, pid: int, before: bytes) -> None:
    if os.getpid() == pid:
        with open(path, "wb") as report:
            report.write(before + b"\0" + _snapshot() + b"\0")


if "NAPBOX_REPORT" in os.environ:
    atexit.register(_report, os.environ.pop("NAPBOX_REPORT"), os.getpid(), _snapshot())
