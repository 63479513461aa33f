"""Datasets that no dry run can foresee, under real loaders and on a real mount."""

import gc
import os
import random
import threading

import pytest
import torch
from torch.utils import data

import aicache
from aicache import _control, _feed, _mounts, _seccomp

SAMPLES = 24
RECORD_BYTES = 160 << 10
NO_SECCOMP = "a dry run needs seccomp, which is refused here (Invalid argument)"
WORKERS = {
    "none": {},
    "fresh": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "spawned": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
}


def read(path):
    """The file then leaves the page cache, so that the daemon sees every read."""
    with open(path, "rb") as file:
        contents = file.read()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return contents


class Files(data.Dataset):
    def __init__(self, root, split="train"):
        self.root, self.split = root, split

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        name = f"{self.split}/{index}"
        return name, len(read(self.root / name)) + random.random() + torch.rand(1).item()


@pytest.fixture
def mount(mount_of, monkeypatch):
    files = {f"{split}/{n}": b"." for split in ("train", "val") for n in range(SAMPLES)}
    files |= {f"notes/{n}.txt": b"train/%d" % (n * 7 % SAMPLES) for n in range(SAMPLES)}
    files["records.bin"] = bytes(8 * SAMPLES * RECORD_BYTES)
    aicache.install()
    mount = mount_of(files)
    monkeypatch.setattr(_mounts, "visible", lambda: [str(mount.root)])
    return mount


@pytest.fixture
def no_dry_run(monkeypatch):
    monkeypatch.setattr(_seccomp, "_MODE_FILTER", 99)  # which the kernel refuses


@pytest.fixture
def epoch(monkeypatch, wait_for):
    """Reads a loader, waiting after the first batch until its order has been dealt with."""
    sent, send = [], _feed.Feed._send
    monkeypatch.setattr(_feed.Feed, "_send", lambda *both: sent.append(send(*both)))

    def epoch(loader):
        batches = []
        sent.clear()
        for batch in loader:
            wait_for(lambda: sent)
            batches.append(batch)
        return batches

    return epoch


def names(batches):
    return [name for batch in batches for name in batch[0]]


@pytest.mark.parametrize("workers", WORKERS)
def test_the_second_epoch_is_planned_and_nothing_is_changed(
    mount, no_dry_run, plans, epoch, monkeypatch, caplog, workers
):
    def train(epoch):
        torch.manual_seed(1)
        random.seed(1)
        loader = data.DataLoader(Files(mount.root), 5, shuffle=True, **WORKERS[workers])
        epochs = [epoch(loader), epoch(loader)]
        values = [batch[1].tolist() for batches in epochs for batch in batches]
        return list(map(names, epochs)), values, random.random(), torch.rand(1).item()

    observed = train(epoch)
    assert plans[-1] == observed[0][1]
    assert mount.loaders() == [("recorded", None)]
    (line,) = caplog.messages
    assert line.startswith(f"aicache: reading Files without a plan: {NO_SECCOMP}")
    monkeypatch.setattr(_mounts, "any_mounted", lambda: False)
    assert observed == train(list)


def test_parts_are_recorded_apart_and_serve_the_next_run(mount, no_dry_run, plans, epoch):
    whole = data.ConcatDataset([Files(mount.root), Files(mount.root, "val")])
    nested = data.Subset(data.Subset(whole, range(2 * SAMPLES)), range(2 * SAMPLES)[::-1])
    epoch(data.DataLoader(nested, 5, shuffle=True))
    del whole, nested
    gc.collect()
    for split in ("val", "train"):
        read = names(epoch(data.DataLoader(Files(mount.root, split), 5, shuffle=True)))
        assert plans[-1] == read


def test_a_rank_is_planned_from_what_another_has_read(mount, no_dry_run, plans, epoch):
    def rank(number, epoch_number):
        dataset = Files(mount.root)
        dataset.device, dataset.log = f"cuda:{number}", f"/logs/{number}"
        sampler = data.DistributedSampler(dataset, 2, number)
        sampler.set_epoch(epoch_number)
        gc.collect()
        return names(epoch(data.DataLoader(dataset, 5, sampler=sampler)))

    own = rank(0, 0)
    rank(1, 0)
    later = rank(0, 1)
    assert plans[-1] == later
    assert set(later) - set(own)


class Together(Files):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


class ByList(Files):
    def __getitem__(self, indices):
        return tuple(zip(*map(super().__getitem__, indices)))


