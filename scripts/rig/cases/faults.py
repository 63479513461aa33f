"""Speed and limits while the source fails or the readers overwhelm the cache."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..dataset import KIB, MB, MIB, Sample, Series, Tape
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import OVERHEAD, SMALL_DISK, SMALL_RAM, tier_flags
from ..readers import check, read_samples
from ..rig import Rig
from ..system import disk_bytes, status_bytes, wait_until
from .cold import planned_epoch


def read_all_at_once(tape: Tape, root: Path, samples: Sequence[Sample]) -> None:
    with ThreadPoolExecutor(len(samples)) as pool:
        list(pool.map(lambda sample: read_samples(tape, root, [sample]), samples))


def read_side_by_side(tape: Tape, root: Path, samples: Sequence[Sample]) -> None:
    """Keeps every file open, and reads each on a thread of its own."""

    def read(sample: Sample, descriptor: int) -> None:
        for offset in range(0, sample.size, 64 * KIB):
            length = min(64 * KIB, sample.size - offset)
            check(tape, sample, offset, length, os.pread(descriptor, length, offset))

    with ExitStack() as files, ThreadPoolExecutor(len(samples)) as pool:
        opened = [files.enter_context(open(root / sample.key, "rb")) for sample in samples]
        list(pool.map(read, samples, [file.fileno() for file in opened]))


def flaky(rig: Rig) -> Figures:
    series = rig.dataset()
    rig.testbed.set_link(20, 200 * MB)
    first, second = rig.mount(), rig.mount()
    readers = rig.readers()
    healthy = planned_epoch(readers, first, series.shuffled(0))
    first.umount()
    rig.testbed.set_faults(throttle_share=0.10, cut_share=0.05)
    failing = planned_epoch(readers, second, series.shuffled(0))
    yield Figure("of the healthy speed, with 10% 503s and 5% cut", healthy / failing, SHARE, 0.5)


def waiting_readers(rig: Rig, waiters: int, seconds: float, **faults: object) -> Figures:
    """Times hits while `waiters` reads wait on a source that has `faults` for `seconds`."""
    hot = Series(1000, prefix="hot/")
    cold = Series(waiters, prefix="cold/", seed=hot.count)
    for series in (hot, cold):
        rig.testbed.generate(series)
    mount = rig.mount()
    readers, stalled = rig.readers(), rig.readers(1)

    def hits() -> float:
        epochs = (readers.epoch(mount.root, hot.shuffled(it), drop=True) for it in range(5))
        return statistics.median(epochs)

    hits()
    for sample in cold.samples():
        (mount.root / sample.key).stat()
    rig.testbed.set_link(20, 200 * MB)
    usual = hits()
    rig.testbed.set_faults(**faults)
    try:
        started = stalled.start(
            [partial(read_all_at_once, root=mount.root, samples=cold.samples())]
        )
        wait_until("all the reads wait", lambda: mount.stats()["reads"]["waiting"] >= waiters, 20)
        time.sleep(max(0, started + seconds - time.monotonic()))
        yield Figure(f"time of hits while {waiters} reads wait", hits() / usual, RATIO, most=2)
    finally:
        rig.testbed.set_faults()
    recovered = time.monotonic()
    stalled.results()
    yield Figure(
        "for those to finish after recovery", time.monotonic() - recovered, SECONDS, most=30
    )


def hung(rig: Rig) -> Figures:
    yield from waiting_readers(rig, 500, 3, hang=True)


def outage(rig: Rig) -> Figures:
    yield from waiting_readers(rig, 20, rig.options.outage, down=True)


def limits(rig: Rig) -> Figures:
    series = rig.dataset(1000, 10 * (SMALL_RAM + SMALL_DISK) // 1000)
    rig.testbed.set_link(20)
    mount = rig.mount(*tier_flags(SMALL_RAM, SMALL_DISK))
    readers = rig.readers()
    shares = [series.samples()[at :: len(readers)] for at in range(len(readers))]
    jobs = [partial(read_side_by_side, root=mount.root, samples=share) for share in shares]
    disk = 0
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(readers.run, jobs)
        while not reading.done():
            disk = max(disk, disk_bytes(mount.cache))
            time.sleep(0.01)
        yield Figure("to read ten times the cache through 1,000 files", reading.result(), SECONDS)
    stats = mount.stats()
    allowed = SMALL_RAM + stats["catalog"]["bytes"] + OVERHEAD
    peak = status_bytes(stats["pid"], "VmHWM")
    yield Figure("peak memory", peak / MIB, "{:.0f} MiB", most=allowed / MIB)
    yield Figure("peak disk, in bytes", disk, COUNT, most=SMALL_DISK)
    yield Figure("copies fetched", rig.testbed.counters()["body_bytes"] / series.total_bytes, RATIO)


CASES: dict[str, Case] = {"flaky": flaky, "hung": hung, "outage": outage, "limits": limits}
