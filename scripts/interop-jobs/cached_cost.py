"""The client's part of the CPU time of a job whose files are cached: cached_cost.py ROOT [drop].

The client's own code is timed, since the difference between two jobs is lost in their noise. With
`drop`, each file leaves the page cache once read.
"""

from __future__ import annotations

import glob
import json
import multiprocessing
import os
import resource
import sys
import time
from typing import Any

import aicache
from torch.utils import data

paths, drops = sorted(glob.glob(f"{sys.argv[1]}/*/*")), "drop" in sys.argv[2:]
spent = dict.fromkeys(["to import it", "on the training thread", "on its own thread"], 0.0)
spent["in its forks"] = 0.0
in_workers = multiprocessing.Value("d")


class Own(data.Dataset):
    def __len__(self) -> int:
        return len(paths)

    def __getitem__(self, index: int) -> int:
        with open(paths[index], "rb") as file:
            size = len(file.read())
            if drops:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return size


def charge(owner: Any, name: str, where: str | None) -> None:
    """Adds the CPU time of each call of a function to `spent`, or else to `in_workers`."""
    function = getattr(owner, name)

    def timed(*args: Any) -> Any:
        start = time.thread_time()
        value = function(*args)
        seconds = time.thread_time() - start
        if where is None:
            with in_workers.get_lock():
                in_workers.value += seconds
        else:
            spent[where] += seconds
        return value

    setattr(owner, name, timed)


def charging_waitpid(pid: int, options: int) -> tuple[int, int]:
    pid, status, usage = os.wait4(pid, options)
    if sys._getframe(1).f_globals["__name__"].startswith("aicache."):
        spent["in its forks"] += usage.ru_utime + usage.ru_stime
    return pid, status


def main() -> None:
    charge(aicache, "install", "to import it")
    aicache.install()
    from aicache import _feed, _fetchers, _loaders

    charge(_loaders._Watch, "observe_fetches", "on the training thread")
    charge(_loaders._Cursor, "guard", "on the training thread")
    charge(_feed.Feed, "_run", "on its own thread")
    charge(_fetchers.Observer, "before", None)
    charge(_fetchers.Observer, "after", None)
    os.waitpid = charging_waitpid  # type: ignore[assignment]
    loader = data.DataLoader(Own(), batch_size=32, shuffle=True, num_workers=4)
    for _ in range(4):
        for _ in loader:
            pass
    _feed.close_all()
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    total = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    print("RESULT", json.dumps({**spent, "in the workers": in_workers.value, "total": total}))


main()
