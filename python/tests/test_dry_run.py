"""What dry runs foresee of datasets on a real mount, and what they leave alone."""

import ctypes
import functools
import json
import mmap
import multiprocessing
import os
import random
import select
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest

from aicache import _dry_run, _forked, _learned, _renaming, _seccomp

COUNT = 200
FILE_BYTES = 1000
RECORD_BYTES = 3 * mmap.PAGESIZE
KEYS = random.Random(1).sample(range(COUNT), COUNT)
libc = ctypes.CDLL(None)


class Samples:
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(index)


def foresee(dataset, learner=None, keys=KEYS):
    session = _learned.Session(learner or _learned.Learner())
    locate = session.locator(dataset if isinstance(dataset, Samples) else Samples(dataset))
    session.start()
    try:
        return locate(keys)
    finally:
        session.close()


def in_python(path):
    with open(path, "rb") as file:
        return file.read()


def in_c(path):
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY)
    if descriptor < 0:
        raise RuntimeError("cannot open")
    try:
        return os.read(descriptor, FILE_BYTES)
    finally:
        os.close(descriptor)


def mapped(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        return view[:]


@pytest.fixture
def mount(mount_of):
    names = {
        "image": lambda n: f"images/{n % 7}/img_{n}.jpg",
        "label": lambda n: f"labels/{n % 7}/{n}_gt.txt",
        "mask": lambda n: f"masks/{n * 37 % COUNT + 500}.png",
    }
    files = {
        name(n): json.dumps(n).encode().ljust(FILE_BYTES)
        for name in names.values()
        for n in range(COUNT)
    }
    files["records.bin"] = b"\1" * (COUNT * RECORD_BYTES)
    files["records.idx"] = bytes(KEYS)
    mount = mount_of(files)
    for kind, name in names.items():
        setattr(mount, kind, [f"{mount.root}/{name(n)}" for n in range(COUNT)])
    mount.images = [mount.image[key] for key in KEYS]
    mount.records = f"{mount.root}/records.bin"
    return mount


@pytest.mark.parametrize("read", [in_python, in_c, mapped])
@pytest.mark.parametrize("kinds", ["image", "image label", "image mask", "mask image label"])
def test_whole_files_are_foreseen_and_only_the_first_few_are_read(mount, read, kinds):
    columns = [getattr(mount, kind) for kind in kinds.split()]
    found = foresee(lambda n: [json.loads(read(column[n])) for column in columns])
    expected = [[column[key] for column in columns] for key in KEYS]
    assert found == [paths if len(paths) > 1 else paths[0] for paths in expected]
    assert mount.stats()["source"]["fetched_bytes"] == 4 * len(columns) * FILE_BYTES


def test_a_varying_number_of_files_is_foreseen(mount):
    def frames(n):
        return [mount.mask[(n + frame) % COUNT] for frame in range(2 + n % 3)]

    assert foresee(lambda n: [in_c(path) for path in frames(n)]) == [frames(key) for key in KEYS]


def test_a_file_named_by_another_files_contents_is_left_out(mount):
    found = foresee(lambda n: in_python(mount.mask[json.loads(in_python(mount.image[n]))]))
    assert found == mount.images


@pytest.mark.parametrize("directory", ["..", ".", "images/3"])
def test_relative_paths_and_path_objects_are_foreseen(mount, monkeypatch, directory):
    monkeypatch.chdir(mount.root / directory)
    found = foresee(lambda n: Path(os.path.relpath(mount.image[n])).read_bytes())
    assert found == [os.path.relpath(path) for path in mount.images]
    monkeypatch.undo()


@pytest.mark.parametrize("own_first", [True, False])
def test_a_random_second_sample_is_left_out_and_the_jobs_draws_are_kept(mount, own_first):
    def mixed(n):
        other = random.choice([path for path in mount.image if path != mount.image[n]])
        return [in_python(path) for path in [mount.image[n], other][:: 1 if own_first else -1]]

    state = random.getstate()
    assert foresee(mixed) == mount.images
    assert random.getstate() == state


@pytest.mark.parametrize("read", [in_python, in_c])
def test_a_dataset_that_catches_everything_and_tries_again_is_foreseen(mount, read):
    def stubborn(n):
        while True:
            try:
                return read(mount.image[n])
            except BaseException:
                time.sleep(1)
                n = random.randrange(COUNT)

    assert foresee(stubborn) == mount.images


@pytest.mark.parametrize("how", ["pread", "seek", "reopen", "map", "remap"])
def test_ranges_are_foreseen_and_never_become_the_whole_file(mount, how):
    def reopen(at):
        with open(mount.records, "rb", buffering=0) as file:
            file.seek(at)
            return file.read(RECORD_BYTES)

    def remap(at):
        with open(mount.records, "rb") as file:
            return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[at : at + RECORD_BYTES]

    with open(mount.records, "rb", buffering=0) as file:
        view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        read = {
            "pread": lambda at: os.pread(file.fileno(), RECORD_BYTES, at),
            "seek": lambda at: (file.seek(at), file.read(RECORD_BYTES)),
            "reopen": reopen,
            "map": lambda at: view[at : at + RECORD_BYTES],
            "remap": remap,
        }[how]
        file.seek(77)
        found = foresee(lambda n: read(n * RECORD_BYTES))
        assert (file.tell(), view[0]) == (77, 1)
        view.close()
    assert found == [[(mount.records, key * RECORD_BYTES, RECORD_BYTES)] for key in KEYS]


@pytest.mark.parametrize(("size", "is_whole"), [(128 << 10, True), ((128 << 10) + 1, False)])
def test_a_header_stands_for_its_file_only_if_that_is_one_block(mount_of, size, is_whole):
    keys = list(range(8))
    root = mount_of({f"{n}.bin": bytes(size) for n in keys}).root
    paths = [f"{root}/{n}.bin" for n in keys]
    found = foresee(lambda n: in_c(paths[n]), keys=keys)
    assert found == [path if is_whole else [(path, 0, FILE_BYTES)] for path in paths]


def test_a_small_index_is_really_read_to_find_the_ranges(mount):
    with open(mount.root / "records.idx", "rb") as file, open(mount.records, "rb") as records:
        index = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        found = foresee(lambda n: os.pread(records.fileno(), 9000, index[n] * RECORD_BYTES))
        index.close()
    assert found == [[(mount.records, KEYS[key] * RECORD_BYTES, 9000)] for key in KEYS]


def test_a_record_whose_length_is_in_its_header_is_not_guessed(mount, caplog):
    def load(n):
        length = os.pread(records.fileno(), 1, n * RECORD_BYTES)[0] * 9000
        return os.pread(records.fileno(), length, n * RECORD_BYTES + 1)

    with open(mount.records, "rb") as records:
        assert foresee(load) == [None] * COUNT
    assert "depends on the data" in caplog.text


@pytest.mark.parametrize("layout", ["tree", "table", "table and caption", "headers"])
def test_an_index_within_a_map_is_read_unless_each_sample_needs_its_own_part(
    mount_of, monkeypatch, caplog, layout
):
    monkeypatch.setattr(_dry_run, "_FREE_SHORT_READS", 16)
    page, slot_bytes = mmap.PAGESIZE, 8 * mmap.PAGESIZE
    # Each slot has a node's or a header's page, a caption's, and a record of three pages.
    records = [((n * 7 % COUNT) * slot_bytes + 4 * page, 3 * page) for n in range(COUNT)]
    contents = bytearray(b"\1" * (COUNT * slot_bytes))

    def entry_at(n):
        node = n if layout == "headers" else KEYS.index(n) % 8
        return node * slot_bytes + 64 + 16 * n

    for n, record in enumerate(records):
        struct.pack_into("QQ", contents, entry_at(n), *record)
    root = bytes(page * 2) + struct.pack(f"{COUNT}Q", *map(entry_at, range(COUNT)))
    path = f"{mount_of({'store': bytes(contents) + root}).root}/store"

    def load(n):
        at = entry_at(n)
        if layout == "tree":
            (at,) = struct.unpack_from("Q", view, len(contents) + 2 * page + 8 * n)
        if layout == "table and caption":
            assert view[n * slot_bytes + 2 * page] >= 0
        offset, length = struct.unpack_from("QQ", view, at)
        return view[offset : offset + length]

    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as view:
        found = foresee(load)
    if layout == "headers":
        assert found == [None] * COUNT
        assert "depends on the data" in caplog.text
    else:
        captions = [[(path, n * slot_bytes + 2 * page, page)] for n in range(COUNT)]
        expected = [captions[n] * ("caption" in layout) + [(path, *records[n])] for n in KEYS]
        assert found == expected


def test_a_dataset_that_keeps_its_samples_is_foreseen_beyond_those_that_were_loaded(mount):
    found = foresee(functools.lru_cache(lambda n: in_c(mount.image[n]) + in_c(mount.label[n])))
    assert found == [[]] * 4 + [[mount.image[key], mount.label[key]] for key in KEYS[4:]]


@pytest.mark.parametrize("samples_a_node", [50, 1])
def test_an_index_within_a_file_is_read_unless_each_sample_needs_its_own_part(
    mount, monkeypatch, samples_a_node
):
    monkeypatch.setattr(_dry_run, "_FREE_SHORT_READS", 8)

    @functools.cache
    def node(number):
        return os.pread(records.fileno(), 1, number * RECORD_BYTES)[0]

    @functools.cache
    def load(n):
        return os.pread(records.fileno(), 9000, n * RECORD_BYTES + 99 * node(n // samples_a_node))

    with open(mount.records, "rb") as records:
        found = foresee(load)
    expected = [[(mount.records, key * RECORD_BYTES + 99, 9000)] for key in KEYS[4:]]
    assert found[4:] == (expected if samples_a_node > 1 else [None] * len(expected))


def test_a_second_dataset_is_studied_with_the_true_contents_of_its_map(mount):
    with open(mount.records, "rb") as file:
        view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    session = _learned.Session(_learned.Learner())
    slices = session.locator(Samples(lambda n: view[n * RECORD_BYTES]))
    looked_up = session.locator(Samples(lambda n: view[n * RECORD_BYTES * view[-1]]))
    session.start()
    with closing(session), view:
        expected = [[(mount.records, key * RECORD_BYTES, mmap.PAGESIZE)] for key in KEYS]
        assert slices(KEYS) == expected
        assert looked_up(KEYS) == expected


def test_a_dataset_whose_first_samples_the_job_has_already_copied_is_foreseen(mount, tmp_path):
    def copying(n):
        copy = tmp_path / f"{n}.copy"
        if not copy.exists():
            copy.write_bytes(in_python(mount.image[n]))
        return copy.read_bytes()

    for key in KEYS[:4]:
        copying(key)
    assert foresee(copying) == [[]] * 4 + mount.images[4:]


def test_a_store_that_is_opened_late_is_foreseen_in_every_epoch_whatever_its_keys(mount):
    table = functools.cache(lambda: in_python(mount.root / "records.idx"))
    dataset = Samples(lambda key: in_python(mount.image[table()[int(key)]]))
    learner = _learned.Learner()
    for _ in range(2):
        found = foresee(dataset, learner, list(map(str, KEYS)))
        assert found == [mount.image[KEYS[key]] for key in KEYS]


def test_a_dataset_that_loads_only_batches_is_foreseen(mount):
    class Batches(Samples):
        __getitem__ = None

        def __getitems__(self, keys):
            return list(map(self.load, keys))

    assert foresee(Batches(lambda n: in_python(mount.image[n]))) == mount.images


def test_a_dataset_that_reads_on_threads_of_its_own_is_foreseen(mount):
    def load(n):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(in_c, mount.image[n]).result()

    assert foresee(load) == mount.images


def test_dry_runs_that_pile_up_memory_are_given_up(mount, monkeypatch, caplog):
    monkeypatch.setattr(_dry_run, "_MAX_GROWTH_BYTES", 1 << 20)
    monkeypatch.setattr(_learned, "_KEYS_A_REQUEST", 10)
    kept = []

    def keeping(n):
        kept.append(mmap.mmap(-1, 200 << 10, mmap.MAP_PRIVATE))
        kept[-1].write(bytes(200 << 10))
        return in_python(mount.image[n])

    assert foresee(keeping) == [None] * COUNT
    assert "a dry run takes too much memory" in caplog.text


def test_no_file_is_changed_from_python_or_from_c(mount, tmp_path):
    kept = tmp_path / "kept"
    kept.mkdir()
    (kept / "old").write_text("old")
    old = os.fsencode(kept / "old")

    def caching(n):
        (kept / "directory").mkdir()
        (kept / str(n)).write_bytes(b"cached")
        descriptor = libc.open(old, os.O_WRONLY | os.O_TRUNC)
        libc.write(descriptor, b"new", 3)
        libc.close(descriptor)
        libc.truncate(old, 0)
        libc.rename(old, old + b"er")
        libc.unlink(old)
        os.write(log.fileno(), b"noise")
        return in_python(mount.image[n])

    with open(kept / "old", "ab") as log:
        assert foresee(caching) == mount.images
    assert [(path.name, path.read_text()) for path in kept.iterdir()] == [("old", "old")]


def test_no_socket_pipe_or_program_is_reached(mount, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    fifo = os.open(tmp_path / "fifo", os.O_RDWR | os.O_NONBLOCK)
    os.write(fifo, b"for the job")
    ours, theirs = socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as server, ours, theirs:
        address = server.getsockname()
        effects = [
            lambda: socket.create_connection(address),
            lambda: ours.send(b"noise"),
            lambda: os.read(fifo, 3),
            lambda: os.read(os.open(tmp_path / "fifo", os.O_RDONLY), 3),
            lambda: libc.system(os.fsencode(f"touch {tmp_path}/ran")),
        ]

        def chatty(n):
            for effect in effects:
                with suppress(OSError):
                    effect()
            return in_python(mount.image[n])

        assert foresee(chatty) == mount.images
        assert select.select([server, theirs], [], [], 0)[0] == []
    assert os.read(fifo, 100) == b"for the job"
    os.close(fifo)
    assert not (tmp_path / "ran").exists()


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda: threading.Event().wait(), "a dry run crashes, hangs"),
        (spin, "a dry run crashes, hangs"),
        (lambda: ctypes.string_at(8), "a dry run crashes, hangs"),
        (os.abort, "a dry run crashes, hangs"),
        (lambda: os._exit(3), "a dry run crashes, hangs"),
        (lambda: 1 // 0, "a dry run fails with ZeroDivisionError"),
        (lambda: subprocess.call(["true"]), "a dry run fails with PermissionError"),
        (lambda: sum(range(1_000_000)), "a dry run takes too long"),
    ],
)
def test_a_dataset_that_cannot_be_run_gets_one_line(mount, monkeypatch, caplog, trouble, reason):
    monkeypatch.setattr(_forked, "_PATIENCE_SECONDS", 3)
    monkeypatch.setattr(_dry_run, "_RUNAWAY_SECONDS", 1)
    dataset, learner = Samples(lambda n: (trouble(), in_python(mount.image[n]))), _learned.Learner()
    assert foresee(dataset, learner) == [None] * COUNT
    monkeypatch.delattr(os, "fork")
    assert foresee(dataset, learner) == [None] * COUNT
    monkeypatch.undo()
    (line,) = caplog.messages
    assert line.startswith(f"aicache: reading Samples without a plan: {reason}")


def test_a_lock_that_a_stopped_sample_left_held_is_seen_before_any_deadline(
    mount, monkeypatch, caplog
):
    monkeypatch.setattr(_forked, "_PATIENCE_SECONDS", 3600)
    monkeypatch.setattr(_learned, "_MAX_SILENT_SECONDS", 3600)
    lock = threading.Lock()

    def careless(n):
        lock.acquire()
        in_python(mount.image[n])
        lock.release()

    assert foresee(careless) == [None] * COUNT
    assert "a dry run crashes, hangs" in caplog.text


def test_a_dataset_with_no_length_is_foreseen(mount):
    class Unsized(Samples):
        def __len__(self):
            raise NotImplementedError

    assert foresee(Unsized(lambda n: in_python(mount.image[n]))) == mount.images


def test_a_hang_is_given_up_even_if_each_epoch_ends_first(mount, monkeypatch, caplog):
    monkeypatch.setattr(_learned, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(_learned, "_MAX_SILENT_SECONDS", 0.25)
    dataset, learner = Samples(lambda n: threading.Event().wait()), _learned.Learner()
    for epoch in range(3):
        session = _learned.Session(learner)
        locate = session.locator(dataset)
        session.start()
        session.interrupt()
        with pytest.raises(InterruptedError) if epoch < 2 else nullcontext():
            locate(KEYS)
        session.close()
    assert "reading Samples without a plan: a dry run crashes, hangs" in caplog.text


def test_shared_memory_is_not_written(mount, caplog):
    loads = multiprocessing.RawValue("i", 0)

    def counting(n):
        loads.value += 1
        return in_python(mount.image[n])

    assert foresee(counting) == [None] * COUNT
    assert loads.value == 0
    assert "writes shared memory" in caplog.text


def test_without_seccomp_no_sample_is_run(mount, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(_seccomp, "_MODE_FILTER", 99)  # which the kernel refuses
    assert foresee(lambda n: (tmp_path / "ran").touch()) == [None] * COUNT
    assert not (tmp_path / "ran").exists()
    assert "a dry run needs seccomp" in caplog.text


def test_answers_are_remembered_and_a_dataset_that_changes_is_learned_again(mount, monkeypatch):
    paths = list(mount.image)
    steady, learner = Samples(lambda n: in_python(mount.image[n])), _learned.Learner()
    changing = Samples(lambda n: in_python(paths[n]))
    for _ in range(3):
        assert foresee(changing, learner) == [paths[key] for key in KEYS]
        random.shuffle(paths)
    for _ in range(2):
        assert foresee(steady, learner) == mount.images
    with monkeypatch.context() as patch:
        patch.delattr(os, "fork")
        assert foresee(steady, learner) == mount.images


def test_a_dataset_that_opens_its_table_late_is_not_taken_for_one_that_changes(mount, monkeypatch):
    table = functools.cache(lambda: in_python(mount.root / "records.idx"))
    dataset, learner = Samples(lambda n: in_python(mount.image[table()[n]])), _learned.Learner()
    for epoch in range(3):
        with monkeypatch.context() as patch:
            if epoch == 2:
                patch.delattr(os, "fork")
            assert foresee(dataset, learner) == [mount.image[KEYS[key]] for key in KEYS]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/d/images/{0}/{1}.jpg", "/d/labels/{0}/{1}.txt"),
        ("/d/{0}/rgb/{1}.jpg", "/d/{0}/depth/{1}.png"),
        ("left/{0}/{0}_{1}_left8.png", "fine/{0}/{0}_{1}_fine_ids.png"),
        ("/d/img_{1}.jpg", "/d/{1}_gt.txt"),
        ("{1}.wav", "{1}.wav.json"),
        ("/d/{0}/{1}", "/d/{0}/masks/{1}"),
        ("/d/{1}.jpg", "/d/classes.json"),
    ],
)
def test_a_renaming_carries_over_to_other_samples(first, second):
    pairs = [(first.format(*s), second.format(*s)) for s in [("a", 1), ("b", 22), ("cd", 303)]]
    renaming = _renaming.find(pairs[:2])
    assert (renaming and renaming.apply(pairs[2][0])) == (pairs[2][1] if "{" in second else None)
