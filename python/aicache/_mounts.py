"""Finds which aicache mount, if any, a directory is on.

Each directory costs one `lstat`, however many of its files are named.
"""

from __future__ import annotations

import os
import re
import threading
import time
from contextlib import suppress

_MOUNT_TABLE = "/proc/self/mountinfo"
_FILESYSTEM = b"fuse.aicache"
_ANSWER_SECONDS = 1.0

# For each mount point, the thread that last tried it, and the time until which that is waited for.
_trials: dict[str, tuple[threading.Thread, float]] = {}


def any_mounted() -> bool:
    """Whether this process can see an aicache mount. It touches no mounted filesystem."""
    return bool(visible())


def visible() -> list[str]:
    """The aicache mount points of this process."""
    return [point for point, is_ours in _mount_points().items() if is_ours]


def answering() -> list[str]:
    """The visible mounts whose daemons answer now. It waits a little, so only a feed calls it.

    A call to a daemon that has been stopped never returns, so each is made on a thread of its own.
    """
    trials = {}
    for point in visible():
        with suppress(RuntimeError):  # no thread can be started
            if point not in _trials or not _trials[point][0].is_alive():
                thread = threading.Thread(target=_try, args=[point], name="aicache", daemon=True)
                thread.start()
                _trials[point] = thread, time.monotonic() + _ANSWER_SECONDS
            trials[point] = _trials[point]
    for thread, deadline in trials.values():
        thread.join(max(0.0, deadline - time.monotonic()))
    return [point for point, (thread, _) in trials.items() if not thread.is_alive()]


def _try(point: str) -> None:
    with suppress(OSError):  # a request then fails at once too
        os.statvfs(point)


def _mount_points() -> dict[str, bool]:
    """Maps each mount point to whether aicache is what shows there."""
    try:
        with open(_MOUNT_TABLE, "rb") as table:
            lines = table.read().split(b"\n")[:-1]
    except OSError:
        return {}
    points = {}
    for line in lines:
        point = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), line.split(b" ")[4])
        points[os.fsdecode(point)] = line.partition(b" - ")[2].split(b" ")[0] == _FILESYSTEM
    return points


class Mounts:
    """The mount table and the symbolic links as they were when first asked about."""

    def __init__(self) -> None:
        self._points = _mount_points()
        self._real = {"/": "/"}

    def find(self, directory: str) -> tuple[str, str] | None:
        """Splits an absolute directory into an aicache mount point and a prefix beneath it.

        The prefix is empty or ends in a slash, and passes through no symbolic link.
        """
        real = point = self._resolve(directory)
        while point not in self._points and point != "/":
            point = os.path.dirname(point)
        if not self._points.get(point):
            return None
        return point, (real + "/")[len(point) :].lstrip("/")

    def _resolve(self, directory: str) -> str:
        real = self._real.get(directory)
        if real is None:
            parent, _, name = directory.rpartition("/")
            real = os.path.normpath(os.path.join(self._resolve(parent or "/"), name))
            if os.path.islink(real):
                real = os.path.realpath(real)
            self._real[directory] = real
        return real
