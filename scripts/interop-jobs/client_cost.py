"""Times the client on a shuffled epoch: client_cost.py ROOT COUNT DIRECTORIES [own].

It runs under `aicache run`, on the testbed's series. That is not walked, so only the client is timed.
With `own`, the dataset is of a class that the client must learn, and the first batches are read.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from typing import Any
from unittest.mock import patch

import torch
from aicache import _control, _loaders, _mounts
from torchvision.datasets import DatasetFolder

root, count, directories = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
cost: dict[str, float] = {}
guarded: list[float] = []
request, guard = _control.request, _loaders._Cursor.guard


class Unread(DatasetFolder):
    def __init__(self) -> None:
        self.samples = [
            (f"{root}/class{n * directories // count:04}/sample_{n:08}.bin", 0)
            for n in range(count)
        ]

    def __getitem__(self, index: int) -> int:
        return index


class Own:
    def __init__(self) -> None:
        self.samples = Unread().samples

    def __len__(self) -> int:
        return count

    def __getitem__(self, index: int) -> int:
        with open(self.samples[index][0], "rb") as file:
            return len(file.read())


def timed_request(directory: str, header: dict[str, Any], body: Any = b"") -> Any:
    if header["op"] == "plan":
        cost.setdefault("first_plan", time.monotonic() - start)
    value = request(directory, header, body)
    if header["op"] == "plan" and value["paths"] >= count:
        cost.update(cpu=time.thread_time(), whole_plan=time.monotonic() - start)
    return value


def timed_guard(*arguments: Any) -> None:
    began = time.monotonic()
    guard(*arguments)
    guarded.append(time.monotonic() - began)


def steps_a_second(until: Any) -> float:
    """A step is 100 small operators, each of which lets go of the GIL, and a wait for the GPU."""
    began, steps, weights = time.monotonic(), 0, torch.ones(16)
    while not steps or not until(time.monotonic() - began):
        for _ in range(100):
            weights.mul_(1)
        time.sleep(0.02)
        steps += 1
    return steps / (time.monotonic() - began)


_control.request = timed_request
_loaders._Cursor.guard = timed_guard  # type: ignore[assignment]
usual = steps_a_second(lambda seconds: seconds > 0.5)
dataset = Own() if "own" in sys.argv[4:] else Unread()
loader = torch.utils.data.DataLoader(dataset, batch_size=256, shuffle=True)
with patch.object(_mounts, "any_mounted", lambda: False):
    # Every run draws the same batch, and the first brings it into the cache.
    for _ in range(2):
        torch.manual_seed(0)
        start = time.monotonic()
        next(iter(loader))
        cost["first_batch_alone"] = time.monotonic() - start
torch.manual_seed(0)
start = time.monotonic()
batches = iter(loader)
next(batches)
cost["first_batch"] = time.monotonic() - start
cost["speed"] = steps_a_second(lambda seconds: "whole_plan" in cost or seconds > 120) / usual
for _ in range(3):
    next(batches)
cost.update(start=guarded[0], batch=2 * statistics.mean(guarded[2:]))
print("RESULT", json.dumps(cost))
