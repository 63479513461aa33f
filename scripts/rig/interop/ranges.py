"""How fast real PyTorch loaders read samples that lie within one large file."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from ..dataset import GIB, SAMPLE_BYTES
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import SMALL_RAM, capacity_flags, tier_flags
from ..rig import Rig
from .environments import TORCH
from .jobs import JOBS, execute, make_data, results, with_client
from .speed import LINK_RATE

SHARE_THAT_FITS = 0.5
# Each slice costs a read-around of 128 KiB, so this is half of what the link can carry.
SLICES_A_SECOND = 400


def records(rig: Rig, form: str, options: tuple[str, ...] = ()) -> Figures:
    """Records of many lengths, half of which fit. `form` names a dataset of records.py."""
    places = rig.home / "places.json"
    shape = rig.options.count or 3000, rig.options.size or SAMPLE_BYTES
    for file in make_data(rig, TORCH, "records", form, *shape, places).iterdir():
        rig.testbed.upload(file.name, file)
        file.unlink()
    rig.testbed.set_link(20, LINK_RATE)
    mount = rig.mount(*capacity_flags(SHARE_THAT_FITS * shape[0] * shape[1]))
    marks: list[tuple[float, int, int]] = []

    def mark() -> None:
        reads = mount.stats()["reads"]
        asked = reads["ram_bytes"] + reads["disk_bytes"] + reads["miss_bytes"]
        marks.append((time.monotonic(), rig.testbed.counters()["body_bytes"], asked))

    def growth(first: Any, last: Any) -> list[float]:
        """The seconds, the bytes fetched and the bytes that the kernel asked for, in some epochs."""
        start = min(marks, key=lambda it: abs(it[0] - first["start"]))
        end = min(marks, key=lambda it: abs(it[0] - last["end"]))
        return [after - before for before, after in zip(start, end)]

    job = [TORCH.program(rig), JOBS / "records.py", mount.root, form, places, *options]
    epochs = results(execute(rig, [*with_client(rig), *job], mark))
    mark()
    total = epochs[0]["bytes"]
    for number, epoch in enumerate(epochs):
        _, fetched, asked = growth(epoch, epoch)
        label = f"epoch {number}: {asked / total:.3f} asked for, {fetched / total:.3f} fetched"
        yield Figure(label, epoch["end"] - epoch["start"], SECONDS)
    later, floor = epochs[1:], 1 - SHARE_THAT_FITS
    seconds, fetched, asked = (amount / len(later) for amount in growth(later[0], later[-1]))
    if form in ("pread", "headed"):
        speed = floor * total / LINK_RATE / seconds
        yield Figure("of the limit, from the second epoch", speed, SHARE, least=0.8)
        yield Figure("of the dataset fetched an epoch", fetched / total, RATIO, most=floor + 0.1)
    else:
        busy = fetched / seconds / LINK_RATE
        yield Figure("of the link used, from the second epoch", busy, SHARE, least=0.9)
        yield Figure("of what the kernel asked for was fetched", fetched / asked, RATIO, most=1)
    wasted = mount.stats()["prefetch"]["wasted_bytes"] / len(epochs)
    yield Figure("of the dataset prefetched in vain an epoch", wasted / total, RATIO)


def token_slices(rig: Rig) -> Figures:
    """A first epoch of random slices, from a mapped file that is far larger than the cache."""
    tokens, count = rig.large_file(64 * GIB), rig.options.count or 3000
    rig.testbed.set_link(20, LINK_RATE)
    mount = rig.mount(*tier_flags(SMALL_RAM, GIB))
    job = [TORCH.program(rig), JOBS / "token_slices.py", mount.root / tokens.key]
    execute(rig, [*with_client(rig), *job, count, SLICES_A_SECOND])
    reads = mount.stats()["reads"]
    total = reads["ram_hits"] + reads["disk_hits"] + reads["misses"]
    yield Figure("reads", total, COUNT)
    yield Figure("of them waited for the source", reads["misses"] / total, SHARE, most=0.05)
    each = rig.testbed.counters()["body_bytes"] / count / 1024
    yield Figure("fetched for a slice", each, "{:.0f} KiB")


CASES: dict[str, Case] = {
    "records-pread": partial(records, form="pread"),
    "records-attached": partial(records, form="pread", options=("attach",)),
    "records-recorded": partial(records, form="headed"),
    "records-mmap": partial(records, form="mapped"),
    "records-lmdb": partial(records, form="lmdb"),
    "records-arrow": partial(records, form="arrow"),
    "mapped-tokens": token_slices,
}
