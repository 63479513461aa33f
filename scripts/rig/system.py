"""Processes, mounts and the page cache, as the kernel reports them."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from .testbed import REGION


def isolated_environment() -> dict[str, str]:
    """Dummy credentials in place of the user's, so that no client asks a cloud for any."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.upper().endswith("_PROXY")
    }
    return kept | {
        "AWS_ACCESS_KEY_ID": "testbed",
        "AWS_SECRET_ACCESS_KEY": "testbed-secret",
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def run(*command: object) -> str:
    """Returns the standard output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=isolated_environment(), capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(words[:2])} failed: {done.stderr.strip()}")
    return done.stdout


def timed(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


def wait_until(what: str, condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"gave up waiting until {what}")
        time.sleep(0.02)


def is_mounted(path: Path) -> bool:
    """True of a dead mount too."""
    wanted = str(path).replace(" ", r"\040")
    return any(line.split()[1] == wanted for line in Path("/proc/mounts").read_text().splitlines())


def detach(path: Path) -> None:
    if is_mounted(path):
        run("fusermount3", "-uz", path)


def status_number(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[field].split()[0])


def status_bytes(pid: int, field: str) -> int:
    """A size from /proc/PID/status, such as VmRSS or its peak, VmHWM."""
    return status_number(pid, field) * 1024


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def files_under(directory: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]


def disk_bytes(directory: Path) -> int:
    """What `du` would say of the files. One that is deleted meanwhile counts as nothing."""
    total = 0
    for path in files_under(directory):
        try:
            total += path.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    return total


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    """Dirty pages stay, so call `os.sync` first where there may be some."""
    for path in paths:
        try:
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except FileNotFoundError:
            continue
