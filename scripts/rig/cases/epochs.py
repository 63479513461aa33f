"""Epochs of a dataset that outgrows the cache. Each file leaves the page cache once it is read."""

from __future__ import annotations

import dataclasses
import itertools
import random
import time
from collections.abc import Iterable, Sequence
from functools import partial

from ..dataset import MB, SAMPLE_BYTES, Sample, Series
from ..figure import RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import Mount, capacity_flags
from ..readers import read_samples
from ..rig import Rig
from ..system import timed

RATE = 100 * MB
LABEL_BYTES = 200
# With no order, the first epoch fills the cache and the second shows where an epoch ends.
LEARNING_EPOCHS = 2


class Job:
    """Four readers of a mount whose tiers hold `share` of the dataset.

    A sample also has a file of each size in `companions`, each in a subtree of its own.
    """

    def __init__(
        self,
        rig: Rig,
        share: float,
        latency_ms: float = 20,
        rate: float = RATE,
        companions: Sequence[int] = (),
    ) -> None:
        self.testbed, self.share, self.rate = rig.testbed, share, rate
        self.series = rig.dataset(prefix="images/" if companions else "")
        self.parts = [self.series]
        for number, size in enumerate(companions):
            self.parts.append(dataclasses.replace(self.series, size=size, prefix=f"part{number}/"))
            self.testbed.generate(self.parts[-1])
        self.total_bytes = sum(part.total_bytes for part in self.parts)
        self.testbed.set_link(latency_ms, rate)
        self.mount = rig.mount(*capacity_flags(share * self.total_bytes))
        self.readers = rig.readers()

    def shuffled(self, epoch: int) -> list[Sample]:
        """The files of each sample in turn."""
        samples = zip(*(part.shuffled(epoch) for part in self.parts))
        return [file for sample in samples for file in sample]

    def read(
        self, orders: Iterable[list[Sample]], plan_each: bool = False
    ) -> list[tuple[float, int]]:
        """Returns the seconds of each epoch, gaps included, and the bytes fetched in it."""
        orders = list(orders)
        marks = [(time.monotonic(), self.testbed.counters()["body_bytes"])]
        for order in orders:
            if plan_each:
                self.mount.plan([order])
            self.readers.epoch(self.mount.root, order, drop=True)
            marks.append((time.monotonic(), self.testbed.counters()["body_bytes"]))
        return [(end[0] - start[0], end[1] - start[1]) for start, end in zip(marks, marks[1:])]

    def judge(
        self, epochs: list[tuple[float, int]], skip: int, speed: float, excess: float
    ) -> Figures:
        total, floor = self.total_bytes, 1 - self.share
        for number, (seconds, fetched) in enumerate(epochs):
            yield Figure(f"epoch {number}, which fetched {fetched / total:.3f}", seconds, SECONDS)
        seconds, mean = (sum(column) / len(column) for column in zip(*epochs[skip:]))
        yield Figure(
            f"of the limit, from epoch {skip}", floor * total / self.rate / seconds, SHARE, speed
        )
        yield Figure("of the dataset fetched in an epoch", mean / total, RATIO, most=floor + excess)


def planned(
    rig: Rig, share: float, plan_each: bool = False, companions: Sequence[int] = ()
) -> Figures:
    job = Job(rig, share, companions=companions)
    orders = [job.shuffled(epoch) for epoch in range(rig.options.epochs + 2)]
    # The plan goes on past the last epoch that is read, which thus pays for its successor's start.
    if not plan_each:
        job.mount.plan(orders)
    epochs = job.read(orders[:-1], plan_each)
    yield from job.judge(epochs, 1, 0.95 if share == 0.5 and not companions else 0.90, 0.05)


def unplanned(rig: Rig, latency_ms: float, rate: float, speed: float) -> Figures:
    job = Job(rig, 0.5, latency_ms, rate)
    epochs = job.read(map(job.series.shuffled, range(LEARNING_EPOCHS + rig.options.epochs)))
    yield from job.judge(epochs, LEARNING_EPOCHS, speed, 0.06)


def unplanned_parts(rig: Rig, companions: Sequence[int]) -> Figures:
    job = Job(rig, 0.5, companions=companions)
    epochs = job.read(map(job.shuffled, range(LEARNING_EPOCHS + rig.options.epochs)))
    yield from job.judge(epochs, LEARNING_EPOCHS, 0.50, 0.08)


