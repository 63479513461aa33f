"""Turns a job's paths and ranges into the protocol's records, one order for each mount.

A job moves in steps, such as batches, and a step may have any number of records on a mount. So
each order also counts its records up to the end of each step.
"""

from __future__ import annotations

import operator
import os
from array import array
from typing import Any, Iterable, Sequence, Tuple, Union

from ._mounts import Mounts

Path = Union[str, bytes, "os.PathLike[Any]"]
Place = Union[Path, Tuple[Path, int, int]]
Entry = Union[Place, Sequence[Place], None]


def suffix(path: str) -> str:
    """The extension of a file, unless it is only a number as in `shard.003`."""
    return os.path.splitext(path)[1].rstrip("0123456789")


class MountOrder:
    """The part of an order that lies on one mount."""

    def __init__(self, steps_before: int) -> None:
        self.body = bytearray()
        self.pending: list[str] = []
        self._records_before = array("Q", bytes(8 * (steps_before + 1)))
        self._epoch_is_empty = True

    def position(self, steps: int) -> int:
        """How many records the first `steps` steps have."""
        return self._records_before[max(0, min(steps, len(self._records_before) - 1))]

    def end_step(self) -> None:
        self._records_before.append(self._records_before[-1] + len(self.pending))
        if self.pending:
            self.pending.append("")
            self.body += os.fsencode("\0".join(self.pending))
            self.pending.clear()
            self._epoch_is_empty = False

    def end_epoch(self) -> None:
        if not self._epoch_is_empty:
            self.body.append(0)
            self._epoch_is_empty = True


class Records:
    """An order being written. Entries that are on no aicache mount are left out."""

    def __init__(self, cwd: str) -> None:
        self.by_mount: dict[str, MountOrder] = {}
        self._ranged: set[tuple[str, str]] = set()  # directories and names
        self._steps = 0
        self._cwd = cwd
        self._mounts = Mounts()
        self._elsewhere: list[str] = []
        self._directories: dict[str, tuple[list[str], str]] = {}

    @property
    def ranged(self) -> set[tuple[str, str]]:
        """The mount point and suffix of each file that is named with a range."""
        found = (
            (self._mounts.find(os.path.join(self._cwd, directory)), name)
            for directory, name in self._ranged
        )
        return {(home[0], suffix(name)) for home, name in found if home is not None}

    def add_step(self, entries: Iterable[Entry]) -> None:
        known = self._directories.get
        for entry in entries:
            # This loop runs once a sample, so its usual case calls no Python function.
            if type(entry) is str:
                directory, _, name = entry.rpartition("/")
                home = known(directory)
                if home is not None and name:
                    home[0].append(home[1] + name)
                    continue
            self._add(entry)
        self._steps += 1
        self._elsewhere.clear()
        for order in self.by_mount.values():
            order.end_step()

    def end_epoch(self) -> None:
        for order in self.by_mount.values():
            order.end_epoch()

    def _add(self, entry: Any) -> None:
        if isinstance(entry, (str, bytes, os.PathLike)):
            self._add_path(entry, "")
        elif isinstance(entry, (list, tuple)):
            if len(entry) == 3 and hasattr(entry[1], "__index__"):
                offset, length = operator.index(entry[1]), operator.index(entry[2])
                if offset < 0 or length < 0:
                    raise ValueError(f"{entry!r} has a negative offset or length")
                if length > 0:
                    self._add_path(entry[0], f"/{offset}/{length}/")
            else:
                for place in entry:
                    self._add(place)
        elif entry is not None:
            raise TypeError(f"{entry!r:.80} is neither a path nor a (path, offset, length)")

    def _add_path(self, path: Path, byte_range: str) -> None:
        directory, slash, name = os.fsdecode(path).rpartition("/")
        if name:
            # An empty `directory` is the working directory, so the root has to be spelled out.
            pending, prefix = self._home(directory or slash)
            pending.append(byte_range + prefix + name)
            if byte_range:
                self._ranged.add((directory or slash, name))

    def _home(self, directory: str) -> tuple[list[str], str]:
        """The list that takes the records of `directory`'s files, and how those records begin."""
        key = directory or "."
        home = self._directories.get(key)
        if home is None:
            found = self._mounts.find(os.path.join(self._cwd, key))
            if found is None:
                home = self._elsewhere, ""
            else:
                point, prefix = found
                if point not in self.by_mount:
                    self.by_mount[point] = MountOrder(self._steps)
                home = self.by_mount[point].pending, prefix
            self._directories[key] = home
        return home
