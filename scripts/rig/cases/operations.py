"""What an operator does: warm-up, snapshots, a bandwidth cap, metrics and sizing."""

from __future__ import annotations

import http.client
import json
import socket
import statistics
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ..dataset import MB
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import capacity_flags
from ..readers import read_samples
from ..rig import Rig
from ..system import run, timed
from .cold import planned_epoch


def warm(rig: Rig) -> Figures:
    rate = 200 * MB
    series = rig.dataset()
    rig.testbed.set_link(20, rate)
    mount = rig.mount()
    seconds = timed(partial(mount.command, "warm"))
    yield Figure("of the link, listing included", series.total_bytes / seconds / rate, SHARE, 0.90)
    rig.testbed.set_faults(down=True)
    seconds = rig.readers().epoch(mount.root, series.shuffled(0))
    yield Figure("to read it all with the source gone", seconds, SECONDS)


def snapshot(rig: Rig) -> Figures:
    series = rig.dataset(1_280_000, directories=1000)
    rig.testbed.set_link(20)
    file = rig.home / "snapshot"
    take = partial(run, rig.binary, "snapshot", *rig.s3_source(), "-o", file)
    yield Figure("to take it", timed(take), SECONDS)
    yield Figure("its size for a file", file.stat().st_size / series.count, "{:.1f} B", most=50)
    rig.testbed.take_counters()
    yield Figure("to mount it", timed(partial(rig.mount, "--snapshot", str(file))), SECONDS, most=1)
    samples = [series.sample(index * series.count // 8) for index in range(8)]
    read_samples(rig.testbed.tape, rig.mounts[0].root, samples)
    counters = rig.testbed.counters()
    yield Figure("listings and HEADs", counters["lists"] + counters["stats"], COUNT, most=0)


def bandwidth(rig: Rig) -> Figures:
    cap = 50 * MB
    series = rig.dataset(2000)
    rig.testbed.set_link(20, 200 * MB)
    mount = rig.mount("--source-bandwidth", f"{cap}B/s")
    seconds = planned_epoch(rig.readers(), mount, series.shuffled(0))
    yield Figure(
        "of the cap", rig.testbed.counters()["body_bytes"] / seconds / cap, SHARE, 0.95, 1.05
    )


def metrics(rig: Rig) -> Figures:
    """One mount takes turns with and without a scraper, since two mounts differ by more than 2%."""
    series = rig.dataset()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    mount = rig.mount("--metrics", address)
    readers, order = rig.readers(), series.shuffled(0)
    readers.epoch(mount.root, order)

    def scrape() -> None:
        with closing(http.client.HTTPConnection(address)) as connection:
            connection.request("GET", "/metrics")
            if b"aicache_" not in connection.getresponse().read():
                raise RuntimeError("the scrape brought no metrics")

    def epoch_seconds(scraped: bool) -> float:
        """The mean over a second of epochs."""
        if scraped:
            threading.Timer(0.5, scrape).start()
        end, epochs = time.monotonic() + 1, []
        while time.monotonic() < end:
            epochs.append(readers.epoch(mount.root, order))
        return statistics.mean(epochs)

    scrape()
    ratios = [epoch_seconds(True) / epoch_seconds(False) for _ in range(1 + 3 * rig.options.epochs)]
    yield Figure(
        "time when scraped every second, against not", statistics.median(ratios), RATIO, most=1.02
    )


def sizing(rig: Rig) -> Figures:
    """Takes the cache size that `aicache bench` advises, and runs with it and with less."""
    rate = 100 * MB
    series = rig.dataset()

    def bench(root: Path, *flags: str) -> Any:
        return json.loads(run(rig.binary, "bench", root, "--demand=240MB/s", "--json", *flags))

    advice = bench(rig.testbed.directory, "--epochs=0", f"--link={rate}B/s")["sizing"]
    rig.testbed.set_link(20, rate)
    for part, least in ((1, 0.95), (0.75, None)):
        capacity = part * advice["cache_bytes"]
        mount = rig.mount(*capacity_flags(capacity))
        last = bench(mount.root, "--epochs=3", "--drop-page-cache", "--verify")["epochs"][-1]
        mount.umount()
        label = f"busy with {part:.0%} of the advice: {capacity / series.total_bytes:.1%} cached"
        yield Figure(label, last["utilisation"], SHARE, least)


CASES: dict[str, Case] = {
    "warm": warm,
    "snapshot": snapshot,
    "bandwidth": bandwidth,
    "metrics": metrics,
    "sizing": sizing,
}
