"""Writes a seeded dataset: make_data.py KIND DIRECTORY [COUNT]."""

from __future__ import annotations

import io
import json
import re
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)


def jpeg(width: int, height: int) -> bytes:
    """Blotches with grain, which compress about as a photograph does."""
    from PIL import Image

    coarse = Image.fromarray(rng.integers(0, 200, (12, 16, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height)))
    picture = Image.fromarray(pixels + rng.integers(0, 48, (height, width, 1), np.uint8))
    output = io.BytesIO()
    picture.save(output, "JPEG", quality=90)
    return output.getvalue()


def photos(root: Path, count: str, size: tuple[int, int] = (500, 375)) -> None:
    for number in range(int(count)):
        path = root / f"class {number % 10}" / f"{number:06}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(jpeg(*size))


def images(root: Path) -> None:
    photos(root, "301", (160, 120))


def webdataset(root: Path) -> None:
    from webdataset import TarWriter

    for shard in range(8):
        with TarWriter(str(root / f"shard-{shard}.tar")) as writer:
            for number in range(shard * 50, shard * 50 + 50):
                writer.write({"__key__": str(number), "jpg": jpeg(500, 375), "cls": number % 10})


def tfrecord(root: Path) -> None:
    import tensorflow as tf

    for shard in range(8):
        with tf.io.TFRecordWriter(str(root / f"shard-{shard}.tfrecord")) as writer:
            for _ in range(200):
                writer.write(rng.bytes(50_000))


def arrays(root: Path) -> None:
    for number in range(320):
        np.save(root / f"{number:04}.npy", rng.random((128, 128), np.float32))


def memmap(root: Path) -> None:
    rng.integers(0, 50_000, 64 << 20, np.uint16).tofile(root / "tokens.bin")


def hdf5(root: Path) -> None:
    import h5py

    with h5py.File(root / "volumes.h5", "w") as file:
        volumes = rng.integers(0, 99, (400, 256, 256), np.int16)
        file.create_dataset("x", data=volumes, chunks=(1, 256, 256), compression="lzf")


def parquet(root: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for part in range(6):
        table = pa.table({name: rng.random(400_000) for name in "xyz"})
        pq.write_table(table, root / f"part-{part}.parquet", row_group_size=50_000)


def safetensors(root: Path) -> None:
    from safetensors.numpy import save_file

    layers = {f"layer{n}": rng.random((1024, 1024), np.float32) for n in range(32)}
    save_file(layers, root / "model.safetensors")


def csv(root: Path) -> None:
    import pyarrow as pa
    import pyarrow.csv

    table = pa.table({name: rng.random(2_000_000) for name in "wxyz"})
    pyarrow.csv.write_csv(table, root / "table.csv")


def huggingface(root: Path) -> None:
    from datasets import Dataset, DatasetDict

    def split(rows: int) -> Dataset:
        tokens = rng.integers(0, 50_000, (rows, 256), np.int32)
        return Dataset.from_dict({"tokens": tokens, "label": rng.integers(0, 10, rows)})

    DatasetDict(train=split(8000), test=split(1000)).save_to_disk(root, max_shard_size="3MB")


def corpus(root: Path) -> None:
    """The same number of samples in each of the forms that own_datasets.py reads."""
    import h5py
    import lmdb
    import soundfile
    from datasets import Dataset

    count = 300
    for directory in ("images", "labels", "audio"):
        (root / directory).mkdir()
    names = [f"{number:04}.jpg" for number in range(count)]
    with (
        lmdb.open(str(root / "lmdb"), map_size=1 << 28) as store,
        store.begin(write=True) as transaction,
        zipfile.ZipFile(root / "images.zip", "w") as archive,
    ):
        for number, name in enumerate(names):
            picture = jpeg(320, 200 + number % 50)
            (root / "images" / name).write_bytes(picture)
            (root / f"labels/{number:04}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
            soundfile.write(root / f"audio/{number}.wav", rng.random(8000), 8000)
            transaction.put(b"%d" % number, picture)
            archive.writestr(f"{number}.jpg", picture)
    (root / "paths.csv").write_text("path\n" + "".join(f"images/{name}\n" for name in names))
    listed = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    (root / "coco.json").write_text(json.dumps({"images": listed, "annotations": []}))
    rows = rng.integers(0, 50_000, (count, 4096), np.int32)
    Dataset.from_dict({"tokens": rows}).save_to_disk(root / "arrow")
    with h5py.File(root / "rows.h5", "w") as file:
        file.create_dataset("x", data=rows, chunks=(1, 4096))
    starts = np.cumsum([0, *rng.integers(1024, 8192, count)])
    starts.tofile(root / "documents.idx")
    rng.integers(0, 50_000, starts[-1], np.uint16).tofile(root / "documents.bin")


def records(root: Path, form: str, count: str, mean_bytes: str, places_file: str) -> None:
    """Records of many lengths in one file. Each begins with a mark, its number and its length."""
    mark = b"\xffrecord\xff"
    lengths = rng.lognormal(0, 0.6, int(count))
    lengths = (16 + lengths * (int(mean_bytes) - 16) / lengths.mean()).astype(int).tolist()
    contents = (
        mark + struct.pack("<II", number, length) + rng.bytes(length - 16)
        for number, length in enumerate(lengths)
    )
    if form == "lmdb":
        import lmdb

        with lmdb.open(str(root), 1 << 40, lock=False) as store, store.begin(write=True) as writer:
            for number, record in enumerate(contents):
                writer.put(b"%08d" % number, record)
    elif form == "arrow":
        from datasets import Dataset

        table = Dataset.from_dict({"record": list(contents), "label": range(len(lengths))})
        table.save_to_disk(root, num_shards=1)
    else:
        with (root / "records.bin").open("wb") as output:
            output.writelines(contents)
    path = max(root.iterdir(), key=lambda file: file.stat().st_size)
    headers = re.finditer(mark + b"(.{8})", path.read_bytes(), re.DOTALL)
    offsets = {struct.unpack("<II", header[1])[0]: header.start() for header in headers}
    places = [(offsets[number], length) for number, length in enumerate(lengths)]
    Path(places_file).write_text(json.dumps([path.name, places]))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