class ByName(Files):
    def __getitem__(self, key):
        return super().__getitem__(key[1])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Together, {"batch_size": 4, "shuffle": True}),
        (ByList, {"batch_size": None, "sampler": [[5, 1], [9, 2, 3]]}),
        (ByName, {"batch_size": 2, "sampler": [("a", 4), ("b", 2), ("a", 7)]}),
    ],
)
def test_batched_loads_and_other_keys_are_recorded(
    mount, no_dry_run, plans, epoch, kind, arguments
):
    loader = data.DataLoader(kind(mount.root), **arguments)
    epoch(loader)
    read = names(epoch(loader))
    assert plans[-1] == read


def test_what_a_dry_run_leaves_out_is_recorded(mount, plans, epoch, caplog):
    class Indirect(Files):
        def __getitem__(self, index):
            name = read(self.root / f"notes/{index}.txt").decode()
            return f"notes/{index}.txt {name}", len(read(self.root / name))

    loader = data.DataLoader(Indirect(mount.root), 5, shuffle=True)
    # What the fork leaves in the page cache may hide a sample's reads in the first two epochs.
    for _ in range(3):
        epoch(loader)
    pairs = names(epoch(loader))
    assert (plans[-1], caplog.messages) == (" ".join(pairs).split(), [])


def test_recording_stops_once_a_dry_run_works(mount, epoch, monkeypatch):
    loader = data.DataLoader(Files(mount.root), 5, shuffle=True)
    epoch(loader)
    assert mount.loaders() == [("dry run", None)]
    operations, request = set(), _control.request
    monkeypatch.setattr(_control, "request", lambda *a: operations.add(a[1]["op"]) or request(*a))
    epoch(loader)
    assert operations - {"position", "forget"} == {"plan"}


def test_a_mount_that_the_dataset_does_not_name_is_left_alone(daemon, epoch, monkeypatch):
    aicache.install()
    used, _ = daemon.mount("used"), daemon.mount("other")
    (used / "train").mkdir()
    for n in range(SAMPLES):
        (used / f"train/{n}").touch()
    points = set()
    monkeypatch.setattr(_control, "request", lambda *a: points.add(a[0]) or daemon.request(*a))
    epoch(data.DataLoader(Files(used), 5))
    assert points == {str(used)}


def test_a_recording_loader_is_listed_only_on_the_mount_that_it_was_seen_to_read(daemon, epoch):
    class Sized(Files):
        def __getitem__(self, index):
            with open(self.root / "records", "rb", buffering=0) as file:
                file.seek(index * RECORD_BYTES)
                return len(file.read(file.read(1)[0] * 9000))

    aicache.install()
    used, _ = daemon.mount("used"), daemon.mount("other")
    (used / "records").write_bytes(b"\1" * SAMPLES * RECORD_BYTES)
    epoch(data.DataLoader(Sized(used), 5))
    assert daemon.loaders == [(str(used), "recording", "what an index reads depends on the data")]


