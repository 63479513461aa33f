"""The requests that make and read a recording: the daemon's notes of what each sample read."""

from __future__ import annotations

import struct
import zlib
from typing import Any, Sequence

from . import _control

NO_SAMPLE = (1 << 64) - 1
_MAX_SAMPLES_A_REQUEST = 65536


def number(key: Any) -> int:
    """The index under which a key is recorded. Keys such as strings are hashed to 32 bits."""
    return key if type(key) is int and 0 <= key < 1 << 32 else zlib.crc32(ascii(key).encode())


def record(point: str, name: str, starts: Sequence[tuple[int, int]] = ()) -> None:
    """Says when this thread began to load each index. The first call starts the log of its reads."""
    words = [word for start in starts[-_MAX_SAMPLES_A_REQUEST:] for word in start]
    _control.request(point, {"op": "record", "dataset": name}, _packed(words))


def recall(point: str, name: str, keys: Sequence[Any]) -> list[list[Any]]:
    """What each key was seen to read on one mount."""
    found = []
    for at in range(0, len(keys), _MAX_SAMPLES_A_REQUEST):
        body = _packed([number(key) for key in keys[at : at + _MAX_SAMPLES_A_REQUEST]])
        found += _control.request(point, {"op": "recall", "dataset": name}, body)
    return [
        [f"{point}/{it}" if type(it) is str else (f"{point}/{it[0]}", *it[1:]) for it in places]
        if places
        else []
        for places in found
    ]


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}Q", *words)
