"""Times shuffled epochs of records in one file: records.py ROOT FORM PLACES [attach].

`make_data.py records` writes the file, and PLACES, which says where each record lies. A batch's
records leave the page cache once read, as they would if the dataset exceeded the host's RAM.
"""

from __future__ import annotations

import ctypes
import functools
import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.utils import data

root, form, places_file, *options = sys.argv[1:]
name, places = json.loads(Path(places_file).read_text())
path = f"{root}/{name}"
# The kernel reads at most this far around a record.
MARGIN = 256 << 10
libc = ctypes.CDLL(None)
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@functools.cache
def descriptor(_process: int) -> int:
    return os.open(path, os.O_RDONLY)


class Own(data.Dataset):
    def __init__(self, load: Callable[[int], bytes]) -> None:
        self.load = load

    def __len__(self) -> int:
        return len(places)

    def __getitem__(self, index: int) -> dict[str, bytes]:
        return {"record": self.load(index)}


def pread() -> Any:
    return Own(lambda n: os.pread(descriptor(os.getpid()), places[n][1], places[n][0]))


def headed() -> Any:
    """A record's length is read from its header, so no dry run can tell it."""

    def load(n: int) -> bytes:
        file, offset = descriptor(os.getpid()), places[n][0]
        length = int.from_bytes(os.pread(file, 4, offset + 12), "little")
        return os.pread(file, length, offset)

    return Own(load)


def mapped() -> Any:
    view = mmap.mmap(descriptor(os.getpid()), 0, prot=mmap.PROT_READ)
    return Own(lambda n: view[places[n][0] : sum(places[n])])


def lmdb() -> Any:
    from lmdb import Environment

    store = Environment(root, readonly=True, lock=False, readahead=False)

    def load(n: int) -> Any:
        with store.begin() as transaction:
            return transaction.get(b"%08d" % n)

    return Own(load)


def arrow() -> Any:
    import datasets

    return datasets.load_from_disk(root).shuffle(seed=1, keep_in_memory=True)


@functools.cache
def map_addresses() -> list[int]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [int(line.partition("-")[0], 16) for line in lines if line.endswith(path)]


def check_and_drop(batch: list[dict[str, bytes]]) -> int:
    for sample in batch:
        offset, length = places[int.from_bytes(sample["record"][8:12], "little")]
        assert len(sample["record"]) == length
        start = max(0, offset - offset % mmap.PAGESIZE - MARGIN)
        span = min(offset + length + MARGIN, file_bytes) - start
        for address in map_addresses():
            libc.madvise(address + start, span, mmap.MADV_DONTNEED)
        os.posix_fadvise(descriptor(os.getpid()), start, span, os.POSIX_FADV_DONTNEED)
    return sum(len(sample["record"]) for sample in batch)


file_bytes = os.path.getsize(path)
dataset = globals()[form]()
if "attach" in options:
    import aicache

    aicache.attach(dataset, lambda n: (path, *places[n]))
loader = data.DataLoader(dataset, 32, shuffle=True, num_workers=4, collate_fn=check_and_drop)
for _ in range(4):
    start = time.monotonic()
    total = sum(loader)
    epoch = {"bytes": total, "start": start, "end": time.monotonic()}
    print("RESULT", json.dumps(epoch))
