"""A trace of what a job was given: a line a batch, with the random state that came after it."""

from __future__ import annotations

import hashlib
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np


def seed() -> None:
    number = int(os.environ.get("RANK", "0"))
    random.seed(number)
    np.random.seed(number)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(number)


def record(*arrays: Any) -> None:
    """It also draws from each global generator, as a training step would."""
    data = hashlib.sha256()
    for array in arrays:
        data.update(array if isinstance(array, bytes) else np.asarray(array).tobytes())
    state = [random.random(), np.random.rand(), random.getstate(), np.random.get_state()]
    if "torch" in sys.modules:
        torch = sys.modules["torch"]
        state += [torch.rand(1).item(), torch.get_rng_state().tolist()]
    with Path(sys.argv[3], f"rank-{os.environ.get('LOCAL_RANK', '0')}").open("a") as trace:
        print(data.hexdigest(), hashlib.sha256(pickle.dumps(state)).hexdigest(), file=trace)
