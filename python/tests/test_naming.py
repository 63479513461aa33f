"""The names under which datasets are recorded."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from aicache import _naming

COUNT = 3


class Dataset:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def identify(point="/mnt/data", **attributes):
    return _naming.identify(Dataset(**attributes), COUNT, [point])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train", "validation"),
        (Path("/mnt/data/a.zip"), Path("/mnt/data/b.zip")),
        (SimpleNamespace(filename="/mnt/data/a.zip"), SimpleNamespace(filename="/mnt/data/b.zip")),
        ([("a.jpg", 0)] * COUNT, [("b.jpg", 0)] * COUNT),
    ],
)
def test_splits_of_one_length_differ(first, second):
    assert identify(it=first) == identify(it=first)
    assert identify(it=first).name != identify(it=second).name


def test_ranks_and_runs_agree_wherever_the_mount_is():
    first = identify("/a", root="/a/x", rank=0, device="cuda:0", log="/logs/train-1/0")
    second = identify("/b", root="/b/x", rank=1, device="cuda:1", log="/logs/train-2/1")
    assert (first.name, first.points, second.points) == (second.name, {"/a"}, {"/b"})


def test_datasets_that_look_alike_differ_and_keep_their_names():
    first, second = Dataset(), Dataset()
    names = [_naming.identify(it, COUNT, []).name for it in (first, second)]
    first.opened = "train"
    assert _naming.identify(first, COUNT, []).name == names[0] != names[1]
