"""What real PyTorch loaders report, against what they then read."""

import gc
import itertools
import os
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision.datasets import DatasetFolder

import aicache
from aicache import _feed, _loaders, _mounts

SAMPLES = 50


class Names(DatasetFolder):
    """Each sample is its own path within the mount."""

    def __init__(self, root, count=SAMPLES, folder="class"):
        self.samples = [(f"{root}/{folder}/{n}", 0) for n in range(count)]

    def __getitem__(self, index):
        return "/".join(self.samples[index][0].split("/")[-2:])


class Custom(data.Sampler):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return iter(self.order())


class Reseeding(data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(SAMPLES), SAMPLES))


def seeded():
    return torch.Generator().manual_seed(7)


def seed_everything():
    torch.manual_seed(1)
    random.seed(1)
    np.random.seed(1)


def draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def flat(batches):
    return [name for batch in batches for name in ([batch] if isinstance(batch, str) else batch)]


@pytest.fixture
def mount(daemon):
    aicache.install()
    return daemon.mount("data")


# The arguments of a loader, and whether its next epoch is knowable.
LOADERS = {
    "sequential": (lambda d: {}, True),
    "shuffled": (lambda d: {"shuffle": True, "drop_last": True}, False),
    "unbatched": (lambda d: {"shuffle": True, "batch_size": None}, False),
    "generator": (lambda d: {"shuffle": True, "generator": seeded()}, True),
    "sampler's generator": (lambda d: {"sampler": data.RandomSampler(d, generator=seeded())}, True),
    "replacement": (lambda d: {"sampler": data.RandomSampler(d, True, 70)}, False),
    "subset": (lambda d: {"sampler": data.SubsetRandomSampler(torch.arange(9, 40))}, False),
    "weighted": (lambda d: {"sampler": data.WeightedRandomSampler(range(SAMPLES), 30)}, False),
    "distributed": (lambda d: {"sampler": data.DistributedSampler(d, 3, 1)}, True),
    "list": (lambda d: {"batch_sampler": [[3, 1], (4,), [5, 9, 2]], "batch_size": 1}, True),
    "own, numpy": (lambda d: {"sampler": Custom(lambda: np.random.permutation(50))}, False),
    "own, random": (lambda d: {"sampler": Custom(lambda: random.sample(range(50), 9))}, False),
    "own, torch": (lambda d: {"sampler": Custom(lambda: torch.randperm(50))}, False),
    "own, by epoch": (lambda d: {"sampler": Reseeding()}, True),
}
WORKERS = {
    "none": {},
    "fresh": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", LOADERS)
def test_the_plan_is_the_order_and_changes_nothing(daemon, mount, monkeypatch, kind, workers):
    arguments, knowable = LOADERS[kind]

    def train(after_first_batch):
        seed_everything()
        dataset = Names(mount)
        loader = data.DataLoader(
            dataset, **{"batch_size": 4, **arguments(dataset), **WORKERS[workers]}
        )
        epochs, randoms = [], []
        for epoch in range(3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            batches = []
            for batch in loader:
                after_first_batch(epoch)
                batches.append(batch)
                randoms.append(draws())
            epochs.append(flat(batches))
        return epochs, randoms

    observed = train(lambda epoch: daemon.sent(mount, epoch + 1))
    monkeypatch.setattr(_mounts, "any_mounted", lambda: False)
    assert observed == train(int)
    epochs = observed[0]
    for epoch in range(2):
        assert daemon.sent(mount, epoch + 1) == epochs[epoch : epoch + 1 + knowable]
    assert len({header["name"] for _, header, _ in daemon.requests}) == 1


def test_subsets_concatenations_and_attached_datasets_are_resolved(daemon, mount):
    class Rows(data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return f"/{index * 10}/10/table"

    rows = aicache.attach(Rows(), lambda index: (mount / "table", index * 10, 10))
    chosen = data.Subset(Names(mount, folder="other"), np.array([7, -1, 3]))
    whole = data.ConcatDataset([Names(mount), rows, chosen, ["in memory"]])
    part, _ = data.random_split(whole, [58, 1])
    loader = data.DataLoader(part, batch_size=4, shuffle=True)
    read = flat(loader)
    assert daemon.sent(mount) == [[name for name in read if name != "in memory"]]


def test_an_attached_dataset_still_pickles(mount):
    dataset = aicache.attach(Names(mount), lambda index: None)
    assert pickle.loads(pickle.dumps(dataset))[3] == "class/3"


@pytest.mark.parametrize("workers", WORKERS)
def test_the_position_never_passes_what_was_delivered_and_ends_with_the_epoch(
    daemon, mount, workers
):
    loader = data.DataLoader(Names(mount), batch_size=4, **WORKERS[workers])
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    daemon.reaches(12 if loader.num_workers else 8)
    list(batches)
    daemon.reaches(SAMPLES)


def test_an_early_break_moves_on_and_a_dropped_loader_is_forgotten(daemon, mount, wait_for):
    loader = data.DataLoader(Names(mount), batch_size=4, num_workers=1)
    for _ in loader:
        break
    daemon.reaches(SAMPLES)
    del loader
    gc.collect()
    wait_for(lambda: not daemon.plans)


def test_a_job_that_never_sets_the_epoch_is_learned(daemon, mount):
    dataset = Names(mount)
    loader = data.DataLoader(dataset, sampler=data.DistributedSampler(dataset, 2, 0))
    for epoch in range(3):
        read = flat(loader)
        plan = daemon.sent(mount, epoch + 1)
    assert plan == [read, read]


def test_an_endless_sampler_is_planned_a_stretch_at_a_time(daemon, mount, monkeypatch):
    monkeypatch.setattr(_loaders, "_MIN_LOOKAHEAD", 0)
    endless = Custom(lambda: (n * n % SAMPLES for n in itertools.count(3)))
    batches = iter(data.DataLoader(Names(mount), batch_size=10, sampler=endless))
    read = flat(itertools.islice(batches, 5))
    first = daemon.sent(mount)
    read += flat(itertools.islice(batches, 10))
    assert (first, daemon.sent(mount, 2)) == ([read[:100]], [read[50:150]])


def test_a_plan_that_lapsed_is_sent_again_from_where_the_job_is(daemon, mount, wait_for):
    batches = iter(data.DataLoader(Names(mount, 100_000), shuffle=True))
    next(batches)
    (order,) = daemon.sent(mount)
    daemon.plans.clear()
    read = [next(batches)]
    wait_for(lambda: read.append(next(batches)) or daemon.plans)
    (rest,) = daemon.sent(mount, 2)
    assert len(order) - len(read) - 1 <= len(rest) < len(order)
    assert rest == order[-len(rest) :]


def test_a_sampler_that_draws_as_it_goes_is_given_up(daemon, mount, caplog, wait_for):
    sampler = Custom(lambda: (random.randrange(SAMPLES) for _ in range(400)))
    loader = data.DataLoader(Names(mount), batch_size=8, sampler=sampler)
    batches = iter(loader)
    for _ in range(3):
        next(batches)
        random.random()
    wait_for(lambda: daemon.requests and not daemon.plans)
    requests = len(daemon.requests)
    assert len(flat(loader)) == 400
    _feed.close_all()
    assert len(daemon.requests) == requests
    assert caplog.messages == [
        "aicache: reading on without a plan: a sampler's order cannot be foretold"
    ]


def test_a_sampler_that_changes_its_dataset_does_so_once(daemon, mount):
    dataset = Names(mount)
    dataset.resampled = 0

    def resample():
        dataset.resampled += 1
        return range(SAMPLES)

    loader = data.DataLoader(dataset, sampler=Custom(resample))
    assert flat(loader) == daemon.sent(mount)[0]
    assert dataset.resampled == 1


def test_a_samplers_own_error_reaches_the_job_unchanged(mount):
    with pytest.raises(ZeroDivisionError):
        list(data.DataLoader(Names(mount), sampler=Custom(lambda: [1 // 0])))


def test_batches_that_can_be_read_only_once_are_left_to_the_job(mount, caplog):
    batches = Custom(lambda: (iter([n, n + 1]) for n in (0, 2)))
    read = flat(data.DataLoader(Names(mount), batch_sampler=batches))
    assert read == [f"class/{n}" for n in range(4)]
    _feed.close_all()
    (line,) = caplog.messages
    assert "its batches are iterators" in line


def test_unknown_datasets_and_failing_locators_are_mentioned_once(mount, caplog, wait_for):
    unknown = data.TensorDataset(torch.arange(3))
    failing = data.DataLoader(aicache.attach(Names(mount), lambda index: 1 // 0))
    for _ in range(2):
        assert len(list(data.DataLoader(unknown))) == 3
        wait_for(lambda: caplog.messages)
        assert len(list(failing)) == SAMPLES
        wait_for(lambda: len(caplog.messages) >= 2)
    _feed.close_all()
    assert len(caplog.messages) == 2
    assert "TensorDataset" in caplog.messages[0] and "aicache.attach" in caplog.messages[0]


def test_a_new_iterator_for_every_batch_is_not_planned_every_time(daemon, mount, monkeypatch):
    orders = []
    monkeypatch.setattr(_feed.Feed, "submit", lambda _, order: orders.append(order))
    loader = data.DataLoader(Names(mount), shuffle=True)
    for _ in range(20):
        next(iter(loader))
    assert len(orders) == 3


def test_off_a_mount_nothing_is_forked_sent_or_said(daemon, monkeypatch, caplog):
    aicache.install()
    monkeypatch.delattr(os, "fork")
    assert len(list(data.DataLoader(Names("/data"), sampler=Reseeding()))) == SAMPLES
    assert (daemon.requests, caplog.messages) == ([], [])


def test_an_iterators_collate_function_keeps_its_attributes(mount):
    def collate(samples):
        return collate.before + samples

    collate.before = []
    batches = iter(data.DataLoader(aicache.attach(Names(mount), str), collate_fn=collate))
    stand_in = batches._collate_fn
    assert stand_in is not collate
    assert (stand_in.__name__, stand_in.before, vars(stand_in)) == ("collate", [], {"before": []})
    stand_in.before = ["first"]
    assert next(batches) == ["first", "class/0"]
    del stand_in.before
    assert not hasattr(stand_in, "before")
