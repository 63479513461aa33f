"""How fast real PyTorch loaders read through a mount, and what the client costs them."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from ..dataset import MB
from ..figure import COUNT, RATIO, SECONDS, SHARE, Case, Figure, Figures
from ..mount import SMALL_RAM, tier_flags
from ..rig import Rig
from .environments import TORCH
from .jobs import JOBS, execute, make_data, results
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
    command = [rig.binary, "run", "--", TORCH.program(rig), JOBS / "untouched.py", mount.root]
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


def client_cost(rig: Rig, count: int) -> Figures:
    series = rig.dataset(count, size=1000, directories=min(1000, count // 100))
    mount = rig.mount(*tier_flags(SMALL_RAM, 0))
    job = [
        TORCH.program(rig),
        JOBS / "client_cost.py",
        mount.root,
        series.count,
        series.directories,
    ]
    (cost,) = results(execute(rig, [rig.binary, "run", "--", *job]))
    yield Figure(
        "in the client, on the training thread, at the start", cost["start"] * 1e3, MILLISECONDS
    )
    yield Figure("the same, for each batch", cost["batch"] * 1e6, "{:.1f} µs")
    yield Figure("until the loader has drawn its first batch", cost["first_batch"], SECONDS)
    yield Figure("until a first plan is sent", cost["first_plan"], SECONDS)
    yield Figure(f"until the daemon has all {series.count:,} paths", cost["whole_plan"], SECONDS)
    yield Figure("of CPU on the client's thread", cost["cpu"], SECONDS)
    yield Figure("of its usual speed, a busy training loop meanwhile", cost["speed"], SHARE)


CASES: dict[str, Case] = {
    "imagefolder": partial(image_folder, delay_ms=0),
    "imagefolder-20ms": partial(image_folder, delay_ms=20),
    "untouched": untouched,
    "cost-small": partial(client_cost, count=1000),
    "cost-usual": partial(client_cost, count=1_280_000),
    "cost-large": partial(client_cost, count=12_800_000),
}
