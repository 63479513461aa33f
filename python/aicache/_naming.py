"""Names a dataset for its recording, alike in every rank and in the next run of the job.

The name has the class, the length, and those strings among the dataset's attributes that tell one
split from another. Strings that may differ between ranks, such as a log's path, are left out.
No code of the dataset's is run.
"""

from __future__ import annotations

import hashlib
import os
import re
import weakref
from collections import deque
from contextlib import suppress
from itertools import count, islice
from pathlib import PurePath
from types import ModuleType
from typing import Any, Iterator, NamedTuple, Sequence

_MAX_VALUES = 256
_MAX_VALUES_OF_CONTAINER = 64
_MAX_DEPTH = 3
_MAX_CLASS_CHARS = 48
_SPLIT = re.compile(r"[\w.-]{0,24}(train|val|test|dev)[\w.-]{0,24}", re.IGNORECASE)


class Identity(NamedTuple):
    name: str
    points: frozenset[str]  # the mounts on which the dataset's attributes name a path


# By the id and the length of each live dataset. A dataset may gain attributes as it is read.
_known: dict[tuple[int, int], Identity] = {}
_taken: set[str] = set()


def identify(dataset: Any, size: int, points: Sequence[str]) -> Identity:
    key = id(dataset), size
    if key in _known:
        return _known[key]
    marks, named = [type(dataset).__qualname__], set()
    for text, is_of_sample in _strings(dataset, size):
        path = os.path.abspath(text) if "/" in text else ""
        point = next((it for it in points if f"{path}/".startswith(f"{it}/")), None)
        if point is not None:
            named.add(point)
            marks.append(path[len(point) :])
        elif is_of_sample or _SPLIT.fullmatch(text):
            marks.append(text)
    digest = hashlib.sha256(ascii(sorted(set(marks))).encode()).hexdigest()[:16]
    stem = f"{type(dataset).__name__[:_MAX_CLASS_CHARS]}-{size}-{digest}"
    # Datasets that look alike are told apart by the order in which the job first reads them.
    name = next(name for number in count() if (name := f"{stem}-{number}") not in _taken)
    identity = Identity(name, frozenset(named))
    with suppress(TypeError):  # a list, for one, takes no weak reference
        weakref.finalize(dataset, _release, key).atexit = False
        _known[key] = identity
        _taken.add(name)
    return identity


def _release(key: tuple[int, int]) -> None:
    _taken.discard(_known.pop(key).name)


def _strings(dataset: Any, size: int) -> Iterator[tuple[str, bool]]:
    """The nearest strings, each with whether it is from a list that has an item for each sample."""
    waiting = deque([(dataset, 0, False)])
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        value, depth, is_of_sample = waiting.popleft()
        kind = type(value)
        if issubclass(kind, (str, PurePath)):
            yield str(value), is_of_sample
        elif depth < _MAX_DEPTH and not issubclass(kind, (type, ModuleType)):
            parts: Any = ()
            if kind in (list, tuple):
                is_of_sample = is_of_sample or len(value) == size
                parts = value[: 1 if len(value) == size else 2]
            elif kind is dict:
                parts = value.values()
            else:
                with suppress(AttributeError):
                    parts = object.__getattribute__(value, "__dict__").values()
            nearest = list(islice(parts, _MAX_VALUES_OF_CONTAINER))
            waiting.extend((part, depth + 1, is_of_sample) for part in nearest)
