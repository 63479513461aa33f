"""Reads through one mount while files change, the source fails, the cache rots and aicache is killed.

It fails on a wrong byte, a hang, an error on any file that was not replaced under its reader, a
limit that is passed, or growth. The last third has no kills, since a restart would hide a leak.
"""

from __future__ import annotations

import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from . import soak_readers
from .dataset import KIB, MB, MIB, Sample, Series, Tape
from .figure import COUNT, SECONDS, Figure, Figures
from .mount import OVERHEAD, SMALL_DISK, SMALL_RAM, tier_flags
from .rig import Rig, parse, parser
from .system import disk_bytes, files_under, status_bytes, status_number

ROUND_SECONDS, FAULT_SECONDS = 6, 3
FAULTS: dict[str, dict[str, object]] = {
    "503s and cuts": {"throttle_share": 0.1, "cut_share": 0.05},
    "stalls": {"stall_share": 0.05, "reads_only": True},
    "hangs": {"hang": True},
    "outages": {"down": True},
    "careless answers": {"ignore_if_match": True},
    "healthy rounds": {},
}


class Usage(NamedTuple):
    """Of the serving process and its supervisor together."""

    memory: int
    descriptors: int


class Soak:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.testbed, self.gentle = rig, rig.testbed, rig.options.gentle
        self.series = rig.dataset(1500, prefix="train/")
        self.flat = Series(3000, 4 * KIB, 0, "flat/", 10**5)
        self.large = Sample("large.bin", 1, 200 * MIB)
        self.testbed.generate(self.flat)
        self.testbed.put(self.large)
        self.events: Counter[str] = Counter()
        self.current: dict[str, Sample] = {}
        for number in range(8):
            self.replace(f"changing/{number}")
        self.testbed.set_link(20, (4 if self.gentle else 100) * MB)
        flags = ["--metadata-ttl", "2s", *tier_flags(SMALL_RAM, SMALL_DISK)]
        self.mount = rig.mount(*flags, directory=rig.options.directory)
        self.readers = rig.readers(5)
        self.usage: list[Usage] = []
        self.reads = self.failed_reads = self.peak_memory = self.peak_disk = 0
        self.longest_wait = 0.0

    def replace(self, key: str) -> None:
        """No two versions in a row have the same size."""
        old = self.current.get(key)
        sizes = [
            size for size in random.sample(range(1, 2 * MIB), 2) if not old or size != old.size
        ]
        self.current[key] = soak_readers.version(key, sizes[0])
        self.testbed.put(self.current[key])
        self.events["replacements"] += 1

    def kill(self) -> None:
        os.kill(self.mount.pid(), signal.SIGKILL)
        self.events["kills"] += 1

    def rot(self) -> None:
        """Flips a byte in each of the cache's data files."""
        for path in files_under(self.mount.cache):
            if path.name.startswith("data."):
                with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
                    at = random.randrange(max(1, os.fstat(file.fileno()).st_size))
                    flipped = bytes(byte ^ 0xFF for byte in os.pread(file.fileno(), 1, at))
                    self.events["flipped bytes"] += os.pwrite(file.fileno(), flipped, at)

    def start_readers(self, number: int) -> None:
        root, order = self.mount.root, self.series.shuffled(number)
        if number % 2:
            self.mount.plan([order])
        work: list[Callable[[Tape], soak_readers.Steps]] = [
            partial(soak_readers.epoch, root=root, order=order[0::2]),
            partial(soak_readers.epoch, root=root, order=order[1::2]),
            partial(soak_readers.held_open, root=root, sample=self.large),
            partial(soak_readers.changing, root=root, keys=list(self.current)),
            partial(soak_readers.listings, root=root, series=self.flat),
        ]
        follow = partial(
            soak_readers.follow, seconds=ROUND_SECONDS, pause=0.2 if self.gentle else 0.002
        )
        self.readers.start([partial(follow, steps=steps) for steps in work])

    def round(self, number: int, kills: bool) -> None:
        self.start_readers(number)
        name, faults = random.choice(list(FAULTS.items()))
        self.events[name] += 1
        replacements = [partial(self.replace, key) for key in random.sample(list(self.current), 4)]
        events: list[Callable[[], None]] = [*replacements, self.rot, *[self.kill] * kills]
        random.shuffle(events)
        time.sleep(1)
        self.testbed.set_faults(**faults)
        try:
            for event in events:
                event()
                time.sleep(FAULT_SECONDS / len(events))
                self.peak_disk = max(self.peak_disk, disk_bytes(self.mount.cache))
        finally:
            self.testbed.set_faults()
        for tally in self.readers.results():
            self.reads += tally.reads
            self.failed_reads += len(tally.failed)
            self.longest_wait = max(self.longest_wait, tally.longest_wait)
            for sample in tally.failed:
                if sample == self.current[sample.key]:
                    raise RuntimeError(f"a read of {sample.key} failed, and it was not replaced")
        self.watch(kills)

    def watch(self, kills: bool) -> None:
        stats = self.mount.stats()
        pids = (stats["pid"], status_number(stats["pid"], "PPid"))
        peak = status_bytes(pids[0], "VmHWM") - stats["catalog"]["bytes"]
        self.peak_memory = max(self.peak_memory, peak)
        if not kills:
            memory = sum(status_bytes(pid, "VmRSS") for pid in pids)
            self.usage.append(
                Usage(memory, sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids))
            )

    def run(self, seconds: float) -> Iterator[str]:
        """Yields a line of progress about once a minute."""
        started, number = time.monotonic(), 0
        while (elapsed := time.monotonic() - started) < seconds or len(self.usage) < 3:
            self.round(number, kills=elapsed < seconds * 2 / 3)
            number += 1
            if number % 10 == 0:
                yield f"{elapsed / 60:5.1f} min: {self.reads:,} reads, longest wait {self.longest_wait:.1f} s"

    def figures(self) -> Figures:
        yield Figure("reads, every byte checked", self.reads, COUNT)
        for name, count in sorted(self.events.items()):
            yield Figure(name, count, COUNT)
        yield Figure("reads that failed on a replaced file", self.failed_reads, COUNT)
        yield Figure("longest wait", self.longest_wait, SECONDS, most=FAULT_SECONDS + 30)
        allowed = (SMALL_RAM + OVERHEAD) / MIB
        yield Figure(
            "peak memory, less the catalog", self.peak_memory / MIB, "{:.0f} MiB", most=allowed
        )
        yield Figure("peak disk, in bytes", self.peak_disk, COUNT, most=SMALL_DISK)
        # The first third after the last kill is left to the new process, to fill its RAM.
        third = len(self.usage) // 3
        before, after = (
            Usage(*(int(statistics.median(column)) for column in zip(*part)))
            for part in (self.usage[third:-third], self.usage[-third:])
        )
        yield Figure("growth of memory", (after.memory - before.memory) / MIB, "{:.1f} MiB", most=8)
        yield Figure(
            "growth of descriptors", after.descriptors - before.descriptors, COUNT, most=64
        )


def main() -> int:
    arguments = parser(__doc__)
    add = arguments.add_argument
    add("--minutes", type=float, default=30, help="default: %(default)s")
    add("--gentle", action="store_true", help="read slowly, to run beside other work")
    add("--directory", action="store_true", help="mount the slow directory in place of the bucket")
    options = parse(arguments)
    try:
        with Rig(options) as rig:
            soak = Soak(rig)
            for line in soak.run(options.minutes * 60):
                print(line, flush=True)
            figures = list(soak.figures())
    except (OSError, RuntimeError) as error:
        print(f"soak: {error}", file=sys.stderr)
        return 1
    print(*figures, sep="\n")
    return int(any(figure.missed for figure in figures))
