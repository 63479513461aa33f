"""Millions of names."""

from __future__ import annotations

import os
import time
from functools import partial
from pathlib import Path

from ..dataset import GIB, MIB, Series
from ..figure import COUNT, SECONDS, Case, Figure, Figures
from ..mount import tier_flags
from ..readers import read_samples
from ..rig import Rig
from ..system import status_bytes, timed


def walk(root: Path, series: Series) -> float:
    """Walks as ImageFolder does, on one thread, and returns the seconds."""
    started = time.monotonic()
    found = sum(len(names) for _, _, names in os.walk(root))
    if found != series.count:
        raise RuntimeError(f"the walk found {found} files of {series.count}")
    return time.monotonic() - started


def first_walk(rig: Rig, directories: int) -> Figures:
    series = rig.dataset(1_280_000, directories=directories)
    rig.testbed.set_link(20)
    yield Figure(
        f"to walk {series.count:,} files", walk(rig.mount().root, series), SECONDS, most=12
    )
    yield Figure("listing requests", rig.testbed.counters()["lists"], COUNT)


def memory(rig: Rig) -> Figures:
    series = rig.dataset(10_000_000, directories=10_000)
    mount = rig.mount()
    yield Figure(f"to walk {series.count:,} files", walk(mount.root, series), SECONDS)
    stats = mount.stats()
    resident = status_bytes(stats["pid"], "VmRSS")
    yield Figure("resident memory for a file", resident / series.count, "{:.0f} B", most=150)
    yield Figure(
        "the catalog's own count", stats["catalog"]["bytes"] / series.count, "{:.0f} B", most=150
    )


def remount(rig: Rig) -> Figures:
    series = rig.dataset(1_000_000, 200, 1000)
    mount = rig.mount(*tier_flags(256 * MIB, 16 * GIB))
    yield Figure(f"to warm {series.count:,} files", timed(partial(mount.command, "warm")), SECONDS)
    yield Figure("to unmount", timed(mount.umount), SECONDS)
    rig.testbed.set_link(20)
    rig.testbed.take_counters()
    read = partial(read_samples, rig.testbed.tape, mount.root)
    seconds = timed(mount.mount) + timed(partial(read, [series.sample(series.count // 2)]))
    yield Figure("to mount again and read a sample", seconds, SECONDS, most=2)
    yield Figure("bytes fetched for it", rig.testbed.counters()["body_bytes"], COUNT, most=0)


CASES: dict[str, Case] = {
    "walk-1000": partial(first_walk, directories=1000),
    "walk-100": partial(first_walk, directories=100),
    "walk-flat": partial(first_walk, directories=0),
    "memory": memory,
    "remount-million": remount,
}
