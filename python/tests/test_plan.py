import os
import random
import threading
from pathlib import Path

import pytest

import aicache
from aicache import _control, _feed


def test_every_form_of_entry_is_sent_relative_to_the_mount(daemon, monkeypatch):
    mount = daemon.mount("my data")
    (mount / "a").mkdir()
    monkeypatch.chdir(mount / "a")
    aicache.plan(
        [
            f"{mount}/a/1",
            f"{mount}/a/2",
            Path(mount, "top"),
            os.fsencode(mount) + b"/a/\xff",
            "3",
            "./4",
            "../b//5\n",
            (f"{mount}/big", 4096, 10),
            ("empty", 5, 0),
            ["6", ("7", 0, 1), "8"],
            None,
            "/1",
        ],
        ["9"],
    )
    first = ["a/1", "a/2", "top", "a/\udcff", "a/3", "a/4", "b/5\n", "/4096/10/big"]
    assert daemon.sent(mount) == [[*first, "a/6", "/0/1/a/7", "a/8"], ["a/9"]]


def test_one_path_is_not_taken_for_a_list_of_letters(daemon):
    mount = daemon.mount("data")
    aicache.plan(f"{mount}/shard.tar")
    assert daemon.sent(mount) == [["shard.tar"]]


def test_links_into_a_mount_are_resolved_once_a_directory(daemon, monkeypatch):
    mount = daemon.mount("data")
    (mount / "train/cats").mkdir(parents=True)
    (daemon.root / "link").symlink_to(mount / "train")
    (mount / "train/felines").symlink_to("cats")
    looked_at = []
    is_link = os.path.islink
    monkeypatch.setattr(os.path, "islink", lambda path: looked_at.append(path) or is_link(path))

    aicache.plan(f"{daemon.root}/link/felines/{n}" for n in range(500))

    assert daemon.sent(mount) == [[f"train/cats/{n}" for n in range(500)]]
    assert 0 < len(looked_at) < 50


def test_each_mount_gets_its_own_entries_and_position(daemon):
    one, two = daemon.mount("one"), daemon.mount("two")
    covered = daemon.mount("one/scratch", "tmpfs")
    paths = [f"{one}/a", f"{covered}/x", f"{one}/b", f"{two}/c", f"{one}2/y", f"{one}/d"]
    plan = aicache.plan(paths, [f"{two}/e"], name="train")
    assert daemon.sent(one) == [["a", "b", "d"]]
    assert daemon.sent(two) == [["c"], ["e"]]
    plan.position(4)
    daemon.reaches(2, 1)
    plan.position(10**9)
    daemon.reaches(3, 2)


def test_a_name_replaces_its_plan_and_no_other(daemon, wait_for):
    mount = daemon.mount("data")
    aicache.plan([f"{mount}/1"], name="train")
    validation = aicache.plan([f"{mount}/2"], name="validation")
    aicache.plan([f"{mount}/3"], name="train")
    wait_for(lambda: sorted(daemon.plans.copy().values()) == [[["2"]], [["3"]]])
    validation.forget()
    wait_for(lambda: list(daemon.plans.copy().values()) == [[["3"]]])


def test_the_beginning_of_a_long_order_is_sent_first_and_then_dropped(daemon, wait_for):
    mount = daemon.mount("data")
    names = [str(n) for n in range(100_000)]
    aicache.plan([f"{mount}/{name}" for name in names], name="train")
    assert daemon.sent(mount) == [names]
    assert daemon.requests[0][2] == [names[:8192]]
    wait_for(lambda: list(daemon.plans.copy().values()) == [[names]])


def test_an_endless_order_is_cut_at_the_limit(daemon, monkeypatch):
    mount = daemon.mount("data")
    monkeypatch.setattr("aicache._listed.MAX_ENTRIES", 3)
    aicache.plan(iter(lambda: f"{mount}/a", None), [f"{mount}/b"])
    assert daemon.sent(mount) == [["a"] * 3]


def test_the_caller_does_not_wait_for_the_daemon(daemon, monkeypatch):
    mount = daemon.mount("data")
    answer = threading.Event()
    monkeypatch.setattr(_control, "request", lambda *a: answer.wait() and daemon.request(*a))
    aicache.plan([f"{mount}/1"], name="train").position(1)
    answer.set()
    daemon.reaches(1)


def test_off_a_mount_nothing_happens(daemon, caplog):
    paths = iter(["a", "b"])
    threads = threading.active_count()
    plan = aicache.plan(paths, name="train")
    plan.position(1)
    plan.forget()
    assert threading.active_count() == threads
    assert (list(paths), daemon.requests, caplog.messages) == (["a", "b"], [], [])


@pytest.mark.parametrize(
    "paths, cause",
    [(7, "not iterable"), ([7], "neither a path"), ([("a", -1, 2)], "negative offset")],
)
def test_bad_input_is_named_once_and_never_raised(daemon, caplog, paths, cause):
    daemon.mount("data")
    for _ in range(2):
        aicache.plan(paths)
        _feed.close_all()
    assert len(caplog.messages) == 1
    assert cause in caplog.messages[0]


def test_a_daemon_that_fails_is_mentioned_once(daemon, monkeypatch, caplog):
    mount = daemon.mount("data")

    def gone(*_):
        raise OSError(107, "Transport endpoint is not connected")

    monkeypatch.setattr(_control, "request", gone)
    for _ in range(2):
        aicache.plan([f"{mount}/1"])
        _feed.close_all()
    assert len(caplog.messages) == 1
    assert f"{mount} did not take a plan" in caplog.messages[0]


def test_the_random_module_is_left_alone(daemon):
    mount = daemon.mount("data")
    state = random.getstate()
    aicache.plan([f"{mount}/1"], name="train")
    daemon.sent(mount)
    assert random.getstate() == state
