"""Plans of byte ranges, and readers of one plan that drift apart."""

from __future__ import annotations

import itertools
import mmap
import os
import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..dataset import KIB, MB, MIB, SAMPLE_BYTES, Sample, Tape
from ..figure import RATIO, SHARE, Case, Figure, Figures
from ..mount import Mount, capacity_flags
from ..readers import BATCH, batches, check, read_samples
from ..rig import Rig

RATE = 100 * MB
# How far the kernel may have read around a record.
AROUND = 512 * KIB

Record = tuple[int, int]


def read_records(
    tape: Tape, root: Path, sample: Sample, records: Sequence[Record], how: str, pause: float = 0
) -> None:
    """Each record then leaves the page cache, with whatever the kernel read around it."""
    with open(root / sample.key, "rb", buffering=0) as file:
        if how == "advised":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        for offset, length in records:
            start = max(0, offset - offset % mmap.PAGESIZE - AROUND)
            if how == "map":
                data = mapped[offset : offset + length]
                mapped.madvise(mmap.MADV_DONTNEED, start, length + 2 * AROUND)
            else:
                data = os.pread(file.fileno(), length, offset)
            os.posix_fadvise(file.fileno(), start, length + 2 * AROUND, os.POSIX_FADV_DONTNEED)
            check(tape, sample, offset, length, data)
            time.sleep(pause)


def plan_ranges(mount: Mount, sample: Sample, records: Sequence[Record]) -> None:
    order = mount.home / "ranges.txt"
    order.write_text("".join(f"{sample.key}\t{start}\t{length}\n" for start, length in records))
    mount.command("plan", "--name", "job", "--order", order)


def dealt(order: Sequence[Record], readers: int) -> list[list[Record]]:
    return [
        [it for n, it in enumerate(order) if n // BATCH % readers == at] for at in range(readers)
    ]


def records(rig: Rig, how: str) -> Figures:
    """Records of many lengths in one file, half of which fits."""
    draw, mean = random.Random(0).uniform, rig.options.size or SAMPLE_BYTES
    lengths = [int(mean * draw(0.25, 1.75)) for _ in range(rig.options.count or 4000)]
    order = list(zip(itertools.accumulate(lengths, initial=0), lengths))
    sample = Sample("records.bin", 1, sum(lengths))
    rig.testbed.put(sample)
    rig.testbed.set_link(20, RATE)
    mount = rig.mount(*capacity_flags(sample.size / 2))
    readers = rig.readers()
    read = partial(read_records, root=mount.root, sample=sample, how=how)

    def epoch() -> float:
        random.Random(order[0][0]).shuffle(order)
        jobs = [partial(read, records=share) for share in dealt(order, len(readers))]
        return readers.run(jobs, partial(plan_ranges, mount, sample, order))

    epoch()
    rig.testbed.take_counters()
    before = mount.stats()
    seconds = sum(epoch() for _ in range(rig.options.epochs))
    fetched, after = rig.testbed.counters()["body_bytes"], mount.stats()
    total = rig.options.epochs * sample.size
    is_exact = how == "advised"
    yield Figure("of the limit", total / 2 / RATE / seconds, SHARE, 0.8 if is_exact else None)
    yield Figure("of the dataset fetched", fetched / total, RATIO, most=0.6 if is_exact else None)
    yield Figure("of the link", fetched / RATE / seconds, SHARE, least=0.9)
    wasted = after["prefetch"]["wasted_bytes"] - before["prefetch"]["wasted_bytes"]
    yield Figure("of what was fetched, the kernel never asked for", wasted / fetched, SHARE)


def slices(rig: Rig) -> Figures:
    """The first reads of 2 KiB slices of a map, at half the pace that the link can carry."""
    sample, length = rig.large_file(2048 * MIB), 2 * KIB
    starts = random.Random(0).sample(range(0, sample.size, length), rig.options.count or 3000)
    order = [(start, length) for start in starts]
    rig.testbed.set_link(20, RATE)
    mount = rig.mount(*capacity_flags(256 * MIB))
    readers = rig.readers()
    pause = len(readers) * 2 * 256 * KIB / RATE
    read = partial(read_records, root=mount.root, sample=sample, how="map", pause=pause)
    jobs = [partial(read, records=share) for share in dealt(order, len(readers))]
    readers.run(jobs, partial(plan_ranges, mount, sample, order))
    waited = mount.stats()["reads"]["misses"] / len(order)
    yield Figure("of the reads wait", waited, SHARE, most=0.05)


def read_unevenly(tape: Tape, root: Path, samples: Sequence[Sample], pause: float) -> None:
    for batch in batches(samples):
        read_samples(tape, root, batch, drop=True)
        time.sleep(pause)


def drift(rig: Rig, pause: float) -> Figures:
    """Four readers take their own batches of every epoch. The last pauses after each batch."""
    series = rig.dataset(8000)
    rig.testbed.set_link(20, RATE)
    mount = rig.mount(*capacity_flags(series.total_bytes / 2))
    readers = rig.readers()
    orders = [series.shuffled(epoch) for epoch in range(rig.options.epochs + 1)]
    mount.plan(orders[:1])
    readers.epoch(mount.root, orders[0], drop=True)
    rig.testbed.take_counters()
    jobs = []
    for at in range(len(readers)):
        own = (batch for order in orders[1:] for batch in batches(order)[at :: len(readers)])
        job = partial(read_unevenly, root=mount.root, samples=list(itertools.chain(*own)))
        jobs.append(partial(job, pause=pause if at == len(readers) - 1 else 0))
    arguments = mount.write_orders(orders[1:])
    seconds = readers.run(jobs, partial(mount.command, "plan", *arguments))
    total = rig.options.epochs * series.total_bytes
    yield Figure("of the limit", total / 2 / RATE / seconds, SHARE, least=0.93)
    fetched = rig.testbed.counters()["body_bytes"] / total
    yield Figure("of the dataset fetched in an epoch", fetched, RATIO, most=0.55)


CASES: dict[str, Case] = {
    "records-advised": partial(records, how="advised"),
    "records-pread": partial(records, how="pread"),
    "records-map": partial(records, how="map"),
    "slices": slices,
    "drift": partial(drift, pause=0),
    "drift-uneven": partial(drift, pause=0.055),
}
