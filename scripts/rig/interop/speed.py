"""How fast real PyTorch loaders read through a mount, and what the client costs them."""

from __future__ import annotations

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..dataset import MB
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import SMALL_RAM, capacity_flags, tier_flags
from ..rig import Rig
from .environments import TORCH
from .jobs import CLIENT, JOBS, execute, make_data, results, with_client
from .minio import Minio

LINK_RATE = 100 * MB
SPEED, MILLISECONDS = "{:,.0f}/s", "{:,.1f} ms"


def image_folder(rig: Rig, delay_ms: float) -> Figures:
    """A cold epoch of JPEGs from MinIO, with and without an order given by `aicache plan`."""
    local = make_data(rig, TORCH, "photos", rig.options.count or 2000)
    minio, order = Minio(rig, local), rig.home / "order.txt"

    def epoch(root: Path, *before: object) -> Any:
        command = [TORCH.program(rig), JOBS / "image_folder.py", root, order, *before]
        return results(execute(rig, command))[0]

    expected = epoch(local)
    yield Figure("samples from local files", expected["rate"], SPEED)
    for label, planned in (("with no plan", False), ("with `aicache plan`", True)):
        mount = minio.mount(delay_ms)
        plan = [rig.binary, "plan", mount.root, "--order", order] if planned else []
        found = epoch(mount.root, *plan)
        yield Figure(f"samples from MinIO, {label}", found["rate"], SPEED)
        differing = found["digest"] != expected["digest"]
        yield Figure("epochs whose tensors or labels differ", differing, COUNT, most=0)


def untouched(rig: Rig) -> Figures:
    """A script that knows nothing of aicache, on a cache that holds a fourteenth of its data."""
    series = rig.dataset()
    rig.testbed.set_link(20, LINK_RATE)
    mount = rig.mount(*tier_flags(SMALL_RAM, 0))
    command = [*with_client(rig), TORCH.program(rig), JOBS / "untouched.py", mount.root]
    epochs = results(execute(rig, command))
    for number, epoch in enumerate(epochs):
        if epoch["bytes"] != series.total_bytes:
            raise RuntimeError(f"epoch {number} read {epoch['bytes']} bytes")
        share = series.total_bytes / epoch["seconds"] / LINK_RATE
        yield Figure(f"of the link delivered in epoch {number}", share, SHARE, least=0.9)
    fetched = rig.testbed.counters()["body_bytes"]
    busy = fetched / sum(epoch["seconds"] for epoch in epochs) / LINK_RATE
    yield Figure("of the link used, over all epochs", busy, SHARE, least=0.9)
    yield Figure(
        "of the dataset fetched an epoch", fetched / len(epochs) / series.total_bytes, RATIO
    )


def own_class(rig: Rig, *options: str) -> Figures:
    """A dataset that the client has to learn, half of which fits, against the same with `attach`."""
    images = rig.dataset(12_000, prefix="images/")
    total = images.total_bytes
    if "labels" in options:
        labels = replace(images, size=200, prefix="labels/")
        rig.testbed.generate(labels)
        total += labels.total_bytes
    rig.testbed.set_link(20, LINK_RATE)

    def shares(*more: str) -> tuple[float, float]:
        """The first epoch's share of the link, and the later ones' share of the limit."""
        mount = rig.mount(*capacity_flags(total / 2))
        job = [TORCH.program(rig), JOBS / "own_class.py", mount.root, *options, *more]
        epochs = results(execute(rig, [*with_client(rig), *job]))
        if any(epoch["bytes"] != total for epoch in epochs):
            raise RuntimeError(f"an epoch did not read {total} bytes: {epochs}")
        first, *later = (epoch["seconds"] for epoch in epochs)
        return total / LINK_RATE / first, total / 2 / LINK_RATE / statistics.mean(later)

    cold, warm = shares("attach")
    yield Figure("of the link in the first epoch, with attach", cold, SHARE)
    yield Figure("of the limit in later epochs, with attach", warm, SHARE)
    first, later = shares()
    yield Figure("of the link in the first epoch, untouched", first, SHARE, least=0.85)
    yield Figure("of the limit in later epochs, untouched", later, SHARE, least=warm - 0.03)


def client_cost(rig: Rig, count: int, options: tuple[str, ...] = ()) -> Figures:
    series = rig.dataset(count, size=1000, directories=min(1000, count // 100))
    mount = rig.mount(*tier_flags(SMALL_RAM, 0))
    job = [
        TORCH.program(rig),
        JOBS / "client_cost.py",
        mount.root,
        series.count,
        series.directories,
        *options,
    ]
    (cost,) = results(execute(rig, [*with_client(rig), *job]))
    yield Figure(
        "in the client, on the training thread, at the start", cost["start"] * 1e3, MILLISECONDS
    )
    yield Figure("the same, for each batch", cost["batch"] * 1e6, "{:.1f} µs")
    most = 1 if series.count <= 1_280_000 else None
    yield Figure("until the loader has drawn its first batch", cost["first_batch"], SECONDS)
    delay = cost["first_batch"] - cost["first_batch_alone"]
    yield Figure("later than without the client", delay, SECONDS, most=most)
    yield Figure("until a first plan is sent", cost["first_plan"], SECONDS)
    yield Figure(f"until the daemon has all {series.count:,} paths", cost["whole_plan"], SECONDS)
    yield Figure("of CPU on the client's thread", cost["cpu"], SECONDS)
    yield Figure("of its usual speed, a busy training loop meanwhile", cost["speed"], SHARE)


def cached_cost(rig: Rig, from_page_cache: bool) -> Figures:
    """A cached job that does nothing but read, so that the client's share is at its greatest."""
    series = rig.dataset(12_000)
    mount = rig.mount(*tier_flags(SMALL_RAM, 2 * series.total_bytes))
    mount.command("warm")
    options = [] if from_page_cache else ["drop"]
    job = [TORCH.program(rig), JOBS / "cached_cost.py", mount.root, *options]
    # An installed client is compiled once, so only the second run counts.
    variables = {"PYTHONPYCACHEPREFIX": str(rig.home / "compiled"), "PYTHONDONTWRITEBYTECODE": ""}
    for _ in range(2):
        (spent,) = results(execute(rig, job, lambda: None, PYTHONPATH=str(CLIENT), **variables))
    total = spent.pop("total")
    for where, seconds in spent.items():
        yield Figure(f"of CPU {where}", seconds * 1e3, MILLISECONDS)
    own = sum(spent.values())
    yield Figure("of CPU in the rest of the job, which has four epochs", total - own, SECONDS)
    most = None if from_page_cache else 0.03
    yield Figure("added by the client", own / (total - own), SHARE, most=most)


CASES: dict[str, Case] = {
    "imagefolder": partial(image_folder, delay_ms=0),
    "imagefolder-20ms": partial(image_folder, delay_ms=20),
    "untouched": untouched,
    "own-class": own_class,
    "own-class-labels": lambda rig: own_class(rig, "labels", "c"),
    "cost-cached": partial(cached_cost, from_page_cache=False),
    "cost-page-cached": partial(cached_cost, from_page_cache=True),
    "cost-small": partial(client_cost, count=1000),
    "cost-usual": partial(client_cost, count=1_280_000),
    "cost-own-class": partial(client_cost, count=1_280_000, options=("own",)),
    "cost-large": partial(client_cost, count=12_800_000),
}
