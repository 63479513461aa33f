"""The page-cache experiment: how busy accelerators are as the cached share of a dataset grows.

Micron saw ResNet-50 on eight V100s ask for 1.2 GB/s, and suffer badly with half of its data in the
page cache and storage held to 500 MB/s. This is that at a tenth of both rates.
"""

from __future__ import annotations

import argparse
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from . import chart, peers
from .contest import LEAST_RAM
from .dataset import MB, Sample
from .mount import capacity_flags
from .readers import BATCHES_AHEAD, Job, batches, read_samples
from .rig import Rig

DEMAND, LINK, LATENCY_MS = 120 * MB, 50 * MB, 1
# Small batches keep what is in flight as small a part of this dataset as it is of a real one.
READERS, BATCH = 8, 8
DIRECT, UNPLANNED, PLANNED = "direct", "aicache, no plan", "aicache"
# One epoch fills the cache, one settles it, two are measured, and one keeps the readers going.
EPOCHS = 5

# Utilisation by system, and by the cached percentage as text.
Results = Mapping[str, Mapping[str, float]]


def through_lru(root: Path, orders: Sequence[Sequence[Sample]], capacity: int) -> list[list[Job]]:
    """Holds the page cache to `capacity` samples, which needs no root and no cgroup this way: a
    sample that an LRU cache of that size would have lost is dropped just before it is read."""
    held: OrderedDict[str, None] = OrderedDict()

    def job(batch: Sequence[Sample]) -> Job:
        evicted = set()
        for sample in batch:
            if sample.key not in held:
                evicted.add(sample.key)
            held[sample.key] = None
            held.move_to_end(sample.key)
            if len(held) > capacity:
                held.popitem(last=False)
        return partial(read_samples, root=root, samples=batch, evicted=evicted)

    return [[job(batch) for batch in batches(order, BATCH)] for order in orders]


def utilisation(options: argparse.Namespace, system: str | peers.Peer, share: float) -> float:
    with Rig(options) as rig:
        series = rig.dataset(2000)
        orders = [series.shuffled(epoch) for epoch in range(EPOCHS)]
        capacity = share * series.total_bytes
        if system == DIRECT:
            jobs = through_lru(rig.testbed.directory, orders, int(share * series.count))
        else:
            if isinstance(system, peers.Peer):
                root, _ = system.mount(rig, series.samples(), capacity)
            else:
                root = rig.mount(*capacity_flags(max(capacity, LEAST_RAM)), directory=True).root
            read = partial(read_samples, root=root, drop=True)
            jobs = [[partial(read, samples=it) for it in batches(order, BATCH)] for order in orders]
        if system == PLANNED:
            rig.mounts[0].plan(orders)
        readers, step = rig.readers(READERS), BATCH * series.size / DEMAND
        rig.testbed.set_link(LATENCY_MS)
        readers.train(jobs[0], 0)
        rig.testbed.set_link(LATENCY_MS, LINK)
        ends = readers.train(jobs[1] + jobs[2] + jobs[3] + jobs[4][: READERS * BATCHES_AHEAD], step)
        steps = len(jobs[0])
        return 2 * steps * step / (ends[3 * steps - 1] - ends[steps - 1])


def run(options: argparse.Namespace, results: dict[str, dict[str, float]]) -> None:
    rivals = [peer for peer in peers.installed(options) if peer.bounded]
    systems: list[str | peers.Peer] = [DIRECT, *rivals, UNPLANNED, PLANNED]
    for percent in options.shares:
        print(f"{percent}% cached; the limit is {limit(percent / 100):.0%} busy")
        for system in systems:
            name = system if isinstance(system, str) else system.name
            busy = utilisation(options, system, percent / 100)
            results.setdefault(name, {})[str(percent)] = round(busy, 4)
            print(f"  {name:20} {busy:7.1%}", flush=True)


def limit(share: float) -> float:
    return LINK / max(LINK, DEMAND * (1 - share))


def draw(results: Results) -> str:
    def points(*names: str) -> list[tuple[float, float]]:
        percents = sorted({int(percent) for name in names for percent in results[name]})
        return [(it / 100, max(results[name].get(str(it), 0) for name in names)) for it in percents]

    rivals = [name for name in results if name not in (DIRECT, UNPLANNED, PLANNED)]
    curves = [
        chart.Line(
            "the limit", chart.INK, [(it / 100, limit(it / 100)) for it in range(101)], False
        ),
        chart.Line("aicache, order given", chart.BLUE, points(PLANNED)),
        chart.Line("aicache, no order given", chart.LIGHT_BLUE, points(UNPLANNED)),
        chart.Line(f"best peer ({', '.join(rivals)})", chart.ORANGE, points(*rivals)),
        chart.Line("direct reads, page cache", chart.GREY, points(DIRECT)),
    ]
    return chart.lines(
        "How busy the accelerators are when the dataset outgrows the cache",
        f"Shuffled epochs. Simulated accelerators ask for {DEMAND // MB} MB/s, and storage gives"
        f" {LINK // MB} MB/s at {LATENCY_MS} ms.",
        ("share of the dataset that fits in the cache", "accelerator utilisation"),
        [curve for curve in curves if curve.points],
    )
