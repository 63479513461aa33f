"""A value that a loader's process sets and its workers read, however they were started.

For workers it lives in an unnamed file, so it needs no lock and leaves nothing behind.
"""

from __future__ import annotations

import ctypes
import marshal
import os
import struct
import weakref
import zlib
from multiprocessing import reduction
from typing import Any

_HEADER = struct.Struct("<II")  # the length and the checksum of what follows
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def unnamed_file() -> int:
    """Conda's builds of Python have no `os.memfd_create`, and nor has glibc before 2.27."""
    if hasattr(_libc, "memfd_create"):
        descriptor: int = _libc.memfd_create(b"aicache", _MFD_CLOEXEC)
        if descriptor >= 0:
            return descriptor
    return os.open("/dev/shm", os.O_RDWR | os.O_TMPFILE, 0o600)


class Value:
    """It is for a loader without workers, and holds no descriptor."""

    _value: Any = None

    def set(self, value: Any) -> None:
        self._value = value

    def get(self) -> Any:
        return self._value


class SharedValue(Value):
    """It can be pickled only for a process that is being started."""

    def __init__(self, duplicate: Any = None) -> None:
        self._descriptor: int = unnamed_file() if duplicate is None else duplicate.detach()
        self._header = b""
        weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedValue, (reduction.DupFd(self._descriptor),)

    def set(self, value: Any) -> None:
        data = marshal.dumps(value)
        os.pwrite(self._descriptor, _HEADER.pack(len(data), zlib.crc32(data)) + data, 0)

    def get(self) -> Any:
        """The latest value, or the one before while that is being written. At first it is None."""
        header = os.pread(self._descriptor, _HEADER.size, 0)
        if header != self._header:
            length, checksum = _HEADER.unpack(header)
            data = os.pread(self._descriptor, length, _HEADER.size)
            if zlib.crc32(data) == checksum:
                self._header, self._value = header, marshal.loads(data)
        return self._value
