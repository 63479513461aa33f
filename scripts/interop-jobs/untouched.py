"""Times shuffled epochs of a DatasetFolder, and knows nothing of aicache: untouched.py ROOT."""

import json
import os
import sys
import time

import torch
from torchvision import datasets


def load(path: str) -> int:
    """The file then leaves the page cache, as it would if the dataset exceeded the host's RAM."""
    with open(path, "rb") as file:
        size = len(file.read())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return size


dataset = datasets.DatasetFolder(sys.argv[1], load, extensions=(".bin",))
loader = torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4)
for _ in range(3):
    start = time.monotonic()
    total = sum(int(sizes.sum()) for sizes, _ in loader)
    print("RESULT", json.dumps({"bytes": total, "seconds": time.monotonic() - start}))
