"""The same cached reads through local files, aicache and each peer, taken in turns."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .dataset import MIB, Sample
from .mount import tier_flags
from .peers import Peer
from .rig import Rig
from .system import drop_from_page_cache, files_under

LOCAL, AICACHE = "local files", "aicache"
LEAST_RAM = 8 * MIB

# Reads everything under a root once, in the order of a numbered round, and returns the seconds.
Pass = Callable[[Path, int], float]


@dataclass
class Entrant:
    name: str
    root: Path
    cache: Path


def enter(
    rig: Rig, samples: Sequence[Sample], peers: Sequence[Peer], on_disk: bool
) -> list[Entrant]:
    """Mounts each with room for everything. On disk, aicache's RAM is a tenth of the data."""
    total = sum(sample.size for sample in samples)
    room = 2 * total + 256 * MIB
    local = rig.local_copy(samples)
    mount = rig.mount(*(tier_flags(max(total / 10, LEAST_RAM), room) if on_disk else []))
    entrants = [Entrant(LOCAL, local, local), Entrant(AICACHE, mount.root, mount.cache)]
    return entrants + [Entrant(peer.name, *peer.mount(rig, samples, room)) for peer in peers]


def fill(entrants: Sequence[Entrant], read: Pass) -> None:
    for entrant in entrants:
        read(entrant.root, 0)
    os.sync()


def race(
    entrants: Sequence[Entrant], samples: Sequence[Sample], read: Pass, on_disk: bool, rounds: int
) -> dict[str, float]:
    """Returns each entrant's median seconds. Each round starts with another entrant."""
    seconds: dict[str, list[float]] = {entrant.name: [] for entrant in entrants}
    for turn in range(rounds):
        first = turn % len(entrants)
        for entrant in [*entrants[first:], *entrants[:first]]:
            if on_disk:
                drop_from_page_cache(entrant.root / sample.key for sample in samples)
                os.sync()
                drop_from_page_cache(files_under(entrant.cache))
            else:
                # Some hosts reclaim pages that lie idle while the others have their turns.
                read(entrant.root, 0)
            seconds[entrant.name].append(read(entrant.root, turn + 1))
    return {name: statistics.median(times) for name, times in seconds.items()}
