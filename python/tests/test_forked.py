import ctypes
import errno
import multiprocessing
import os
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from aicache import _forked, _seccomp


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


def test_c_code_reads_the_jobs_files_and_cannot_change_them(tmp_path):
    path, libc = tmp_path / "state", ctypes.CDLL(None, use_errno=True)
    path.write_text("old")

    def produce():
        for name, flags in [(path, os.O_WRONLY | os.O_TRUNC), (tmp_path / "new", os.O_CREAT)]:
            yield libc.open(os.fsencode(name), flags, 0o600), ctypes.get_errno()
        libc.unlink(os.fsencode(path))
        yield path.read_text()

    assert drain(produce) == [(-1, errno.EACCES), (-1, errno.EACCES), "old"]
    assert [(it.name, it.read_text()) for it in tmp_path.iterdir()] == [("state", "old")]


def test_without_seccomp_a_stream_runs_and_python_still_refuses_writes(monkeypatch, tmp_path):
    monkeypatch.setattr(_seccomp, "_MODE_FILTER", 99)  # which the kernel refuses
    assert drain(lambda: range(3)) == [0, 1, 2]
    with pytest.raises(_forked.Failed, match="effect outside"):
        drain(lambda: [(tmp_path / "new").touch()])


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


def test_forks_leave_most_descriptors_to_the_job(monkeypatch):
    monkeypatch.setattr(_forked, "_open_forks", set())
    monkeypatch.setattr(_forked.resource, "getrlimit", lambda _: (32, 32))
    first, second = _forked.Stream(list), _forked.Stream(list)
    with closing(first), closing(second), pytest.raises(OSError, match="too many loaders"):
        _forked.Stream(list)
    assert drain(lambda: [1]) == [1]


JOB_WITH_A_HOOK = """
import os, sys, threading, warnings
import aicache

ran = []
os.register_at_fork(after_in_child=lambda: ran.append(1) or open(sys.argv[1], "w").close())
threading.Thread(target=threading.Event().wait, daemon=True).start()
from aicache import _forked, _learned

warnings.simplefilter("always")
filters = list(warnings.filters)
stream = _forked.Stream(lambda: ran)
assert list(stream) == [1]
stream.close()
session = _learned.Session(_learned.Learner())
locate = session.locator([0])
session.start()
locate([0])
session.close()
assert warnings.filters == filters
"""


def test_the_jobs_hooks_run_confined_and_no_warning_reaches_it(tmp_path):
    job = [sys.executable, "-c", JOB_WITH_A_HOOK, tmp_path / "written"]
    done = subprocess.run(
        job, cwd=Path(_forked.__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "DeprecationWarning" not in done.stderr
    assert "its samples read nothing from a mount" in done.stderr
    assert list(tmp_path.iterdir()) == []
