"""Orders that a job lists itself, for `aicache.plan`."""

from __future__ import annotations

import os
from itertools import islice
from typing import Any, Iterator, Sequence

from . import _mounts
from ._feed import MAX_ENTRIES, Feed, Order
from ._records import Entry

# Positions are exact up to this many entries, and rounded down a little in a longer order.
_MAX_STEPS = 65536

_named: dict[str, Feed] = {}


class ListedOrder(Order):
    def __init__(self, epochs: Sequence[Any]) -> None:
        super().__init__()
        self.count = 0
        self._epochs: list[list[Entry]] = []
        room = MAX_ENTRIES
        for epoch in epochs:
            self._epochs.append(list(islice(_entries(epoch), room)))
            room -= len(self._epochs[-1])
        self._lengths = [len(epoch) for epoch in self._epochs]
        self._step = 1 + sum(self._lengths) // _MAX_STEPS

    def steps(self) -> Iterator[Sequence[Entry] | None]:
        for epoch in self._epochs:
            for start in range(0, len(epoch), self._step):
                yield epoch[start : start + self._step]
            yield None

    def steps_done(self) -> int:
        steps, left = 0, int(self.count)
        for length in self._lengths:
            if left < length:
                return steps + left // self._step
            steps += len(range(0, length, self._step))
            left -= length
        return steps

    def describe(self, has_plan: bool) -> tuple[str, str | None]:
        return ("listed", None) if has_plan else ("none", "its paths are on no mount")

    def release(self) -> None:
        self._epochs = []


def _entries(epoch: Any) -> Any:
    if isinstance(epoch, (str, bytes, os.PathLike)):
        return [epoch]
    if hasattr(epoch, "numpy"):
        epoch = epoch.numpy()
    return epoch.tolist() if hasattr(epoch, "tolist") else epoch


def submit(epochs: Sequence[Any], name: str | None) -> ListedOrder | None:
    if not _mounts.any_mounted():
        return None
    order = ListedOrder(epochs)
    if name is None:
        Feed(None).submit(order)
    else:
        if name not in _named or _named[name].is_inherited:
            _named[name] = Feed(str(name))
        _named[name].submit(order)
    return order
