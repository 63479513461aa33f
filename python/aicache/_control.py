"""The client's side of the control protocol, which docs/protocol.md describes.

A request may wait for the daemon, so only background threads make one. No descriptor is kept
between requests: it would keep the mount busy, also from every forked worker.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import struct
from typing import Any

_IOCTL = 0xFFFFAC01
_FRAME_BYTES = 16383
_HEADER = struct.Struct("<4sHH8sIII")
_PAYLOAD_BYTES = _FRAME_BYTES - _HEADER.size
_MAGIC, _VERSION = b"aicc", 1
_SEND, _POLL, _MORE, _PENDING, _REPLY, _UNKNOWN, _REFUSED = range(1, 8)
# Restarts of the serving process that one request outlasts.
_ATTEMPTS = 100

# fcntl.ioctl keeps the GIL for a buffer of over 1,024 bytes (before Python 3.14), which would stop
# the training thread for as long as the daemon takes. A call through ctypes releases it.
_libc_ioctl = ctypes.CDLL(None, use_errno=True).ioctl
_libc_ioctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p]


class Refused(Exception):
    """The daemon did not carry out a request."""


def request(directory: str, header: dict[str, Any], body: bytes | bytearray = b"") -> Any:
    """Sends one request to the daemon that serves `directory`, and returns its value."""
    line = json.dumps(header).encode() + b"\n"
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for _ in range(_ATTEMPTS):
            reply = _exchange(descriptor, line, body)
            if reply is not None:
                break
        else:
            raise Refused("the daemon keeps restarting")
    finally:
        os.close(descriptor)
    answer = json.loads(reply)
    if "error" in answer:
        raise Refused(answer["error"])
    return answer["ok"]


def _exchange(descriptor: int, line: bytes, body: bytes | bytearray) -> bytes | None:
    """Returns the reply, or None if the serving process restarted before it had given one."""
    exchange = os.urandom(8)
    frame = ctypes.create_string_buffer(_FRAME_BYTES)
    total = len(line) + len(body)
    sent, reply, kind = 0, b"", _MORE
    while True:
        if kind == _MORE and sent < total:
            part = line[sent : sent + _PAYLOAD_BYTES]
            start = max(0, sent - len(line))
            part += body[start : start + _PAYLOAD_BYTES - len(part)]
            frame.raw = (
                _HEADER.pack(_MAGIC, _VERSION, _SEND, exchange, sent, total, len(part)) + part
            )
            sent += len(part)
        else:
            frame.raw = _HEADER.pack(_MAGIC, _VERSION, _POLL, exchange, len(reply), 0, 0)
        try:
            _ioctl(descriptor, frame)
        except OSError as error:
            # The kernel fails a frame that the serving process was taking when it was killed.
            if error.errno == errno.EIO:
                return None
            raise
        magic, _, kind, _, _, reply_bytes, length = _HEADER.unpack_from(frame)
        payload = frame.raw[_HEADER.size : _HEADER.size + length]
        if magic != _MAGIC or not _MORE <= kind <= _REFUSED:
            raise Refused("the answer is not one that this client knows")
        if kind == _REFUSED:
            raise Refused(payload.decode(errors="replace"))
        if kind == _UNKNOWN:
            return None
        if kind == _REPLY:
            reply += payload
            if len(reply) >= reply_bytes:
                return reply


def _ioctl(descriptor: int, frame: ctypes.Array[ctypes.c_char]) -> None:
    while _libc_ioctl(descriptor, _IOCTL, frame) < 0:
        code = ctypes.get_errno()
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
