"""Finds how one path follows from another, as `labels/7.txt` does from `images/7.jpg`."""

from __future__ import annotations

import re
from os.path import commonprefix
from typing import Iterator, NamedTuple, Sequence

_WORDS = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_MAX_CORES = 16


class Renaming(NamedTuple):
    """Replaces a run of directories, and what stands before and after the core of a name."""

    old_directories: str
    new_directories: str
    old_head: str
    old_tail: str
    new_head: str
    new_tail: str

    def apply(self, path: str) -> str | None:
        """The other path, or None if `path` is not of the form that this was found from."""
        old, new, old_head, old_tail, new_head, new_tail = self
        directory, stem, _ = _split(path)
        before, found, after = directory.rpartition(old)
        if not (found and stem.startswith(old_head) and stem.endswith(old_tail)):
            return None
        core = stem[len(old_head) : len(stem) - len(old_tail)]
        return f"{before}{new}{after}{new_head}{core}{new_tail}"[1:]


def find(pairs: Sequence[tuple[str, str]]) -> Renaming | None:
    """A renaming that turns the first path of every pair into the second."""
    for pair in pairs:
        for renaming in _between(*pair):
            if all(renaming.apply(first) == second for first, second in pairs):
                return renaming
    return None


def _split(path: str) -> tuple[str, str, str]:
    """The directory with a slash added in front, the stem, and the extension with its dot."""
    at = path.rfind("/") + 1
    dot = path.rfind(".", at)
    if dot < 0:
        dot = len(path)
    return "/" + path[:at], path[at:dot], path[dot:]


def _between(first: str, second: str) -> Iterator[Renaming]:
    (old_directory, old_stem, _), (new_directory, new_stem, extension) = map(
        _split, (first, second)
    )
    old, new = old_directory.split("/")[1:-1], new_directory.split("/")[1:-1]
    shared = len(commonprefix([old, new]))
    old, new = old[shared:], new[shared:]
    shared = len(commonprefix([old[::-1], new[::-1]]))
    old, new = old[: len(old) - shared], new[: len(new) - shared]
    a, b = _WORDS.findall(old_stem), _WORDS.findall(new_stem)
    # The core is a run of words that both names have, and the longest is the likeliest.
    runs = [(len(commonprefix([a[i:], b[j:]])), i, j) for i in range(len(a)) for j in range(len(b))]
    for size, i, j in sorted(runs, reverse=True)[:_MAX_CORES]:
        yield Renaming(
            "/".join(["", *old, ""]),
            "/".join(["", *new, ""]),
            "".join(a[:i]),
            "".join(a[i + size :]),
            "".join(b[:j]),
            "".join(b[j + size :]) + extension,
        )
