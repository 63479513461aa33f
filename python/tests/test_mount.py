"""The client against a real mount of a directory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import aicache
from aicache import _control

NAMES = [f"class {n % 3}/{n:0100}" for n in range(400)]


@pytest.fixture
def mount(mount_of):
    mount = mount_of(dict.fromkeys(NAMES, bytes(1000)))
    mount.paths = [f"{mount.root}/{name}" for name in NAMES]
    return mount


def test_a_plan_of_many_frames_is_fetched_followed_replaced_and_forgotten(mount, wait_for):
    (mount.root.parent / "link").symlink_to(mount.root)
    linked = [f"{mount.root.parent}/link/{name}" for name in NAMES]
    plan = aicache.plan(linked, [(mount.paths[0], 10, 20)], name="train")
    wait_for(lambda: mount.plans("length", "epochs", "resolved", "missing") == [(400, 2, True, 0)])
    wait_for(lambda: mount.stats()["source"]["fetched_bytes"] == 400_000)
    plan.position(123)
    wait_for(lambda: mount.plans("position") == [(123,)])

    plan = aicache.plan([*mount.paths[:9], mount.root / "absent"], name="train")
    wait_for(lambda: mount.plans("length", "missing") == [(10, 1)])
    plan.forget()
    wait_for(lambda: not mount.plans())


def test_a_position_for_a_plan_that_is_not_held_is_refused(mount):
    with pytest.raises(_control.Refused):
        _control.request(str(mount.root), {"op": "position", "name": "lapsed", "position": 1})


JOB = """
import aicache, multiprocessing, sys
from aicache import _control

def rank():
    aicache.plan(sys.argv[2:], name="rank")
    while len(_control.request(sys.argv[1], {"op": "stats"})["plans"]) < 2: pass

aicache.plan(sys.argv[2:], name="parent")
while not _control.request(sys.argv[1], {"op": "stats"})["plans"]: pass
child = multiprocessing.get_context("fork").Process(target=rank)
child.start()
child.join()
print(*(plan["name"].split("-")[0] for plan in _control.request(sys.argv[1], {"op": "stats"})["plans"]))
aicache.plan(sys.argv[2:5])
"""


def test_each_process_drops_its_own_named_plans_at_exit_and_leaves_an_unnamed_one(mount):
    environment = {**os.environ, "PYTHONPATH": str(Path(aicache.__file__).parents[1])}
    command = [sys.executable, "-c", JOB, mount.root, *mount.paths]
    assert subprocess.check_output(command, env=environment, timeout=30) == b"parent\n"
    assert mount.plans("length") == [(3,)]
