"""A mount made by the real `aicache` binary."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .dataset import MIB, Sample
from .system import detach, is_mounted, run

SMALL_RAM = 32 * MIB
SMALL_DISK = 64 * MIB
# What the serving process may use beyond --ram-size and the catalog.
OVERHEAD = 64 * MIB


def tier_flags(ram: float, disk: float) -> list[str]:
    return ["--ram-size", f"{int(ram)}B", "--cache-size", f"{int(disk)}B"]


def capacity_flags(capacity: float) -> list[str]:
    """Splits a capacity between the tiers. One too small for both goes to RAM."""
    if capacity < SMALL_RAM + SMALL_DISK:
        return tier_flags(capacity, 0)
    return tier_flags(SMALL_RAM, capacity - SMALL_RAM)


class Mount:
    """`source` holds the source and the flags that reach it."""

    def __init__(self, binary: Path, home: Path, source: Sequence[str], flags: Sequence[str]):
        self.binary, self.home, self.source, self.flags = binary, home, source, flags
        self.root, self.cache = home / "mount", home / "cache"
        self.root.mkdir()

    def mount(self) -> None:
        run(self.binary, "mount", *self.source, self.root, "--cache-dir", self.cache, *self.flags)

    def umount(self) -> None:
        self.command("umount")

    def close(self) -> None:
        try:
            if is_mounted(self.root):
                self.umount()
        finally:
            detach(self.root)

    def command(self, name: str, *arguments: object) -> str:
        """Runs `aicache NAME MOUNTPOINT ARGUMENTS`."""
        return run(self.binary, name, self.root, *arguments)

    def stats(self) -> Any:
        return json.loads(self.command("stats", "--json"))

    def pid(self) -> int:
        return int(self.stats()["pid"])

    def write_orders(self, epochs: Sequence[Sequence[Sample]], name: str = "job") -> list[str]:
        """Returns the arguments that give these epochs to `aicache plan`."""
        arguments = ["--name", name]
        for epoch, order in enumerate(epochs):
            path = self.home / f"{name}-{epoch}.txt"
            path.write_text("".join(sample.key + "\n" for sample in order))
            arguments += ["--order", str(path)]
        return arguments

    def plan(self, epochs: Sequence[Sequence[Sample]], name: str = "job") -> None:
        self.command("plan", *self.write_orders(epochs, name))
