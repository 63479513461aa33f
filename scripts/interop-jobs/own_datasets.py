"""Jobs whose datasets the client does not know: own_datasets.py RECIPE ROOT TRACES.

None of them knows of aicache. `make_data.py corpus` writes what they read.
"""

from __future__ import annotations

import functools
import io
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms
from tracing import record, seed

ROOT = Path(sys.argv[2])
EPOCHS = 3
BLOCK = 1024
augment = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])


class Own(data.Dataset):
    def __init__(self, load: Callable[[int], Any]) -> None:
        self.load = load
        self.count = len(os.listdir(ROOT / "images"))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def train(dataset: Any, arrays: Callable[[Any], Any] = lambda sample: sample) -> None:
    seed()
    loader = data.DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2, collate_fn=list)
    for _ in range(EPOCHS):
        for batch in loader:
            record(*map(arrays, batch))


def csv_of_paths() -> None:
    import pandas as pd

    table = pd.read_csv(ROOT / "paths.csv")
    train(Own(lambda n: augment(Image.open(ROOT / table.iloc[n]["path"]))))


def coco() -> None:
    from torchvision.datasets import CocoDetection

    train(CocoDetection(ROOT / "images", ROOT / "coco.json", augment), lambda sample: sample[0])


def timm() -> None:
    from timm.data import ImageDataset, create_transform

    transform = create_transform(32, is_training=True)
    train(ImageDataset(str(ROOT / "images"), transform=transform), lambda sample: sample[0])


def ultralytics() -> None:
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    classes = {"names": {0: "thing"}, "nc": 1, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), str(ROOT / "images"), 8, classes)
    train(dataset, lambda sample: sample["img"])


def huggingface_images() -> None:
    import datasets

    paths = sorted(map(str, (ROOT / "images").iterdir()))
    table = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    train(table, lambda sample: sample["image"])


def arrow() -> None:
    import datasets

    table = datasets.load_from_disk(str(ROOT / "arrow")).shuffle(seed=1, keep_in_memory=True)
    train(table, lambda sample: sample["tokens"])


def opencv() -> None:
    import cv2

    def load(n: int) -> Any:
        image = cv2.imread(f"{ROOT}/images/{n:04}.jpg")
        return image.sum() + np.loadtxt(f"{ROOT}/labels/{n:04}.txt")

    train(Own(load))


def audio() -> None:
    import soundfile

    train(Own(lambda n: soundfile.read(f"{ROOT}/audio/{n}.wav")[0]))


def lmdb() -> None:
    from lmdb import Environment

    store = Environment(str(ROOT / "lmdb"), readonly=True, lock=False, readahead=False)

    def load(n: int) -> Any:
        with store.begin() as transaction:
            return augment(Image.open(io.BytesIO(transaction.get(b"%d" % n))))

    train(Own(load))


def h5py() -> None:
    from h5py import File

    opened = functools.cache(lambda: File(ROOT / "rows.h5")["x"])
    train(Own(lambda n: opened()[n]))


def zipped() -> None:
    """It leaves the page cache once read, since a read that is answered there is not recorded."""
    opened = functools.cache(lambda: zipfile.ZipFile(ROOT / "images.zip"))

    def load(n: int) -> Any:
        picture, file = opened().read(f"{n}.jpg"), opened().fp
        assert file is not None
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return augment(Image.open(io.BytesIO(picture)))

    train(Own(load))


def megatron() -> None:
    """An index of offsets and the documents that it points to, both mapped."""
    starts = np.memmap(ROOT / "documents.idx", np.int64, "r")
    tokens = np.memmap(ROOT / "documents.bin", np.uint16, "r")
    train(Own(lambda n: tokens[starts[n] : starts[n + 1]].astype(np.int64)))


def token_slices() -> None:
    tokens = np.memmap(ROOT / "documents.bin", np.uint16, "r")
    train(Own(lambda n: tokens[n * BLOCK : (n + 1) * BLOCK].astype(np.int64)))


def nanogpt() -> None:
    """It has no loader, so there is no order to learn."""
    seed()
    for _ in range(50):
        tokens = np.memmap(ROOT / "documents.bin", np.uint16, "r")
        record(*(tokens[at : at + BLOCK] for at in torch.randint(len(tokens) - BLOCK, (8,))))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
