import multiprocessing
import os
import subprocess
import threading

import pytest

from aicache import _forked


def drain(produce):
    stream = _forked.Stream(produce)
    try:
        return list(stream)
    finally:
        stream.close()


def test_a_live_iterator_is_read_without_being_advanced():
    numbers = iter(range(1000))
    next(numbers)
    assert drain(lambda: numbers) == list(range(1, 1000))
    assert next(numbers) == 1


def test_a_list_that_is_reused_is_seen_as_it_was_yielded():
    def batches():
        batch = []
        for number in range(3):
            batch[:] = [number]
            yield batch

    assert drain(batches) == [[0], [1], [2]]


def test_the_jobs_descriptors_are_out_of_reach(tmp_path, capfd):
    with open(tmp_path / "log", "wb", buffering=0) as log:
        assert drain(lambda: [print("noise"), log.write(b"noise")]) == [None, 5]
    assert (tmp_path / "log").read_bytes() == b""
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "effect",
    [lambda path: path.write_text("new"), os.remove, lambda path: subprocess.call(["rm", path])],
)
def test_the_jobs_files_are_out_of_reach(tmp_path, effect):
    path = tmp_path / "state"
    path.write_text("old")
    with pytest.raises(_forked.Failed, match="effect outside"):
        drain(lambda: [effect(path)])
    assert path.read_text() == "old"


def test_shared_memory_is_out_of_reach():
    epoch = multiprocessing.RawValue("i", 3)
    assert drain(lambda: [epoch.value]) == [3]
    with pytest.raises(_forked.Failed):
        drain(lambda: [setattr(epoch, "value", 4)])
    assert epoch.value == 3


def test_a_fork_that_is_stuck_ends_by_itself(monkeypatch):
    monkeypatch.setattr(_forked, "_PATIENCE_SECONDS", 1)
    with pytest.raises(_forked.Failed, match="it waits"):
        drain(lambda: [threading.Event().wait()])
