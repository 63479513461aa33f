"""A job gets the same samples, order and random state through a mount as from local files.

The source is MinIO behind 20 ms. Each process of a job writes a trace, with a line for each batch.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..figure import COUNT, Case, Figure, Figures
from ..rig import Rig
from .environments import OLD_TORCH, TENSORFLOW, TORCH, Environment
from .jobs import CLIENT, JOBS, execute, make_data, with_client
from .minio import LOOPBACK, Minio, free_port

TORCHRUN = (
    f"-m torch.distributed.run --nproc-per-node=2 --master-addr={LOOPBACK} --master-port={{port}}"
)
ACCELERATE = "-m accelerate.commands.launch --cpu --num_processes=1"


@dataclass(frozen=True)
class Job:
    recipe: str
    script: str = "loaders.py"
    data: str = "images"
    environment: Environment = TORCH
    ranks: int = 1
    # The arguments that come between `python` and the script.
    launcher: str = ""
    # Whether it imports the client itself. Otherwise `aicache run` brings it.
    imports_client: bool = False
    plans: bool = True
    flags: tuple[str, ...] = ()
    # How many times the client is expected to say that it has no plan.
    notices: int = 0

    def command(self, rig: Rig, root: Path, traces: Path) -> list[object]:
        launcher = self.launcher.format(port=free_port()).split()
        python = self.environment.program(rig)
        return [python, *launcher, JOBS / self.script, self.recipe, root, traces]

    def __call__(self, rig: Rig) -> Figures:
        local = make_data(rig, self.environment, self.data)
        flags = [flag.format(scratch=rig.directory("scratch")) for flag in self.flags]
        mount = Minio(rig, local).mount(20, "--ram-size=32MiB", "--cache-size=64MiB", *flags)
        expected, found = rig.directory("expected"), rig.directory("found")
        path = str(CLIENT) if self.imports_client else ""
        execute(rig, self.command(rig, local, expected), PYTHONPATH=path)

        seen: list[Any] = []
        runner = [] if self.imports_client else with_client(rig)
        command = [*runner, *self.command(rig, mount.root, found)]
        output = execute(rig, command, lambda: seen.extend(mount.stats()["plans"]), PYTHONPATH=path)

        traces = [(file.read_text(), found / file.name) for file in expected.iterdir()]
        same = [text for text, other in traces if other.is_file() and other.read_text() == text]
        yield Figure("processes whose trace is the same", len(same), COUNT, least=self.ranks)
        yield Figure("batches in those traces", sum(t.count("\n") for t in same), COUNT, least=1)
        # The line that closes a job is no notice of the client's.
        notices = re.findall("^aicache: (?!.*: reads waited ).*", output, re.MULTILINE)
        label = "; ".join(notices) or "notices from the client"
        yield Figure(label, len(notices), COUNT, least=self.notices, most=self.notices)
        if self.plans:
            followed = {plan["name"] for plan in seen if plan["position"] > 0}
            yield Figure("plans that advanced", len(followed), COUNT, least=self.ranks)
            missing = max((plan["missing"] for plan in seen), default=0)
            yield Figure("planned paths that were missing", missing, COUNT, most=0)
            yield Figure("plans left at exit", len(mount.stats()["plans"]), COUNT, most=0)


def client_tests(rig: Rig, environment: Environment) -> Figures:
    """The client's own tests that need torch."""
    pytest = [environment.program(rig), "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    passed = re.findall(r"(\d+) passed", execute(rig, [*pytest, CLIENT / "tests/with_torch"]))
    yield Figure("tests that passed, which is all of them", int(passed[-1]), COUNT, least=1)


def _format(name: str, **differences: Any) -> Job:
    return replace(Job(name, "formats.py", name, imports_client=True), **differences)


def _own(name: str, **differences: Any) -> Job:
    return Job(name, "own_datasets.py", "corpus", **differences)


_PLAIN, _DISTRIBUTED = Job("plain"), Job("distributed", ranks=2, launcher=TORCHRUN)

LOADERS: dict[str, Case] = {
    "client": partial(client_tests, environment=TORCH),
    "client-2.1": partial(client_tests, environment=OLD_TORCH),
    "plain": _PLAIN,
    "plain-2.1": replace(_PLAIN, environment=OLD_TORCH),
    "distributed": _DISTRIBUTED,
    "distributed-2.1": replace(_DISTRIBUTED, environment=OLD_TORCH),
    "install": Job("install", imports_client=True),
    "persistent": Job("persistent"),
    "spawned": Job("spawned"),
    "early-break": Job("early_break"),
    "resume": Job("resume"),
    "lightning": Job("lightning", ranks=2),
    "lightning-weighted": Job("lightning_weighted", ranks=2),
    "accelerate": Job("accelerate", ranks=2, launcher=TORCHRUN),
    "accelerate-launch": Job("accelerate", launcher=ACCELERATE),
}
DATASETS: dict[str, Case] = {
    "csv-of-paths": _own("csv_of_paths"),
    "coco": _own("coco"),
    "timm": _own("timm"),
    "ultralytics": _own("ultralytics"),
    "huggingface-images": _own("huggingface_images"),
    "opencv": _own("opencv"),
    "audio": _own("audio"),
    "h5py": _own("h5py"),
    "megatron": _own("megatron"),
    "token-slices": _own("token_slices"),
    "arrow": _own("arrow"),
    "lmdb": _own("lmdb"),
    # A record's length is written beside it, so it is planned from its recording.
    "zip": _own("zipped", notices=1),
    "nanogpt": _own("nanogpt", plans=False),
}
FORMATS: dict[str, Case] = {
    "webdataset": _format("webdataset"),
    "tfrecord": _format("tfrecord", environment=TENSORFLOW),
    "jax": _format("jax", data="arrays", environment=TENSORFLOW),
    "memmap": _format("memmap"),
    "hdf5": _format("hdf5"),
    "parquet": _format("parquet"),
    "safetensors": _format("safetensors", plans=False),
    "csv": _format("csv", plans=False),
    "huggingface": _format("huggingface", plans=False, flags=("--overlay={scratch}",)),
}
