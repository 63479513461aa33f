"""The testbed alone: a figure means little unless the source keeps its own settings."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ..dataset import MB, Sample, Tape
from ..figure import SHARE, Case, Figure, Figures
from ..readers import check
from ..rig import Rig
from ..system import timed
from ..testbed import BUCKET

CONNECTIONS = 24


def download(tape: Tape, address: str, samples: Sequence[Sample]) -> None:
    def over_one_connection(share: Sequence[Sample]) -> None:
        host, port = address.split(":")
        with socket.create_connection((host, int(port))) as peer, peer.makefile("rb") as answers:
            for sample in share:
                peer.sendall(f"GET /{BUCKET}/{sample.key} HTTP/1.1\r\n\r\n".encode())
                while answers.readline().strip():
                    pass
                check(tape, sample, 0, sample.size, answers.read(sample.size))

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(over_one_connection, [samples[at::CONNECTIONS] for at in range(CONNECTIONS)]))


def link(rig: Rig) -> Figures:
    rate = 250 * MB
    series, readers = rig.dataset(), rig.readers()
    rig.testbed.set_link(20, rate)
    shares = [series.samples()[at :: len(readers)] for at in range(len(readers))]
    jobs = [partial(download, address=rig.testbed.address, samples=share) for share in shares]
    time.sleep(1)
    started = readers.start(jobs)
    marks = []
    for _ in range(2):
        time.sleep(series.total_bytes / rate * 0.4)
        marks.append((rig.testbed.counters()["body_bytes"], time.monotonic()))
    readers.results()
    whole = series.total_bytes / (time.monotonic() - started)
    steady = (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])
    yield Figure("of 250 MB/s at 20 ms, once under way", steady / rate, SHARE, 0.99, 1.01)
    yield Figure("from start to end, after an idle second", whole / rate, SHARE, most=1)


def latency(rig: Rig) -> Figures:
    rig.testbed.set_link(0.5)
    missing = partial(os.path.exists, rig.testbed.directory / "missing")
    median = statistics.median(timed(missing) for _ in range(500))
    yield Figure("a lookup in the slow directory at 0.5 ms", median * 1e3, "{:.2f} ms", 0.5, 0.75)


CASES: dict[str, Case] = {"link": link, "latency": latency}