@pytest.mark.parametrize("has_seccomp", [True, False])
@pytest.mark.parametrize("place", ["used", "local"])
def test_another_mount_whose_daemon_is_stopped_is_sent_nothing(
    daemon, epoch, monkeypatch, request, place, has_seccomp
):
    class Unnamed(Files):
        def __getitem__(self, index):
            return len(read(daemon.root / place / str(index)))

    if not has_seccomp:
        request.getfixturevalue("no_dry_run")
    aicache.install()
    daemon.mount("used")
    stopped, resumed, points = str(daemon.mount("stopped")), threading.Event(), set()
    request.addfinalizer(resumed.set)
    (daemon.root / place).mkdir(exist_ok=True)
    for n in range(SAMPLES):
        (daemon.root / place / str(n)).touch()
    monkeypatch.setattr(_mounts, "_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(os, "statvfs", lambda point: point == stopped and resumed.wait())
    monkeypatch.setattr(_control, "request", lambda *a: points.add(a[0]) or daemon.request(*a))
    loader = data.DataLoader(Unnamed(None), 5)
    assert len(epoch(loader)) == len(list(loader)) == 5
    _feed.close_all()
    assert stopped not in points
    if has_seccomp and place == "local":
        assert points == set()


def test_a_dataset_that_names_no_mount_is_found_on_one_that_answers(
    mount, no_dry_run, plans, epoch
):
    class Unnamed(Files):
        def __getitem__(self, index):
            return Files(mount.root)[index]

    loader = data.DataLoader(Unnamed(None), 5, shuffle=True)
    # Until the second epoch has recalled samples from the mount, a first batch may go unrecorded.
    for _ in range(3):
        epoch(loader)
    read = names(epoch(loader))
    assert plans[-1] == read


def test_a_dataset_that_is_never_seen_on_a_mount_is_rarely_recorded(
    mount, no_dry_run, epoch, monkeypatch
):
    operations, request, is_recorded = [], _control.request, []
    monkeypatch.setattr(
        _control, "request", lambda *a: operations.append(a[1]["op"]) or request(*a)
    )
    loader = data.DataLoader(Files(mount.source), 5)
    for _ in range(9):
        operations.clear()
        epoch(loader)
        is_recorded.append("record" in operations)
    assert is_recorded == [True] * 2 + [False] * 6 + [True]


def test_a_daemon_that_cannot_record_costs_one_line(mount, no_dry_run, epoch, monkeypatch, caplog):
    refused, request = [], _control.request

    def older(point, header, body=b""):
        if header["op"] in ("record", "recall", "loader"):
            refused.append(header["op"])
            raise _control.Refused("unknown request")
        return request(point, header, body)

    monkeypatch.setattr(_control, "request", older)
    loader = data.DataLoader(Files(mount.root), 5, shuffle=True)
    assert len(names(epoch(loader))) == SAMPLES
    assert len(names(loader)) == SAMPLES
    assert refused.count("record") == 2  # from the thread that loads, and from the feed's
    assert caplog.messages[1:] == [
        f"aicache: cannot record what samples read: {mount.root}: unknown request"
    ]


def test_a_datasets_own_error_reaches_the_job_unchanged(mount, no_dry_run):
    with pytest.raises(FileNotFoundError):
        list(data.DataLoader(Files(mount.root, "absent")))


def test_stats_say_how_each_loader_is_planned(mount, no_dry_run, epoch, wait_for):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter([1])

    attached = aicache.attach(Files(mount.root), lambda n: mount.root / f"train/{n}")
    in_memory = data.TensorDataset(torch.arange(3))
    for dataset in (attached, data.ConcatDataset([data.Subset(attached, [0]), in_memory])):
        epoch(data.DataLoader(dataset, collate_fn=list))
    epoch(data.DataLoader(Stream()))
    aicache.plan([mount.root / "val/0"], name="shards")
    wait_for(lambda: len(mount.loaders()) == 4)
    assert mount.loaders() == [
        ("attach", None),
        ("attach, recording", NO_SECCOMP),
        ("none", "it is iterable, so its files are unknown; name them with aicache.plan"),
        ("listed", None),
    ]


@pytest.mark.parametrize(("reads", "is_advised"), [(1, True), (40, False)])
def test_the_kernel_stops_reading_past_records_unless_they_take_many_reads(
    mount, epoch, wait_for, reads, is_advised
):
    def asked():
        return sum(mount.stats()["reads"][f"{tier}_bytes"] for tier in ("ram", "disk", "miss"))

    class Records(Files):
        def __getitem__(self, index):
            start, step = (8 * index + 1) * RECORD_BYTES, RECORD_BYTES // reads
            return sum(len(os.pread(file.fileno(), step, start + n * step)) for n in range(reads))

    with open(mount.root / "records.bin", "rb") as file:
        dataset = Records(mount.root)
        aicache.attach(dataset, lambda n: (file.name, (8 * n + 1) * RECORD_BYTES, RECORD_BYTES))
        epoch(data.DataLoader(dataset, 4, sampler=range(12)))
        before = asked()
        os.pread(file.fileno(), 8, 8 * 20 * RECORD_BYTES)
        os.pread(file.fileno(), RECORD_BYTES - 8, 8 * 20 * RECORD_BYTES + 8)
        if is_advised:
            assert asked() - before == RECORD_BYTES
        else:
            wait_for(lambda: asked() - before > RECORD_BYTES)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_holds_no_descriptor_and_does_not_poll_after_its_epoch(
    mount, epoch, wait_for, workers
):
    def unnamed_files():
        gc.collect()
        links = [os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")]
        return sum("memfd:aicache" in link for link in links)

    before, feeds = unnamed_files(), _feed._feeds.copy()
    dataset = aicache.attach(Files(mount.root), lambda n: mount.root / f"train/{n}")
    loader = data.DataLoader(dataset, 5, num_workers=workers)
    epoch(loader)
    wait_for(lambda: unnamed_files() <= before)
    (feed,) = _feed._feeds.copy() - feeds
    wait_for(lambda: not feed._sent)  # it then waits for its next order with no timeout
    assert len(mount.plans("name")) == 1
