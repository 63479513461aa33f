"""The CPU time of a job whose files are all cached, with the client and without: cached_cost.py ROOT.

One process runs the same short job many times, by turns, so that a change in the host's speed falls
on both alike. The time is that of the process, its workers and the client's forks.
"""

from __future__ import annotations

import gc
import glob
import json
import resource
import sys

from aicache import _feed, _mounts
from torch.utils import data

EPOCHS, TURNS = 4, 11
paths = sorted(glob.glob(f"{sys.argv[1]}/*/*"))


class Own(data.Dataset):
    def __len__(self) -> int:
        return len(paths)

    def __getitem__(self, index: int) -> int:
        with open(paths[index], "rb") as file:
            return len(file.read())


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def job(has_client: bool) -> float:
    _mounts.any_mounted = lambda: has_client
    gc.collect()
    start = cpu_seconds()
    loader = data.DataLoader(Own(), batch_size=32, shuffle=True, num_workers=4)
    for _ in range(EPOCHS):
        for _ in loader:
            pass
    _feed.close_all()
    return cpu_seconds() - start


job(False)
for turn in range(TURNS):
    seconds = {has_client: job(has_client) for has_client in (turn % 2 == 0, turn % 2 == 1)}
    print("RESULT", json.dumps({"with": seconds[True], "without": seconds[False]}))
