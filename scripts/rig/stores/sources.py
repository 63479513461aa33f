"""Each real store as a source: awkward names, ranges, a change, a wrong key, and speed."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ..dataset import MB, MIB, Series
from ..figure import COUNT, RATIO, SHARE, Case, Figure, Figures
from ..mount import Mount, tier_flags
from ..rig import Rig
from ..system import files_under
from . import servers
from .mounts import Link, mount

NAMES = (" a ", "a", "a b", "a+b", "a%20b", "%", "#?&=", "<'\">", "~*", "é", "猫🐈")
FLAGS = tier_flags(64 * MIB, 256 * MIB)
LATENCY_MS = 20


def tree(root: Path) -> dict[Path, bytes]:
    return {path.relative_to(root): path.read_bytes() for path in files_under(root)}


def conforms(rig: Rig, start: Callable[[Rig], servers.Server]) -> Figures:
    server, local, dice = start(rig), rig.directory("local"), random.Random(1)
    large = dice.randbytes(20 * MIB + 1)
    # Azurite itself fails to list a name that XML cannot carry.
    names = (*NAMES, "\t" if server.scheme == "az" else "\x01\t")
    files = {f"{name}/{name}": name.encode() for name in names}
    # Enough for the listing to be split, with directories among the files.
    files |= {f"many/img_{n:07}{'/x' * (n % 50 == 0)}": b"%d" % n for n in range(3500)}
    for name, data in (files | {"empty": b"", "large": large, "changes": b"first"}).items():
        (local / name).parent.mkdir(parents=True, exist_ok=True)
        (local / name).write_bytes(data)
    server.upload(rig, local)
    mounted = mount(rig, server.source(), FLAGS, server.right)

    with (mounted.root / "large").open("rb", buffering=0) as file:
        offsets = [dice.randrange(len(large)) for _ in range(20)]
        wrong = sum(os.pread(file.fileno(), 9999, at) != large[at : at + 9999] for at in offsets)
    yield Figure("ranges with wrong bytes", wrong, COUNT, most=0)
    differing = tree(local).items() ^ tree(mounted.root).items()
    for path in sorted({path for path, _ in differing})[:10]:
        print(f"       differs: {str(path)!r}")
    yield Figure("files that differ", len(differing), COUNT, most=0)

    changed = rig.directory("changed")
    (changed / "changes").write_bytes(b"other")
    server.upload(rig, changed)
    mounted.command("refresh")
    stale = (mounted.root / "changes").read_bytes() != b"other"
    yield Figure("replaced files that read as before", stale, COUNT, most=0)

    try:
        mount(rig, server.source(), FLAGS, server.wrong)
    except RuntimeError as error:
        print(f"       {error}")
        yield Figure("lines that refuse a wrong key", len(str(error).splitlines()), COUNT, 1, 1)
    else:
        raise RuntimeError("a wrong key was accepted")


def cold_epoch(rig: Rig, mounted: Mount, series: Series) -> float:
    order = series.shuffled(0)
    return rig.readers().epoch(mounted.root, order, first=lambda: mounted.plan([order]))


def against_s3(series: Series, rate: float, s3: float, other: float) -> Figures:
    yield Figure("share of the link, from S3", series.total_bytes / rate / s3, SHARE)
    yield Figure("time, against S3", other / s3, RATIO, most=1.1)


def azure_speed(rig: Rig) -> Figures:
    """Azurite against MinIO, on a link that Azurite can fill."""
    series, rate = rig.dataset(1000), rig.options.link * MB
    local, seconds = rig.local_copy(series.samples()), []
    for server in (servers.minio(rig), servers.azurite(rig)):
        server.upload(rig, local)
        link = Link(rig, server.port, LATENCY_MS / 1000, rate)
        mounted = mount(rig, server.source(link.port), FLAGS, server.right)
        seconds.append(cold_epoch(rig, mounted, series))
    yield from against_s3(series, rate, *seconds)


def gcs_speed(rig: Rig) -> Figures:
    """Google's XML interface is close enough to S3's for the testbed to serve both."""
    series, rate, seconds = rig.dataset(), 200 * MB, []
    rig.testbed.set_link(LATENCY_MS, rate)
    for scheme in ("s3", "gs"):
        source = [rig.s3_source()[0].replace("s3", scheme), *rig.s3_source()[1:]]
        mounted = mount(rig, source, FLAGS, {"GOOGLE_BEARER_TOKEN": "dummy"})
        seconds.append(cold_epoch(rig, mounted, series))
    yield from against_s3(series, rate, *seconds)


STORES = (servers.minio, servers.garage, servers.seaweedfs, servers.rclone, servers.azurite)
CASES: dict[str, Case] = {start.__name__: partial(conforms, start=start) for start in STORES}
CASES |= {"azure-speed": azure_speed, "gcs-speed": gcs_speed}
