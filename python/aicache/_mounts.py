"""Finds which aicache mount, if any, a directory is on.

Each directory costs one `lstat`, however many of its files are named.
"""

from __future__ import annotations

import os
import re

_MOUNT_TABLE = "/proc/self/mountinfo"
_FILESYSTEM = b"fuse.aicache"


def any_mounted() -> bool:
    """Whether this process can see an aicache mount. It touches no mounted filesystem."""
    return bool(visible())


def visible() -> list[str]:
    """The aicache mount points of this process."""
    return [point for point, is_ours in _mount_points().items() if is_ours]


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
