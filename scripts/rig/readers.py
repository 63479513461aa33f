"""Reader processes, as a DataLoader has them. They start before any clock and check every byte."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .dataset import MIB, Sample, Tape

BATCH = 32
# PyTorch's prefetch_factor.
BATCHES_AHEAD = 2
HANG_SECONDS = 300

Job = Callable[[Tape], Any]


def check(tape: Tape, sample: Sample, offset: int, length: int, data: bytes | memoryview) -> None:
    if len(data) != length:
        raise RuntimeError(f"{len(data)} bytes in place of {length} in {sample.key} at {offset}")
    if not tape.matches(sample.seed, offset, data):
        raise RuntimeError(f"wrong bytes in {sample.key} at {offset}")


def read_samples(
    tape: Tape,
    root: Path,
    samples: Sequence[Sample],
    drop: bool = False,
    evicted: Collection[str] = (),
) -> None:
    """With `drop`, a file leaves the page cache once read. An `evicted` one leaves it before."""
    prefix = f"{root}/"
    for sample in samples:
        with open(prefix + sample.key, "rb") as file:
            if sample.key in evicted:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            data = file.read()
            if drop:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        check(tape, sample, 0, sample.size, data)


def read_forward(tape: Tape, root: Path, sample: Sample) -> None:
    """Reads a large file from start to end, a mebibyte at a time."""
    buffer = memoryview(bytearray(MIB))
    with open(root / sample.key, "rb") as file:
        for offset in range(0, sample.size, MIB):
            data = buffer[: file.readinto(buffer)]
            check(tape, sample, offset, min(MIB, sample.size - offset), data)


def read_mapped(tape: Tape, root: Path, sample: Sample, start: int, end: int) -> None:
    with open(root / sample.key, "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    for offset in range(start, end, MIB):
        length = min(MIB, end - offset)
        check(tape, sample, offset, length, view[offset : offset + length])


def read_slices(
    tape: Tape, root: Path, sample: Sample, offsets: Sequence[int], length: int
) -> None:
    with open(root / sample.key, "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    for offset in offsets:
        check(tape, sample, offset, length, view[offset : offset + length])


def read_ranges(
    tape: Tape, root: Path, sample: Sample, offsets: Sequence[int], length: int
) -> None:
    with open(root / sample.key, "rb", buffering=0) as file:
        for offset in offsets:
            check(tape, sample, offset, length, os.pread(file.fileno(), length, offset))


def batches(order: Sequence[Sample], size: int = BATCH) -> list[Sequence[Sample]]:
    return [order[at : at + size] for at in range(0, len(order), size)]


def serve(parent: Connection, tape: Tape) -> None:
    """Takes a job, says that it has it, and runs it on the word to go."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while True:
        job, wait = parent.recv()
        if wait:
            parent.send(None)
            parent.recv()
        try:
            parent.send(job(tape))
        except (OSError, RuntimeError) as error:
            parent.send(error)


class Readers:
    def __init__(self, tape: Tape, count: int) -> None:
        # A forked reader would hold the testbed's input open.
        context = multiprocessing.get_context("spawn")
        self.pipes: list[Connection] = []
        self.busy: list[Connection] = []
        self.processes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, tape), daemon=True)
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def __len__(self) -> int:
        return len(self.pipes)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join(10)

    def start(self, jobs: Sequence[Job], first: Callable[[], object] | None = None) -> float:
        """Gives a job to each of the first readers, starts the clock, calls `first`, and lets go."""
        self.busy = self.pipes[: len(jobs)]
        for pipe, job in zip(self.busy, jobs):
            pipe.send((job, True))
        self.results()
        started = time.monotonic()
        if first:
            first()
        for pipe in self.busy:
            pipe.send(None)
        return started

    def results(self) -> list[Any]:
        return [result_from(pipe) for pipe in self.busy]

    def run(self, jobs: Sequence[Job], first: Callable[[], object] | None = None) -> float:
        """Returns the seconds until the last job has ended."""
        started = self.start(jobs, first)
        self.results()
        return time.monotonic() - started

    def epoch(
        self,
        root: Path,
        order: Sequence[Sample],
        drop: bool = False,
        first: Callable[[], object] | None = None,
    ) -> float:
        """Batch k goes to reader k mod n, and no reader waits for another. Returns the seconds."""
        shares = [batches(order)[reader :: len(self)] for reader in range(len(self))]
        flat = [[sample for batch in share for sample in batch] for share in shares]
        jobs = [partial(read_samples, root=root, samples=share, drop=drop) for share in flat]
        return self.run(jobs, first)

    def train(self, jobs: Sequence[Job], compute_seconds: float) -> list[float]:
        """Feeds an accelerator that takes the batches in order. Returns when each step ended."""
        ahead = BATCHES_AHEAD * len(self)
        for step, job in enumerate(jobs[:ahead]):
            self.pipes[step % len(self)].send((job, False))
        ends = [time.monotonic()]
        for step in range(len(jobs)):
            pipe = self.pipes[step % len(self)]
            waited = not pipe.poll()
            result_from(pipe)
            # Oversleeping is this process's fault, not the storage's, so it is made up.
            ends.append((time.monotonic() if waited else ends[-1]) + compute_seconds)
            if step + ahead < len(jobs):
                pipe.send((jobs[step + ahead], False))
            time.sleep(max(0, ends[-1] - time.monotonic()))
        return ends[1:]


def result_from(pipe: Connection) -> Any:
    if not pipe.poll(HANG_SECONDS):
        raise RuntimeError(f"a reader has not finished after {HANG_SECONDS} s")
    try:
        result = pipe.recv()
    except EOFError:
        raise RuntimeError("a reader died, as one does of SIGBUS") from None
    if isinstance(result, Exception):
        raise result
    return result
