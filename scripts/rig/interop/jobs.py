"""Starts the programs in scripts/interop-jobs, with no network beyond loopback and no telemetry."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..rig import Rig
from ..system import isolated_environment
from .environments import Environment

REPOSITORY = Path(__file__).resolve().parents[3]
JOBS = REPOSITORY / "scripts/interop-jobs"
CLIENT = REPOSITORY / "python"
SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": "",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


def execute(
    rig: Rig,
    command: Sequence[object],
    meanwhile: Callable[[], object] = lambda: None,
    **variables: str,
) -> str:
    """Returns what a command wrote to either stream. `meanwhile` is called until it ends."""
    own = {"XDG_CACHE_HOME": str(rig.home / "user-cache"), "AICACHE": str(rig.binary)}
    own["YOLO_CONFIG_DIR"] = str(rig.home)
    with tempfile.TemporaryFile("w+", dir=rig.home, errors="replace") as log:
        job = subprocess.Popen(
            [str(word) for word in command],
            env=isolated_environment() | SETTINGS | own | variables,
            cwd=rig.home,
            stdout=log,
            stderr=log,
        )
        try:
            while job.poll() is None:
                meanwhile()
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.1)
        finally:
            job.terminate()
            job.wait()
        log.seek(0)
        output = log.read()
    if job.returncode:
        raise RuntimeError(f"the job ended with {job.returncode}:\n{output[-3000:]}")
    return output


def with_client(rig: Rig) -> list[object]:
    """The words that go before a command, to give it the client."""
    if rig.options.tree_client:
        return ["env", f"PYTHONPATH={CLIENT}:{CLIENT / 'startup'}"]
    return [rig.binary, "run", "--"]


def results(output: str) -> list[Any]:
    """The values that a job printed as lines of `RESULT json`."""
    return [json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT ")]


def make_data(rig: Rig, environment: Environment, kind: str, *arguments: object) -> Path:
    local = rig.directory("local")
    execute(rig, [environment.program(rig), JOBS / "make_data.py", kind, local, *arguments])
    return local
