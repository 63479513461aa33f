"""The client against a real mount of a directory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import aicache
from aicache import _control

NAMES = [f"class {n % 3}/{n:0100}" for n in range(400)]


class Mount:
    def __init__(self, binary, root):
        self.binary, self.root = binary, root
        self.paths = [f"{root}/{name}" for name in NAMES]

    def stats(self):
        return json.loads(subprocess.check_output([self.binary, "stats", self.root, "--json"]))

    def plans(self, *fields):
        return [tuple(plan[field] for field in fields) for plan in self.stats()["plans"]]


@pytest.fixture
def mount(binary, tmp_path):
    source, root = tmp_path / "source", tmp_path / "the mount"
    for name in NAMES:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(bytes(1000))
    sizes = ["--ram-size=32MiB", "--cache-size=0"]
    subprocess.check_call([binary, "mount", source, root, f"--cache-dir={tmp_path}/cache", *sizes])
    yield Mount(binary, root)
    subprocess.check_call([binary, "umount", root])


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
