"""Times shuffled epochs of a dataset of the job's own: own_class.py ROOT [labels] [c] [attach].

Each file leaves the page cache once read, as it would if the dataset exceeded the host's RAM.
"""

from __future__ import annotations

import ctypes
import glob
import json
import os
import sys
import time

from torch.utils import data

root, options = sys.argv[1], sys.argv[2:]
libc = ctypes.CDLL(None)


def load(path: str) -> int:
    with open(libc.open(path.encode(), os.O_RDONLY) if "c" in options else path, "rb") as file:
        size = len(file.read())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return size


class Own(data.Dataset):
    def __init__(self) -> None:
        self.images = sorted(glob.glob(f"{root}/images/*/*"))

    def __len__(self) -> int:
        return len(self.images)

    def files(self, index: int) -> list[str]:
        image = self.images[index]
        return [image, image.replace("/images/", "/labels/")] if "labels" in options else [image]

    def __getitem__(self, index: int) -> int:
        return sum(map(load, self.files(index)))


dataset = Own()
if "attach" in options:
    import aicache

    aicache.attach(dataset, dataset.files)
loader = data.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4)
for _ in range(4):
    start = time.monotonic()
    total = sum(int(sizes.sum()) for sizes in loader)
    print("RESULT", json.dumps({"bytes": total, "seconds": time.monotonic() - start}))
