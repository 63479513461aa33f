"""Stops the kernel reading past the end of a record, where samples are read by few large reads.

Linux takes a read for part of a stream, and reads on beyond it, if it follows another, as a record
does its header, or if it is very long: over 1 MiB, or over 128 KiB in older kernels.
`POSIX_FADV_RANDOM` turns that off, but also makes each small read a request of its own.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Collection, NamedTuple

from ._records import suffix

_MAX_READS_A_SAMPLE = 4
_MIN_MEAN_READ_BYTES = 16 << 10
# Taking a count is itself a read, and so is a look at the loader's settings.
_OWN_READS = 2


class Count(NamedTuple):
    """What a thread has read with system calls, from any file."""

    reads: int
    size: int


def count() -> Count:
    """It is zero where the kernel keeps no count."""
    with suppress(OSError), open("/proc/thread-self/io", "rb", buffering=0) as file:
        fields = dict(line.split(b": ") for line in file.read(4096).splitlines())
        return Count(int(fields[b"syscr"]), int(fields[b"rchar"]))
    return Count(0, 0)


def advise(before: Count, samples: int, ranged: Collection[tuple[str, str]]) -> None:
    """Judges this thread's reads since `before`. `ranged` has mount points, each with a suffix."""
    after = count()
    reads, size = after.reads - before.reads - _OWN_READS, after.size - before.size
    if 0 < reads <= _MAX_READS_A_SAMPLE * samples and size >= _MIN_MEAN_READ_BYTES * reads:
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                path = os.readlink(f"/proc/self/fd/{descriptor}")
                if any(path.startswith(f"{at}/") and suffix(path) == kind for at, kind in ranged):
                    os.posix_fadvise(int(descriptor), 0, 0, os.POSIX_FADV_RANDOM)
