"""Reads random slices of a mapped token file at a steady pace: token_slices.py FILE COUNT RATE."""

from __future__ import annotations

import sys
import time
from typing import Any

import numpy as np
from torch.utils import data

BLOCK, BATCH = 1024, 32
path, count, rate = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


class Slices(data.Dataset):
    def __init__(self) -> None:
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // BLOCK

    def __getitem__(self, index: int) -> Any:
        tokens = self.tokens[index * BLOCK : (index + 1) * BLOCK + 1].astype(np.int64)
        return tokens[:-1], tokens[1:]


dataset = Slices()
sampler = data.RandomSampler(dataset, replacement=True, num_samples=count)
for _ in data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=4):
    time.sleep(BATCH / rate)
