"""Four nodes, each with room for a quarter of the dataset, read a distributed shuffle.

They share the source's link, and a Garage cluster of three nodes.
"""

from __future__ import annotations

import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from functools import partial

from ..dataset import MB, Series
from ..figure import COUNT, RATIO, Case, Figure, Figures
from ..mount import Mount, capacity_flags
from ..readers import Readers, batches, read_samples
from ..rig import Rig
from ..testbed import BUCKET
from . import servers
from .mounts import mount

NODES, READERS, EPOCHS = 4, 2, 3
STORE_NODES = 3


class Job:
    """With `stores`, the nodes take them in turn as their gateways."""

    def __init__(self, rig: Rig, series: Series, stores: Sequence[servers.Server] = ()) -> None:
        self.series, self.nodes = series, []
        for node in range(NODES):
            flags, keys = capacity_flags(series.total_bytes / NODES), {}
            if stores:
                store = stores[node % len(stores)]
                flags += ["--shared-cache", f"s3://{BUCKET}/cache"]
                flags += ["--shared-cache-endpoint-url", store.endpoint()]
                keys = store.right
            self.nodes.append(mount(rig, rig.s3_source(), flags, keys))
        self.readers: Readers = rig.readers(NODES * READERS)

    def epoch(self, epoch: int, meanwhile: Callable[[], object] = lambda: None) -> float:
        """Each node is given its part of the order as the epoch starts. Returns the seconds."""
        parts = [self.series.shuffled(epoch)[node::NODES] for node in range(NODES)]
        jobs = [
            partial(read_samples, root=node.root, samples=samples, drop=True)
            for node, part in zip(self.nodes, parts)
            for reader in range(READERS)
            for samples in [[it for batch in batches(part)[reader::READERS] for it in batch]]
        ]

        def begin() -> None:
            for node, part in zip(self.nodes, parts):
                node.plan([part])
            meanwhile()

        return self.readers.run(jobs, begin)

    def total(self, counter: str) -> int:
        return sum(shared_stats(node)[counter] for node in self.nodes)


def shared_stats(node: Mount) -> dict[str, int]:
    return dict(node.stats()["source"]["shared"])


def prepare(rig: Rig) -> tuple[Series, list[servers.Server], list[subprocess.Popen[bytes]]]:
    stores, processes = zip(*servers.garage_cluster(rig, STORE_NODES))
    rig.testbed.set_link(20, rig.options.link * MB)
    return rig.dataset(1600), list(stores), list(processes)


def three_epochs(rig: Rig) -> Figures:
    series, stores, _ = prepare(rig)
    later = []
    for name, used, most in (("without", [], None), ("with", stores, 1.1)):
        job = Job(rig, series, used)
        rig.testbed.take_counters()
        later.append(sum([job.epoch(epoch) for epoch in range(EPOCHS)][1:]))
        copies = rig.testbed.counters()["body_bytes"] / series.total_bytes
        yield Figure(f"copies that leave the source, {name} it", copies, RATIO, most=most)
    yield Figure("times the speed, after the first epoch", later[0] / later[1], RATIO, 2)


def kill_soon(rig: Rig, end: Callable[[], object]) -> None:
    timer = threading.Timer(0.2, end)
    timer.start()
    rig.callback(timer.join)


def one_node_killed(rig: Rig) -> Figures:
    series, stores, processes = prepare(rig)
    job = Job(rig, series, stores)
    job.epoch(0)
    job.epoch(1, partial(kill_soon, rig, processes[-1].kill))
    hits = job.total("hits")
    job.epoch(2)
    yield Figure("failed requests to the store", job.total("errors"), COUNT, 1)
    yield Figure("hits in the epoch after", job.total("hits") - hits, COUNT, series.count / 4)


def store_lost(rig: Rig, how: signal.Signals) -> Figures:
    """The epoch in which the store goes, and the next, against the same two without a store."""
    series, stores, processes = prepare(rig)

    def end() -> None:
        for process in processes:
            process.send_signal(how)

    alone, sharing = Job(rig, series), Job(rig, series, stores)
    alone.epoch(0)
    sharing.epoch(0)
    yield Figure("nodes that use the store before it goes", sharing.total("usable"), COUNT, NODES)
    lost = sharing.epoch(1, partial(kill_soon, rig, end))
    yield Figure("time, against no store: as it goes", lost / alone.epoch(1), RATIO, most=1.1)
    yield Figure("the epoch after", sharing.epoch(2) / alone.epoch(2), RATIO, most=1.1)


CASES: dict[str, Case] = {
    "three-epochs": three_epochs,
    "node-killed": one_node_killed,
    "store-killed": partial(store_lost, how=signal.SIGKILL),
    "store-frozen": partial(store_lost, how=signal.SIGSTOP),
}