def partial_passes(rig: Rig, replacement: bool) -> Figures:
    job = Job(rig, 0.5)
    series = job.series
    eighth = series.count // 8

    def draw(epoch: int) -> list[Sample]:
        if replacement:
            return random.Random(epoch).choices(series.samples(), k=eighth)
        return series.shuffled(epoch)[:eighth]

    orders = map(draw, itertools.count())
    while rig.testbed.counters()["body_bytes"] < job.share * series.total_bytes:
        job.read([next(orders)])
    steady = job.read(itertools.islice(orders, 4 * rig.options.epochs))
    fixed = (1 - job.share) * len(steady) * eighth * series.size
    fetched = sum(fetched for _, fetched in steady)
    yield Figure("traffic once full, against a fixed share's", fetched / fixed, RATIO, most=1.15)


def glance(rig: Rig) -> Figures:
    series = rig.dataset()
    rig.testbed.set_link(20, RATE)
    mount = rig.mount()
    read_samples(rig.testbed.tape, mount.root, series.shuffled(0)[:8])
    time.sleep(2)
    fetched = rig.testbed.counters()["body_bytes"] / (8 * series.size)
    yield Figure("fetched for eight files, against their bytes", fetched, RATIO, most=2)


def eight_jobs(rig: Rig) -> Figures:
    series = rig.dataset()
    rig.testbed.set_link(20, RATE)
    mount = rig.mount()
    orders = [series.shuffled(job) for job in range(8)]
    for job, order in enumerate(orders):
        mount.plan([order], f"job{job}")
    jobs = [partial(read_samples, root=mount.root, samples=order, drop=True) for order in orders]
    yield Figure("until all have finished", rig.readers(8).run(jobs), SECONDS)
    copies = rig.testbed.counters()["body_bytes"] / series.total_bytes
    yield Figure("copies fetched", copies, RATIO, most=1)


def big_plan(rig: Rig) -> Figures:
    series = rig.dataset(1_280_000, directories=1000)
    rig.testbed.set_link(20, RATE)
    mount = rig.mount(*capacity_flags(256 * MB))
    plan = partial(mount.command, "plan", *mount.write_orders([series.shuffled(0)]))
    yield Figure("to accept a plan, nothing listed", timed(plan), SECONDS, most=2)
    rig.testbed.set_link(20)
    yield Figure(
        "then to resolve it, with no limit on the link", timed(partial(resolve, mount)), SECONDS
    )
    rig.testbed.set_link(20, RATE)
    yield Figure("to accept a plan, all listed", timed(plan), SECONDS, most=2)


def resolve(mount: Mount) -> None:
    while not all(plan["resolved"] for plan in mount.stats()["plans"]):
        time.sleep(0.2)


def wrong_plan(rig: Rig) -> Figures:
    job = Job(rig, 0.5)
    others: Series = dataclasses.replace(job.series, prefix="other/")
    orders = map(job.series.shuffled, itertools.count())
    job.read(itertools.islice(orders, LEARNING_EPOCHS))

    def seconds(wrong: Series | None) -> float:
        total = 0.0
        for epoch in range(rig.options.epochs):
            if wrong:
                job.mount.plan([wrong.shuffled(10**6 + epoch)])
            total += job.read([next(orders)])[0][0]
        return total

    without = seconds(None)
    yield Figure(
        "time with a wrong order, against none", seconds(job.series) / without, RATIO, most=1.1
    )
    rig.testbed.generate(others)
    job.mount.command("refresh")
    yield Figure(
        "time with a plan of other files, against none", seconds(others) / without, RATIO, most=1.1
    )


CASES: dict[str, Case] = {
    **{f"planned-{share}": partial(planned, share=share / 100) for share in (10, 25, 50, 75)},
    "planned-50-each": partial(planned, share=0.5, plan_each=True),
    "planned-50-labels": partial(planned, share=0.5, companions=[LABEL_BYTES]),
    "unplanned-50": partial(unplanned, latency_ms=20, rate=RATE, speed=0.55),
    "unplanned-50-near": partial(unplanned, latency_ms=1, rate=50 * MB, speed=0.90),
    "unplanned-50-labels": partial(unplanned_parts, companions=[LABEL_BYTES]),
    "unplanned-50-masks": partial(unplanned_parts, companions=[SAMPLE_BYTES]),
    "eighth": partial(partial_passes, replacement=False),
    "replacement": partial(partial_passes, replacement=True),
    "glance": glance,
    "eight-jobs": eight_jobs,
    "big-plan": big_plan,
    "wrong-plan": wrong_plan,
}
