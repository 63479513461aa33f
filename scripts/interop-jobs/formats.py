"""A job for each format, with `attach` or `plan` where it helps: formats.py RECIPE ROOT TRACES."""

from __future__ import annotations

import random
import sys
from pathlib import Path
from typing import Any

import aicache
import numpy as np
from tracing import record, seed

EPOCHS = 2


def shuffled(root: Path, pattern: str, epoch: int) -> list[str]:
    paths = sorted(map(str, root.glob(pattern)))
    return random.Random(epoch).sample(paths, len(paths))


def webdataset(root: Path) -> None:
    import webdataset as wds
    from torch.utils.data import DataLoader

    seed()
    for epoch in range(EPOCHS):
        shards = shuffled(root, "*.tar", epoch)
        aicache.plan(shards, name="train")
        samples = wds.WebDataset(shards, shardshuffle=False).decode("rgb8").to_tuple("jpg", "cls")
        for images, labels in DataLoader(samples, batch_size=10, num_workers=2):
            record(images, labels)


def tfrecord(root: Path) -> None:
    import tensorflow as tf

    for epoch in range(EPOCHS):
        shards = shuffled(root, "*.tfrecord", epoch)
        aicache.plan(shards, name="train")
        records = tf.data.TFRecordDataset(shards, num_parallel_reads=4)
        for batch in records.shuffle(100, seed=epoch).batch(32).as_numpy_iterator():
            record(*batch)


def jax(root: Path) -> None:
    import jax.numpy as jnp
    import jax.random

    paths = np.array(sorted(map(str, root.glob("*.npy"))))
    orders = [paths[jax.random.permutation(jax.random.key(n), len(paths))] for n in range(EPOCHS)]
    aicache.plan(*orders, name="train")
    for order in orders:
        for batch in order.reshape(-1, 16):
            record(jnp.stack([np.load(path) for path in batch]).mean(0))


def read_shuffled(dataset: Any) -> None:
    from torch.utils.data import DataLoader, RandomSampler

    seed()
    sampler = RandomSampler(dataset, num_samples=400)
    batches = DataLoader(dataset, batch_size=8, sampler=sampler, num_workers=2)
    for _ in range(EPOCHS):
        for batch in batches:
            record(batch)


def memmap(root: Path) -> None:
    path, block = root / "tokens.bin", 1024
    tokens = np.memmap(path, np.uint16, "r")

    class Blocks:
        def __len__(self) -> int:
            return len(tokens) // block

        def __getitem__(self, index: int) -> Any:
            return tokens[index * block : (index + 1) * block].astype(np.int64)

    size = block * tokens.itemsize
    read_shuffled(aicache.attach(Blocks(), lambda index: (path, index * size, size)))


def hdf5(root: Path) -> None:
    import h5py

    path = root / "volumes.h5"
    chunks: list[Any] = []
    with h5py.File(path) as file:
        file["x"].id.chunk_iter(chunks.append)

    class Volumes:
        def __len__(self) -> int:
            return len(chunks)

        def __getitem__(self, index: int) -> Any:
            with h5py.File(path) as file:
                return file["x"][index]

    read_shuffled(
        aicache.attach(Volumes(), lambda n: (path, chunks[n].byte_offset, chunks[n].size))
    )


def parquet(root: Path) -> None:
    import pyarrow.parquet as pq

    for epoch in range(EPOCHS):
        parts = shuffled(root, "*.parquet", epoch)
        aicache.plan(parts, name="train")
        for part in parts:
            for batch in pq.ParquetFile(part).iter_batches():
                record(*batch.columns)


def safetensors(root: Path) -> None:
    from safetensors.torch import load_file

    seed()
    for name, tensor in sorted(load_file(root / "model.safetensors").items()):
        record(name.encode(), tensor)


def csv(root: Path) -> None:
    import pandas as pd

    for chunk in pd.read_csv(root / "table.csv", chunksize=100_000):
        record(chunk.to_numpy())


def huggingface(root: Path) -> None:
    """The first pass writes cache files beside the data, and the second finds them there."""
    from datasets import load_from_disk

    for _ in range(EPOCHS):
        splits = load_from_disk(root).shuffle(seed=0)
        splits = splits.map(lambda row: {"first": row["tokens"][0]}, num_proc=2)
        splits = splits.filter(lambda row: row["label"] % 2 == 0)
        for name, split in splits.items():
            record(str(len(list(root.glob(f"{name}/cache-*.arrow")))).encode())
            for batch in split.iter(500):
                record(*batch.values())


if __name__ == "__main__":
    seed()
    globals()[sys.argv[1]](Path(sys.argv[2]))
