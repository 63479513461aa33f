"""Tells the page faults that look a sample up in a mapped file from those that read it.

A B-tree or a table of offsets is read by other code than the record that it leads to. So a fault
is known by its site: the machine instruction, the line of Python that was running, and how many
faults those two have had in this sample. A dry run gives true contents to a lookup, and zeros to
the rest.
"""

from __future__ import annotations

import mmap
from collections import Counter
from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple

Code = Tuple[int, int, int]  # the instruction, and the id and line of the Python function
Site = Tuple[Code, int]
Fault = Tuple[str, int, Site]  # the path, and the offset of the page

# No tree is deeper, so later faults of the same code share a site.
MAX_TURN = 6
_MIN_RECORD_PAGES = 3


class Sites(NamedTuple):
    lookups: frozenset[Site]
    records: frozenset[Site]


def runs(faults: Sequence[Fault]) -> list[list[Fault]]:
    """Groups adjacent pages, in the order of each group's first fault. A copy may go backwards."""
    found: list[list[tuple[Fault, int]]] = []
    following = None
    for fault, turn in sorted(zip(faults, range(len(faults)))):
        if fault[:2] != following:
            found.append([])
        found[-1].append((fault, turn))
        following = fault[0], fault[1] + mmap.PAGESIZE
    found.sort(key=lambda run: min(turn for _, turn in run))
    return [[fault for fault, _ in run] for run in found]


def classify(samples: Iterable[Sequence[Fault]]) -> Sites:
    """Sorts the sites of some samples' faults by what each has more often been."""
    votes: Counter[Site] = Counter()
    for faults in samples:
        for site, is_record in _judge(runs(faults)):
            votes[site] += 1 if is_record else -1
    lookups = frozenset(site for site, count in votes.items() if count <= 0)
    return Sites(lookups, frozenset(votes) - lookups)


def _judge(grouped: list[list[Fault]]) -> Iterator[tuple[Site, bool]]:
    """A long run is a record, and so is the last, since nothing was looked up in it."""
    for run in grouped:
        for site in {site for _, _, site in run}:
            yield site, len(run) >= _MIN_RECORD_PAGES or run is grouped[-1]
