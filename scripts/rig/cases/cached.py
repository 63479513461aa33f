"""Shuffled epochs of a dataset that is all cached, beside local files and each peer on PATH."""

from __future__ import annotations

import statistics
import time
from functools import partial
from pathlib import Path

from .. import contest, peers
from ..dataset import MIB, SAMPLE_BYTES
from ..figure import COUNT, RATIO, SHARE, Case, Figure, Figures
from ..mount import Mount, tier_flags
from ..rig import Rig
from ..system import cpu_seconds, disk_bytes

LIFETIME_SECONDS = 2


def against_peers(rig: Rig, count: int, size: int, on_disk: bool, lead: float) -> Figures:
    series = rig.dataset(count, size)
    entrants = contest.enter(rig, series.samples(), peers.installed(rig.options), on_disk)
    readers, rounds = rig.readers(), 1 + 2 * rig.options.epochs

    def read(root: Path, epoch: int) -> float:
        return readers.epoch(root, series.shuffled(epoch))

    contest.fill(entrants, read)
    pid = rig.mounts[0].pid()
    before = cpu_seconds(pid)
    seconds = contest.race(entrants, series.samples(), read, on_disk, rounds)
    cost = (cpu_seconds(pid) - before) / (rounds if on_disk else 2 * rounds) / series.count
    for name, taken in seconds.items():
        yield Figure(f"samples a second: {name}", series.count / taken, COUNT)
    yield Figure("aicache's CPU time for a sample", cost * 1e6, "{:.0f} us")
    ours, _ = seconds.pop(contest.AICACHE), seconds.pop(contest.LOCAL)
    if seconds:
        yield Figure("times the speed of the best peer", min(seconds.values()) / ours, RATIO, lead)


def outlasting(rig: Rig, directory: bool) -> Figures:
    """Epochs back to back for two short lifetimes stand in for one long epoch."""
    series = rig.dataset()
    lifetimes = ("indefinite", f"{LIFETIME_SECONDS}s")
    lasting, expiring = (rig.mount("--metadata-ttl", it, directory=directory) for it in lifetimes)
    readers, order = rig.readers(), series.shuffled(0)
    for mount in (lasting, expiring):
        readers.epoch(mount.root, order, drop=True)
    rig.testbed.set_link(0.5 if directory else 20)
    rig.testbed.take_counters()
    epochs: dict[Mount, list[float]] = {lasting: [], expiring: []}
    for _ in range(rig.options.epochs):
        for mount, seconds in epochs.items():
            end = time.monotonic() + 2 * LIFETIME_SECONDS
            while time.monotonic() < end:
                seconds.append(readers.epoch(mount.root, series.shuffled(len(seconds)), drop=True))
    ratio = statistics.mean(epochs[expiring]) / statistics.mean(epochs[lasting])
    yield Figure("time, against no expiry", ratio, RATIO, most=None if directory else 1.1)
    asked = rig.testbed.counters()
    each = (asked["lists"] + asked["stats"] + asked["opens"]) / len(epochs[expiring]) / series.count
    yield Figure("metadata requests for a sample", each, "{:.4f}", most=1 if directory else 0.01)


def with_overlay(rig: Rig, on_disk: bool) -> Figures:
    """Each directory of the dataset has a file in the overlay, as it would once in use."""
    series = rig.dataset()
    tiers = tier_flags(32 * MIB, 2 * series.total_bytes + 64 * MIB) if on_disk else []
    plain, writable = rig.mount(*tiers), rig.mount(*tiers, "--overlay", str(rig.directory("over")))
    for directory in {(writable.root / sample.key).parent for sample in series.samples()}:
        (directory / "index").write_text("beside the data")
    mounts = {"no overlay": plain, "an overlay": writable}
    entrants = [contest.Entrant(name, it.root, it.cache) for name, it in mounts.items()]
    readers, rounds = rig.readers(), 1 + 4 * rig.options.epochs

    def read(root: Path, epoch: int) -> float:
        return readers.epoch(root, series.shuffled(epoch))

    for mount in mounts.values():
        read(mount.root, 0)
    seconds = contest.race(entrants, series.samples(), read, on_disk, rounds)
    for name, taken in seconds.items():
        yield Figure(f"samples a second with {name}", series.count / taken, COUNT)
    share = seconds["no overlay"] / seconds["an overlay"]
    yield Figure("speed with an overlay, against none", share, SHARE, least=0.7)


def disk_used(rig: Rig) -> Figures:
    series = rig.dataset()
    mount = rig.mount(*tier_flags(32 * MIB, 4 * series.total_bytes + 64 * MIB))
    rig.readers().epoch(mount.root, series.shuffled(0))
    mount.umount()
    used = disk_bytes(mount.cache) / series.total_bytes
    yield Figure("disk used, against the samples' bytes", used, RATIO, 1, 1.05)


CASES: dict[str, Case] = {
    **{
        f"cached-{tier}{suffix}": partial(
            against_peers, count=count, size=size, on_disk=tier == "disk", lead=lead
        )
        for suffix, count, size, lead in (
            ("", 4000, SAMPLE_BYTES, 2),
            ("-4k", 8000, 4000, 1),
            ("-3m", 256, 3_000_000, 1),
        )
        for tier in ("ram", "disk")
    },
    "outlasting-s3": partial(outlasting, directory=False),
    "outlasting-directory": partial(outlasting, directory=True),
    "overlay-ram": partial(with_overlay, on_disk=False),
    "overlay-disk": partial(with_overlay, on_disk=True),
    "disk-used": disk_used,
}
