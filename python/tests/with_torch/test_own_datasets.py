"""Datasets that the client has never heard of, under real loaders and on a real mount."""

import io
import random
import socket

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.io import decode_image, read_file

import aicache
from aicache import _control, _feed, _mounts

SAMPLES = 60
ROW_BYTES = 8192


class Own(data.Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        # Every global generator is drawn from, as augmentations do.
        noise = random.random() + np.random.rand() + torch.rand(1).item()
        return index, float(np.asarray(self.load(index)).sum()) + noise


def encoded(save):
    output = io.BytesIO()
    save(output)
    return output.getvalue()


@pytest.fixture
def root(mount_of):
    files = {"tokens": random.Random(0).randbytes(SAMPLES * ROW_BYTES)}
    for n in range(SAMPLES):
        picture = Image.new("L", (8, 8), n)
        files[f"images/{n}.png"] = encoded(lambda out, p=picture: p.save(out, "PNG"))
        files[f"labels/{n}.npy"] = encoded(lambda out, n=n: np.save(out, np.arange(n)))
    aicache.install()
    return mount_of(files).root


def with_pil(root):
    return lambda n: Image.open(root / f"images/{n}.png"), ["images/{n}.png"]


def from_c_with_a_label(root):
    def load(n):
        image = decode_image(read_file(f"{root}/images/{n}.png"))
        return image.sum() + np.load(root / f"labels/{n}.npy").sum()

    return load, ["images/{n}.png", "labels/{n}.npy"]


def mapped_tokens(root):
    tokens = np.memmap(root / "tokens", np.uint8, "r").reshape(SAMPLES, ROW_BYTES)
    return lambda n: tokens[n], [f"/{{offset}}/{ROW_BYTES}/tokens"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [with_pil, from_c_with_a_label, mapped_tokens])
def test_the_plan_is_what_is_read_and_changes_nothing(
    root, plans, wait_for, monkeypatch, caplog, kind, workers
):
    load, records = kind(root)

    def train(after_batch):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        loader = data.DataLoader(Own(load), batch_size=8, shuffle=True, num_workers=workers)
        orders, values = [], []
        for epoch in range(3):
            orders.append([])
            for indices, sums in loader:
                after_batch(epoch)
                orders[-1] += indices.tolist()
                values += [sums.tolist(), random.random(), np.random.rand(), torch.rand(1).item()]
        return orders, values

    observed = train(lambda epoch: wait_for(lambda: len(plans) > epoch))
    monkeypatch.setattr(_mounts, "any_mounted", lambda: False)
    assert observed == train(int)
    assert plans == [
        [record.format(n=n, offset=n * ROW_BYTES) for n in order for record in records]
        for order in observed[0]
    ]
    assert caplog.messages == []


@pytest.mark.parametrize("habit", ["second sample", "cache file", "socket", "catching"])
def test_an_awkward_dataset_is_planned_and_its_effects_happen_once(
    root, plans, wait_for, monkeypatch, tmp_path, habit
):
    load, _ = with_pil(root)
    log, server = tmp_path / "log", socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 0))

    def awkward(n):
        image = load(n)
        if habit == "second sample":
            load((n + random.randrange(1, SAMPLES)) % SAMPLES)
        elif habit == "cache file":
            with log.open("a") as file:
                print(n, file=file)
        elif habit == "socket":
            with socket.socket(type=socket.SOCK_DGRAM) as client:
                client.sendto(b"%d\n" % n, server.getsockname())
            with log.open("ab") as file:
                file.write(server.recv(100))
        return image

    def catching(n):
        try:
            return load(n)
        except BaseException:
            return catching(random.randrange(SAMPLES))

    def train(after_batch):
        log.write_text("")
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(1)
        order, values = [], []
        dataset = Own(catching if habit == "catching" else awkward)
        for indices, sums in data.DataLoader(dataset, batch_size=8, shuffle=True):
            after_batch()
            order += indices.tolist()
            values += sums.tolist()
        return order, values, log.read_text(), random.getstate()

    with server:
        observed = train(lambda: wait_for(lambda: plans))
        monkeypatch.setattr(_mounts, "any_mounted", lambda: False)
        assert observed == train(int)
    assert plans == [[f"images/{n}.png" for n in observed[0]]]


def test_each_part_of_a_concatenation_is_learned_and_an_attachment_wins(root, plans, wait_for):
    images = Own(with_pil(root)[0])
    labels = Own(lambda n: np.load(root / f"labels/{n}.npy"))
    attached = aicache.attach(Own(images.load), lambda n: root / "tokens")
    whole = data.ConcatDataset([images, data.Subset(labels, [5, 3]), data.Subset(attached, [0])])
    batches = iter(data.DataLoader(whole, batch_size=4))
    next(batches)
    expected = [f"images/{n}.png" for n in range(SAMPLES)]
    assert wait_for(lambda: plans) == [[*expected, "labels/5.npy", "labels/3.npy", "tokens"]]


def test_the_beginning_of_a_slow_order_is_sent_early(root, wait_for, monkeypatch):
    names, request = [], _control.request

    def recording(point, header, body=b""):
        if header["op"] == "plan":
            names.append(header["name"])
        return request(point, header, body)

    monkeypatch.setattr(_control, "request", recording)
    monkeypatch.setattr(_feed, "_FIRST_PREVIEW_SECONDS", 0)
    batches = iter(data.DataLoader(Own(with_pil(root)[0])))
    next(batches)
    assert wait_for(lambda: names)[0].endswith("-start")


def test_a_slice_of_a_map_that_only_collation_reads_is_planned(root, plans, wait_for):
    class Views(Own):
        def __getitem__(self, index):
            return {"tokens": self.load(index)}

    loader = data.DataLoader(Views(mapped_tokens(root)[0]), collate_fn=list)
    next(iter(loader))
    expected = [f"/{n * ROW_BYTES}/{ROW_BYTES}/tokens" for n in range(SAMPLES)]
    assert wait_for(lambda: plans) == [expected]
