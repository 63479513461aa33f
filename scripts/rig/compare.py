"""Runs the same reads through local files, aicache and each peer on PATH, and draws charts.

The peers are Mountpoint (mount-s3), JuiceFS, rclone and s3fs. Every byte is checked. Results
gather in the output directory, so pieces can be run one at a time.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from . import chart, contest, peers, sweep
from .dataset import MB, MIB
from .mount import capacity_flags
from .readers import read_forward
from .rig import TARGET, Rig, parse, parser
from .sweep import PLANNED, UNPLANNED
from .system import files_under, run

# A heading, and each system's speed.
Panels = Iterator[tuple[str, dict[str, float]]]
LIMIT = "the limit"
# Keeps the dataset apart from the blocks that JuiceFS puts in the bucket.
PREFIX = "train/"


def from_source(rig: Rig, share: float, rate: float, heading: str) -> Panels:
    """With a share of the dataset cached or, if that is 0, with room for all and nothing cached."""
    series = rig.dataset(2000)
    capacity = (share or 2) * series.total_bytes
    mounts = {name: rig.mount(*capacity_flags(capacity)) for name in (PLANNED, UNPLANNED)}
    roots = {name: mount.root for name, mount in mounts.items()}
    for peer in peers.installed(rig.options):
        if peer.bounded or not share:
            roots[peer.name], _ = peer.mount(rig, series.samples(), capacity)
    # A loader lists its dataset first, which spares some peers a request for each sample.
    for root in roots.values():
        files_under(root)
    readers = rig.readers()
    orders = [series.shuffled(epoch) for epoch in range(5)]
    unmeasured, measured = (orders[:2], orders[2:4]) if share else ([], orders[:1])
    speeds = {LIMIT: rate / series.size / (1 - share)}
    for name, root in roots.items():
        plan = (
            partial(mounts[PLANNED].plan, orders if share else measured)
            if name == PLANNED
            else None
        )
        # A peer learns nothing from the link's speed, so its cache may fill at once.
        rig.testbed.set_link(*((20, rate) if name in mounts else ()))
        for order in unmeasured:
            readers.epoch(root, order, drop=True, first=plan)
            plan = None
        rig.testbed.set_link(20, rate)
        seconds = sum(readers.epoch(root, order, drop=True, first=plan) for order in measured)
        speeds[name] = len(measured) * series.count / seconds
        if name in mounts:
            # Or its prefetching would take from the next system's link.
            mounts[name].umount()
    yield f"{heading}, 20 ms, {rate / MB:.0f} MB/s (samples/s)", speeds


def cached(rig: Rig, on_disk: bool) -> Panels:
    series = rig.dataset(prefix=PREFIX)
    samples = series.samples()
    entrants = contest.enter(rig, samples, peers.installed(rig.options), on_disk)
    readers = rig.readers()

    def python(root: Path, epoch: int) -> float:
        return readers.epoch(root, series.shuffled(epoch))

    def native(root: Path, epoch: int) -> float:
        flags = ["--epochs=1", f"--seed={epoch}", "--no-plan", "--verify", "--json"]
        (result,) = json.loads(run(rig.binary, "bench", root / PREFIX, *flags))["epochs"]
        if result["bytes"] != series.total_bytes:
            raise RuntimeError(f"{root} gave {result['bytes']} bytes of {series.total_bytes}")
        return float(result["seconds"])

    contest.fill(entrants, python)
    for kind, read in (("Python", python), ("native", native)):
        seconds = contest.race(entrants, samples, read, on_disk, rig.options.rounds)
        heading = f"Cached {'on disk' if on_disk else 'in RAM'}, {kind} readers (samples/s)"
        yield heading, {name: series.count / taken for name, taken in seconds.items()}


def large(rig: Rig) -> Panels:
    rate = 250 * MB
    sample = rig.large_file(768 * MIB)
    entrants = contest.enter(rig, [sample], peers.installed(rig.options), on_disk=False)
    readers = rig.readers(1)

    def read(root: Path, _: int) -> float:
        return readers.run([partial(read_forward, root=root, sample=sample)])

    def speeds(seconds: dict[str, float]) -> dict[str, float]:
        return {name: sample.size / taken / MB for name, taken in seconds.items()}

    rig.testbed.set_link(20, rate)
    cold = speeds({entrant.name: read(entrant.root, 0) for entrant in entrants[1:]})
    yield f"Large file, cold, 20 ms, {rate // MB} MB/s (MB/s)", {LIMIT: rate / MB, **cold}
    os.sync()
    warm = contest.race(entrants, [sample], read, False, rig.options.rounds)
    yield "Large file, cached in RAM (MB/s)", speeds(warm)


PIECES: dict[str, Callable[[Rig], Panels]] = {
    "cold": partial(from_source, share=0, rate=250 * MB, heading="First epoch"),
    "half": partial(from_source, share=0.5, rate=100 * MB, heading="Half cached"),
    "ram": partial(cached, on_disk=False),
    "disk": partial(cached, on_disk=True),
    "large": large,
}
SWEEP = "page-cache"


def percentages(text: str) -> list[int]:
    numbers = [int(word.strip(" %")) for word in text.split(",")]
    if not all(0 <= number <= 100 for number in numbers):
        raise ValueError(text)
    return numbers


def main() -> int:
    arguments = parser(__doc__)
    add, names = arguments.add_argument, [*PIECES, SWEEP]
    add("pieces", nargs="*", metavar="PIECE", help=f"any of {', '.join(names)} (default: all)")
    add("--output", type=Path, default=TARGET / "compare", help="default: %(default)s")
    add("--rounds", type=int, default=5, help="turns for each cached system (%(default)s)")
    add("--shares", type=percentages, default="0,20,40,50,60,80,100", help="%(default)s")
    options = parse(arguments)
    for piece in set(options.pieces) - set(names):
        arguments.error(f"no piece is called {piece}")
    options.output.mkdir(parents=True, exist_ok=True)
    saved = options.output / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    panels = results.setdefault("panels", {})
    try:
        for peer in peers.installed(options):
            settings = f"{peer.version()}: {peer.program} {peer.arguments}"
            results.setdefault("peers", {})[peer.name] = settings
            print(settings, end="\n\n")
        for piece in options.pieces or names:
            if piece == SWEEP:
                sweep.run(options, results.setdefault(SWEEP, {}))
                (options.output / "page-cache.svg").write_text(sweep.draw(results[SWEEP]))
                continue
            with Rig(options) as rig:
                for heading, speeds in PIECES[piece](rig):
                    panels[heading] = speeds
                    rows = (f"  {name:20} {speed:10,.0f}" for name, speed in speeds.items())
                    print(heading, *rows, sep="\n", flush=True)
            subtitle = (
                f"Four readers of small samples, or one of a large file, on {os.cpu_count()} cores."
            )
            picture = chart.bars("aicache beside other mounts", subtitle, panels)
            (options.output / "compare.svg").write_text(picture)
    except (OSError, RuntimeError) as error:
        print(f"compare: {error}", file=sys.stderr)
        return 1
    finally:
        saved.write_text(json.dumps(results, indent=1))
    print(f"results and charts are in {options.output}")
    return 0
