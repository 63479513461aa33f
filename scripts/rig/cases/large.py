"""One large file: streamed, mapped and sampled."""

from __future__ import annotations

import random
import time
from functools import partial
from pathlib import Path

from .. import contest
from ..dataset import GIB, KIB, MB, MIB
from ..figure import COUNT, RATIO, SHARE, Case, Figure, Figures
from ..readers import read_forward, read_mapped, read_ranges, read_slices
from ..rig import Rig


def cold(rig: Rig) -> Figures:
    rate = 200 * MB
    sample = rig.large_file(GIB)
    rig.testbed.set_link(20, rate)
    job = partial(read_forward, root=rig.mount().root, sample=sample)
    yield Figure("of the link", sample.size / rig.readers(1).run([job]) / rate, SHARE, 0.95)


def mapped(rig: Rig) -> Figures:
    rate = 250 * MB
    sample = rig.large_file(GIB)
    rig.testbed.set_link(20, rate)
    read = partial(read_mapped, root=rig.mount().root, sample=sample)
    edges = [sample.size * part // 8 for part in range(9)]
    jobs = [partial(read, start=start, end=end) for start, end in zip(edges, edges[1:])]
    yield Figure(
        "of the link, eight maps", sample.size / rig.readers(8).run(jobs) / rate, SHARE, 0.85
    )
    yield Figure(
        "copies fetched", rig.testbed.counters()["body_bytes"] / sample.size, RATIO, most=1.1
    )


def scattered(rig: Rig) -> Figures:
    length, reads = 2 * KIB, 100
    sample = rig.large_file(200 * GIB)
    rig.testbed.set_link(20, 250 * MB)
    read = partial(read_ranges, root=rig.mount().root, sample=sample, length=length)
    readers = rig.readers()
    places = range(sample.size - length)
    draws = [random.Random(seed).sample(places, reads) for seed in range(len(readers))]
    readers.run([partial(read, offsets=offsets) for offsets in draws])
    each = rig.testbed.counters()["body_bytes"] / (reads * len(readers))
    yield Figure("fetched for a read of 2 KiB", each / KIB, "{:.0f} KiB", most=256)


def sliced(rig: Rig) -> Figures:
    """Random slices of a map that fits, until all of it is cached or a minute has passed."""
    rate, length = 200 * MB, 2 * KIB
    sample = rig.large_file(768 * MIB)
    rig.testbed.set_link(20, rate)
    read = partial(read_slices, root=rig.mount().root, sample=sample, length=length)
    reader, draw = rig.readers(1), random.Random(0)
    # The reader's process is still starting.
    reader.run([partial(read, offsets=[])])

    def fetched_after(slices: int) -> int:
        reader.run([partial(read, offsets=draw.sample(range(sample.size - length), slices))])
        return rig.testbed.counters()["body_bytes"]

    start, fetched = time.monotonic(), 0
    while fetched < sample.size and time.monotonic() < start + 60:
        fetched = fetched_after(32)
    speed = fetched / (time.monotonic() - start) / rate
    yield Figure("of the link, until it is cached", speed, SHARE, 0.80)
    yield Figure("copies fetched", fetched_after(1000) / sample.size, RATIO, most=1)


def cached(rig: Rig, on_disk: bool) -> Figures:
    sample = rig.large_file(GIB)
    entrants = contest.enter(rig, [sample], [], on_disk)
    readers = rig.readers(1)

    def read(root: Path, _: int) -> float:
        return readers.run([partial(read_forward, root=root, sample=sample)])

    contest.fill(entrants, read)
    seconds = contest.race(entrants, [sample], read, on_disk, 1 + 2 * rig.options.epochs)
    for name, taken in seconds.items():
        yield Figure(f"MB/s: {name}", sample.size / taken / MB, COUNT)
    yield Figure("of a local file", seconds[contest.LOCAL] / seconds[contest.AICACHE], SHARE, 0.90)


CASES: dict[str, Case] = {
    "large-cold": cold,
    "large-mmap": mapped,
    "large-scattered": scattered,
    "large-slices": sliced,
    "large-ram": partial(cached, on_disk=False),
    "large-disk": partial(cached, on_disk=True),
}
