"""What the soak's readers do in one round. Each checks every byte and times every call."""

from __future__ import annotations

import errno
import mmap
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .dataset import KIB, Sample, Series, Tape
from .readers import check, read_samples

# Each step does one read, and yields the version of a changing file that it failed on, if any.
Steps = Iterator["Sample | None"]


@dataclass
class Tally:
    reads: int = 0
    longest_wait: float = 0
    failed: list[Sample] = field(default_factory=list)


def version(key: str, size: int) -> Sample:
    """A changing file's seed is its size, so a reader knows which bytes belong to what it opened."""
    return Sample(key, size, size)


def epoch(tape: Tape, root: Path, order: Sequence[Sample]) -> Steps:
    for sample in order:
        read_samples(tape, root, [sample], drop=True)
        yield None


def held_open(tape: Tape, root: Path, sample: Sample) -> Steps:
    """Reads one descriptor and one map, at random places, through whatever the round brings."""
    with open(root / sample.key, "rb", buffering=0) as file:
        descriptor = file.fileno()
        with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as mapped:
            while True:
                length = random.randint(1, 256 * KIB)
                at, other = (random.randrange(sample.size - length) for _ in range(2))
                check(tape, sample, at, length, os.pread(descriptor, length, at))
                check(tape, sample, other, length, mapped[other : other + length])
                mapped.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                yield None


def changing(tape: Tape, root: Path, keys: Sequence[str]) -> Steps:
    """Reads files slowly while they are replaced, which is where an invalidation can deadlock."""
    while True:
        key = random.choice(keys)
        with open(root / key, "rb", buffering=0) as file:
            sample = version(key, os.fstat(file.fileno()).st_size)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while (offset := file.tell()) < sample.size:
                try:
                    data = file.read(256 * KIB)
                except OSError as error:
                    if error.errno not in (errno.EIO, errno.ESTALE):
                        raise
                    yield sample
                    break
                # A read stops short of a page that fails, but only the end of a file gives nothing.
                check(tape, sample, offset, max(1, len(data)), data)
                yield None


def listings(tape: Tape, root: Path, series: Series) -> Steps:
    expected = {sample.key for sample in series.samples()}
    while True:
        with os.scandir(root / series.prefix) as entries:
            found = []
            for entry in entries:
                found.append(series.prefix + entry.name)
                if len(found) % 500 == 0:
                    yield None
        if sorted(found) != sorted(expected):
            raise RuntimeError(f"a listing has {len(found)} names that differ from the source's")
        yield from epoch(tape, root, [series.sample(random.randrange(series.count))])


def follow(tape: Tape, steps: Callable[[Tape], Steps], seconds: float, pause: float) -> Tally:
    tally, started = Tally(), time.monotonic()
    end = started + seconds
    for failed in steps(tape):
        tally.reads += 1
        tally.longest_wait = max(tally.longest_wait, time.monotonic() - started)
        if failed:
            tally.failed.append(failed)
        time.sleep(pause)
        started = time.monotonic()
        if started > end:
            break
    return tally
