"""What the tests in the guest share."""

from __future__ import annotations

import json
import mmap
import os
import random
import shutil
import subprocess
import threading
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 120
SAMPLES = 24
USER = "trainer"


def run(*command: str | Path, user: str | None = None, check: bool = True) -> str:
    """Returns the command's output, both streams together."""
    prefix = ["runuser", "-u", user, "--"] if user else []
    done = subprocess.run(
        [*prefix, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_SECONDS,
        cwd="/tmp",
        check=False,
    )
    if check and done.returncode:
        raise AssertionError(f"{command} exited with {done.returncode}: {done.stdout}")
    return done.stdout


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting until {what}")
        time.sleep(0.3)


def sample(index: int) -> bytes:
    return random.Random(index).randbytes(200_000 + index)


def make_dataset(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for index in range(SAMPLES):
        (directory / str(index)).write_bytes(sample(index))


def is_mounted(point: Path) -> bool:
    return f" {point} " in Path("/proc/mounts").read_text()


def stats(point: Path) -> Any:
    return json.loads(run("aicache", "stats", "--json", point))


def uncached(path: Path) -> bytes:
    """Reads a file, and leaves none of it in the page cache."""
    with path.open("rb") as file:
        data = file.read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return data


class Readers:
    """Checks files, a map and listings without a break, for as long as it is entered."""

    def __init__(self, point: Path) -> None:
        self.point = point
        self.expected = [sample(index) for index in range(SAMPLES)]
        self.failures: list[str] = []
        self.rounds = 0
        self.stopped = False
        steps = [self.read, self.read, self.map, self.walk]
        self.threads = [threading.Thread(target=self.repeat, args=[step]) for step in steps]

    def __enter__(self) -> None:
        for thread in self.threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        seen = self.rounds
        wait_until("the readers go on", lambda: self.rounds > seen + 8 or self.failures)
        self.stopped = True
        for thread in self.threads:
            thread.join(PATIENCE_SECONDS)
        assert not any(thread.is_alive() for thread in self.threads), "a reader hangs"
        assert not self.failures, self.failures[:5]

    def repeat(self, step: Callable[[int], bool]) -> None:
        while not self.stopped:
            try:
                if not step(random.randrange(SAMPLES)):
                    self.failures.append(f"{step.__name__} got something wrong")
            except OSError as error:
                self.failures.append(f"{step.__name__}: {error}")
            self.rounds += 1
            time.sleep(0.02)

    def read(self, index: int) -> bool:
        return uncached(self.point / str(index)) == self.expected[index]

    def map(self, index: int) -> bool:
        with (
            (self.point / str(index)).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as memory,
        ):
            return memory[:] == self.expected[index]

    def walk(self, _: int) -> bool:
        return {str(index) for index in range(SAMPLES)} <= set(os.listdir(self.point))


class Case(unittest.TestCase):
    point = Path("/mnt/data")
    cache = Path("/var/cache/test")

    def mount(self, source: Path, *flags: str) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)
        run("aicache", "mount", source, self.point, "--cache-dir", self.cache, *flags)
        self.addCleanup(run, "aicache", "umount", "--lazy", self.point, check=False)

    def assert_whole(self, point: Path) -> None:
        for index in range(SAMPLES):
            self.assertTrue(uncached(point / str(index)) == sample(index), f"sample {index}")


def export(directory: Path) -> None:
    """Serves the directory over NFS, to this host alone and with root squashed."""
    Path("/etc/exports").write_text(f"{directory} 127.0.0.1(rw,root_squash,no_subtree_check)\n")
    run("systemctl", "start", "nfs-server")
    run("exportfs", "-r")
