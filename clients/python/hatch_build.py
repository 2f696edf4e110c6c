"""Puts bin/napbox in the wheel as a program on PATH, and tags the wheel for where that binary runs."""

import re
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ELF_MACHINES = {62: "x86_64", 183: "aarch64"}


def platform_tag(binary: bytes) -> str:
    machine = ELF_MACHINES.get(int.from_bytes(binary[18:20], "little"))
    if not binary.startswith(b"\x7fELF") or machine is None:
        raise ValueError("bin/napbox is not a Linux binary for x86-64 or ARM64")
    if needed := [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", binary)]:
        return f"manylinux_2_{max(needed)}_{machine}"
    return f"manylinux_2_17_{machine}.musllinux_1_1_{machine}"


class CarryBinary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        binary = Path(self.root, "bin", "napbox")
        # Without one, the client still works with a URL or with NAPBOX_BINARY.
        if binary.exists():
            build_data["tag"] = f"py3-none-{platform_tag(binary.read_bytes())}"
            build_data["pure_python"] = False
            build_data["shared_scripts"] = {str(binary): "napbox"}
