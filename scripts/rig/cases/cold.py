"""First reads of small samples. Each clock covers the listings, and the `plan` command if any."""

from __future__ import annotations

from functools import partial

from ..dataset import MB, Sample
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import Mount
from ..readers import Readers, read_samples
from ..rig import Rig


def planned_epoch(readers: Readers, mount: Mount, order: list[Sample]) -> float:
    plan = partial(mount.command, "plan", *mount.write_orders([order]))
    return readers.epoch(mount.root, order, first=plan)


def planned(rig: Rig, directory: bool) -> Figures:
    rate = 200 * MB
    series = rig.dataset()
    rig.testbed.set_link(20, rate)
    mount = rig.mount(directory=directory)
    seconds = planned_epoch(rig.readers(), mount, series.shuffled(0))
    yield Figure("of the link, order given", series.total_bytes / seconds / rate, SHARE, 0.95)
    yield Figure("copies fetched", rig.testbed.counters()["body_bytes"] / series.total_bytes, RATIO)


def unplanned(rig: Rig) -> Figures:
    rate = 250 * MB
    series = rig.dataset()
    rig.testbed.set_link(20, rate)
    mount = rig.mount()
    seconds = rig.readers().epoch(mount.root, series.shuffled(0), drop=True)
    yield Figure("of the link, no order given", series.total_bytes / seconds / rate, SHARE, 0.80)


def fast_directory(rig: Rig) -> Figures:
    series = rig.dataset()
    rig.testbed.set_link(0.5)
    mount = rig.mount(directory=True)
    readers = rig.readers()
    through = readers.epoch(mount.root, series.shuffled(0))
    # A second directory, so that the kernel has cached nothing of it.
    with Rig(rig.options) as other:
        other.dataset()
        other.testbed.set_link(0.5)
        direct = readers.epoch(other.testbed.directory, series.shuffled(0))
    yield Figure(
        "first epoch at 0.5 ms, against the directory itself", through, SECONDS, most=direct
    )


def remount(rig: Rig) -> Figures:
    series = rig.dataset()
    rig.testbed.set_link(20, 200 * MB)
    mount = rig.mount()
    readers = rig.readers()
    planned_epoch(readers, mount, series.shuffled(0))
    mount.umount()
    mount.mount()
    rig.testbed.take_counters()
    readers.epoch(mount.root, series.shuffled(1))
    yield Figure("bytes fetched again", rig.testbed.counters()["body_bytes"], COUNT, most=0)


def eight_readers(rig: Rig) -> Figures:
    series = rig.dataset(400)
    rig.testbed.set_link(20, 200 * MB)
    mount = rig.mount()
    job = partial(read_samples, root=mount.root, samples=series.shuffled(0), drop=True)
    rig.readers(8).run([job] * 8)
    copies = rig.testbed.counters()["body_bytes"] / series.total_bytes
    yield Figure("copies fetched for eight readers of one order", copies, RATIO, most=1)


CASES: dict[str, Case] = {
    "cold-s3": partial(planned, directory=False),
    "cold-directory": partial(planned, directory=True),
    "first-epoch": unplanned,
    "first-epoch-directory": fast_directory,
    "remount": remount,
    "eight-readers": eight_readers,
}
