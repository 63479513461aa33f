"""The testbed's generated objects, mirrored from src/testbed so that every byte can be checked."""

from __future__ import annotations

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

KIB, MIB, GIB, MB = 1 << 10, 1 << 20, 1 << 30, 10**6
SAMPLE_BYTES = 114_660
SEED_STRIDE = 648_047


class Sample(NamedTuple):
    key: str
    seed: int
    size: int


@dataclass(frozen=True)
class Series:
    """Equal samples in class directories, or directly under the prefix if there are none."""

    count: int
    size: int = SAMPLE_BYTES
    directories: int = 10
    prefix: str = ""
    seed: int = 0

    @property
    def total_bytes(self) -> int:
        return self.count * self.size

    def sample(self, index: int) -> Sample:
        folder = f"class{index * self.directories // self.count:04}/" if self.directories else ""
        return Sample(f"{self.prefix}{folder}sample_{index:08}.bin", self.seed + index, self.size)

    def samples(self) -> list[Sample]:
        return [self.sample(index) for index in range(self.count)]

    def shuffled(self, epoch: int) -> list[Sample]:
        order = self.samples()
        random.Random(epoch).shuffle(order)
        return order


class Tape:
    """The repeating bytes from which a seed cuts an object."""

    def __init__(self, period: bytes) -> None:
        self.period = len(period)
        self.twice = period * 2

    def start(self, seed: int, offset: int) -> int:
        return (seed * SEED_STRIDE + offset) % self.period

    def matches(self, seed: int, offset: int, data: bytes | memoryview) -> bool:
        """Compares every byte, at the cost of one memcmp."""
        start = self.start(seed, offset)
        if len(data) <= self.period:
            return self.twice.startswith(data, start)
        view = memoryview(data)
        steps = range(0, len(data), self.period)
        return all(self.twice.startswith(view[at : at + self.period], start) for at in steps)

    def save(self, sample: Sample, root: Path) -> None:
        path = root / sample.key
        path.parent.mkdir(parents=True, exist_ok=True)
        turn = memoryview(self.twice)[self.start(sample.seed, 0) :][: self.period]
        with path.open("wb") as file:
            for at in range(0, sample.size, self.period):
                file.write(turn[: sample.size - at])
