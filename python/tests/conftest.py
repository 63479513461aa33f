"""Real mounts, and a recording daemon behind pretend ones to see exactly what the client sends."""

import gc
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from aicache import _control, _feed, _listed, _mounts, _notice

PATIENCE_SECONDS = 30


def _wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


@pytest.fixture
def wait_for():
    return _wait_for


class Recorder:
    def __init__(self, root):
        self.root = root
        self.table = root / "mountinfo"
        self.table.write_text("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
        self.requests = []  # (mount point, header, epochs of records)
        self.loaders = []  # (mount point, method, reason)
        self.plans = {}
        self.positions = {}

    def mount(self, name, filesystem="fuse.aicache"):
        point = self.root / name
        point.mkdir(parents=True, exist_ok=True)
        escaped = str(point).replace(" ", "\\040")
        with self.table.open("a") as table:
            table.write(f"2 1 0:9 / {escaped} ro shared:1 - {filesystem} source ro\n")
        return point

    def request(self, point, header, body=b""):
        if header["op"] == "loader":
            return self.loaders.append((point, header["method"], header["reason"]))
        if header["op"] in ("record", "recall"):
            return [None] * (len(body) // 8) if header["op"] == "recall" else None
        key = (point, header["name"])
        epochs = [e.split("\0") for e in os.fsdecode(bytes(body)).rstrip("\0").split("\0\0")]
        if header["op"] == "plan":
            self.plans[key], self.positions[key] = epochs, 0
        elif key not in self.plans:
            raise _control.Refused("no such plan")
        elif header["op"] == "position":
            self.positions[key] = header["position"]
        else:
            del self.plans[key], self.positions[key]
        self.requests.append((point, header, epochs))

    def sent(self, point, count=1):
        """Waits for `count` whole plans on a mount, and returns the epochs of the last of them."""

        def whole():
            plans = [
                epochs
                for at, header, epochs in list(self.requests)
                if at == str(point)
                and header["op"] == "plan"
                and not str(header["name"]).endswith("-start")
            ]
            return plans[count - 1 :]

        return _wait_for(whole)[0]

    def reaches(self, *positions):
        _wait_for(lambda: sorted(self.positions.copy().values()) == sorted(positions))


@pytest.fixture(autouse=True)
def fresh_client(monkeypatch):
    monkeypatch.setattr(_notice, "_said", set())
    monkeypatch.setattr(_listed, "_named", {})
    monkeypatch.setattr(_mounts, "_ANSWER_SECONDS", PATIENCE_SECONDS)
    yield
    _feed.close_all()


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    recorder = Recorder(tmp_path.resolve())
    monkeypatch.setattr(_mounts, "_MOUNT_TABLE", str(recorder.table))
    monkeypatch.setattr(_control, "request", recorder.request)
    return recorder


@pytest.fixture(scope="session")
def binary():
    """The aicache program: $AICACHE, or the one that `cargo build` makes."""
    built = Path(__file__).resolve().parents[2] / "target/debug/aicache"
    found = shutil.which(os.environ.get("AICACHE", str(built)))
    assert found, "run `cargo build`, or set AICACHE to the program"
    return os.path.abspath(found)


class Mount:
    def __init__(self, binary, source, root):
        self.binary, self.source, self.root = binary, source, root

    def stats(self):
        return json.loads(subprocess.check_output([self.binary, "stats", self.root, "--json"]))

    def plans(self, *fields):
        return [tuple(plan[field] for field in fields) for plan in self.stats()["plans"]]

    def loaders(self):
        return [(loader["method"], loader["reason"]) for loader in self.stats()["loaders"]]


@pytest.fixture
def mount_of(binary, tmp_path):
    """Writes files, given as contents by name, to a directory and really mounts it."""
    source, root = tmp_path / "source", tmp_path / "the mount"

    def mount_of(files):
        for name, contents in files.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(contents)
        flags = [f"--cache-dir={tmp_path}/cache", "--ram-size=32MiB", "--cache-size=0"]
        subprocess.check_call([binary, "mount", source, root, *flags])
        return Mount(binary, source, root)

    yield mount_of
    gc.collect()  # a test's dataset may still hold a file of the mount
    if os.path.ismount(root):
        subprocess.check_call([binary, "umount", root])


@pytest.fixture
def plans(monkeypatch):
    """The first epoch of each plan that the real daemon has taken."""
    taken, request = [], _control.request

    def recording(point, header, body=b""):
        value = request(point, header, body)
        if header["op"] == "plan" and not header["name"].endswith("-start"):
            taken.append(bytes(body).decode().split("\0\0")[0].split("\0"))
        return value

    monkeypatch.setattr(_control, "request", recording)
    return taken
