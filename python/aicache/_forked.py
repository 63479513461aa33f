"""Runs code in a fork of this process that cannot change the job.

The fork has its own copy of every object and random state. What a fork would still share is cut
off first: descriptors, shared memory and signal handlers. Code that needs one of those fails
there, and nowhere else.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import gc
import io
import mmap
import os
import pickle
import re
import resource
import select
import signal
import stat
import sys
import threading
import time
import warnings
from contextlib import suppress
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from . import _hook, _seccomp
from ._seccomp import WRITING

# The fork is stuck, perhaps on a thread that did not come with it, if a message takes this long.
_PATIENCE_SECONDS = 60
_NUDGES_IN_A_DEADLOCK = 10
_IDLE_CPU_SECONDS = 0.001
_ITEMS_A_MESSAGE = 32
_PIPE_BYTES = 65536
# A fork holds two descriptors, so all of them take at most an eighth of those that the job may have.
_ALLOWED_DESCRIPTORS_A_FORK = 16
_FORBIDDEN = frozenset(
    [
        "os.exec",
        "os.fork",
        "os.kill",
        "os.killpg",
        "os.link",
        "os.mkdir",
        "os.posix_spawn",
        "os.remove",
        "os.rename",
        "os.rmdir",
        "os.symlink",
        "os.system",
        "os.truncate",
        "socket.__new__",
        "subprocess.Popen",
    ]
)
_IGNORE_OUR_WARNINGS = ("ignore", None, DeprecationWarning, re.compile(re.escape(__name__)), 0)
_libc = ctypes.CDLL(None)
_open_forks: set[Fork] = set()


class Failed(Exception):
    """The fork did not finish its work."""


class Channel:
    """One end of a pair of pipes that carry pickled messages."""

    def __init__(self, reading: int, writing: int) -> None:
        # Plain descriptors, since a buffer's lock would be inherited, held, by every later fork.
        self.descriptors = reading, writing

    def send(self, message: Any) -> None:
        data = pickle.dumps(message)
        rest = memoryview(len(data).to_bytes(8, "little") + data)
        while rest:
            rest = rest[os.write(self.descriptors[1], rest) :]

    def has_message(self, within_seconds: float) -> bool:
        waiting = select.poll()
        waiting.register(self.descriptors[0], select.POLLIN)
        return bool(waiting.poll(within_seconds * 1000))

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(8), "little")))

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            part = os.read(self.descriptors[0], min(length - len(data), _PIPE_BYTES))
            if not part:
                raise EOFError
            data += part
        return data


class Fork:
    """Runs `confine` at once in a sealed fork, and then the function that it returns.

    The job's own hooks for a fork run between the two. `close` must follow.
    With `keeps_files`, the fork can read the files that the job has open, at offsets of its own.
    """

    def __init__(
        self, confine: Callable[[Channel], Callable[[], None]], keeps_files: bool = False
    ) -> None:
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(_open_forks) * _ALLOWED_DESCRIPTORS_A_FORK >= allowed:
            raise OSError(errno.EMFILE, "too many loaders are being planned at once")
        (from_fork, to_job), (from_job, to_fork) = os.pipe(), os.pipe()
        self.channel = Channel(from_fork, to_fork)
        self._descriptors = [from_fork, to_fork]
        self._pid = 0
        _open_forks.add(self)
        main: Callable[[], None]

        def begin() -> None:
            nonlocal main
            try:
                _seal((from_job, to_job), keeps_files)
                _restart_openmp()
                main = confine(Channel(from_job, to_job))
            except BaseException:
                os._exit(0)

        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = _fork(begin)
            if self._pid == 0:
                try:
                    main()
                finally:
                    os._exit(0)
        except OSError:
            self.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(to_job)
            os.close(from_job)

    def interrupt(self) -> None:
        """Ends the fork, and so any wait for its next item. Any thread may call it."""
        self._signal(signal.SIGKILL)

    def nudge(self) -> None:
        """Lets a silent fork that has called `end_on_deadlock` see whether it is stuck."""
        self._signal(signal.SIGURG)

    def _signal(self, number: int) -> None:
        pid = self._pid
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self) -> None:
        self.interrupt()
        pid, self._pid = self._pid, 0
        while self._descriptors:
            os.close(self._descriptors.pop())
        _open_forks.discard(self)
        if pid:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _fork(first: Callable[[], None]) -> int:
    """The fork calls `first` before the job's hooks. Python does not warn the job about threads."""
    # `catch_warnings` would undo other threads' changes, and have earlier warnings shown again.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OUR_WARNINGS)
    _hook.first_in_fork[threading.get_ident()] = first
    try:
        return os.fork()
    finally:
        _hook.first_in_fork.pop(threading.get_ident(), None)
        with suppress(ValueError):
            filters.remove(_IGNORE_OUR_WARNINGS)


class Stream(Fork):
    """The items of `produce()`, which is refused writes to files, sockets and new programs.

    Python refuses them with a reason, and seccomp, where there is any, refuses them to C code too.
    """

    def __init__(self, produce: Callable[[], Iterator[Any]]) -> None:
        def confine(channel: Channel) -> Callable[[], None]:
            with suppress(_seccomp.Unavailable):
                _seccomp.confine(channel.descriptors[0])
            sys.addaudithook(_refuse_side_effects)
            return lambda: _stream(produce, channel)

        super().__init__(confine)

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                message = self.channel.receive()
            except EOFError:
                message = "it waits, or writes shared memory"
            if message is None:
                return
            if isinstance(message, str):
                raise Failed(f"the sampler cannot be run ahead: {message}")
            for item in message:
                yield item if item is None else pickle.loads(item)


def _stream(produce: Callable[[], Iterator[Any]], channel: Channel) -> None:
    def send(message: Any) -> None:
        signal.alarm(0)
        channel.send(message)
        renew_deadline()

    try:
        items = []
        for item in produce():
            # Pickled now, because a sampler may empty its list and yield it again.
            items.append(item if item is None else pickle.dumps(item))
            if len(items) == _ITEMS_A_MESSAGE:
                send(items)
                items = []
        send(items)
        send(None)
    except Exception as error:
        send(f"{type(error).__name__}: {error}")


def renew_deadline() -> None:
    """Has the fork that calls it end, unless it calls again in time."""
    signal.alarm(_PATIENCE_SECONDS)


def end_on_deadlock() -> None:
    """Has the fork that calls it end once many nudges find its only thread in one wait.

    A wait for a lock lets a signal's handler run, while a wait for a file's data does not.
    """
    last, repeats, computed = None, 0, 0.0

    def nudged(_signal: int, frame: FrameType | None) -> None:
        nonlocal last, repeats, computed
        place, now = (frame, frame and frame.f_lasti), time.process_time()
        is_stuck = place == last and now - computed < _IDLE_CPU_SECONDS
        repeats = repeats + 1 if is_stuck and threading.active_count() == 1 else 0
        last, computed = place, now
        if repeats == _NUDGES_IN_A_DEADLOCK:
            os._exit(0)

    signal.signal(signal.SIGURG, nudged)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGURG])


class Region(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    access: str
    offset: int
    path: str


def regions(containing: Iterable[str]) -> list[Region]:
    """The maps of files or of shared memory whose lines have one of these texts."""
    with open("/proc/self/maps", "rb") as maps:
        every = os.fsdecode(maps.read()).split("\n")
    wanted = {line for text in containing for line in every if text in line}
    lines = [line.split(None, 5) for line in wanted]
    found = []
    for span, access, offset, _, _, path in (line for line in lines if len(line) == 6):
        start, _, end = span.partition("-")
        found.append(Region(int(start, 16), int(end, 16), access, int(offset, 16), path))
    return sorted(found)


def _seal(pipes: tuple[int, int], keeps_files: bool) -> None:
    gc.disable()  # a finalizer might remove the job's files
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    renew_deadline()
    _libc.signal(signal.SIGSEGV, _libc._exit)  # leaves no core dump
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM, signal.SIGSEGV])
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (*pipes, null) and not (keeps_files and _reopen(descriptor)):
            os.dup2(null, descriptor)
    # The job's own streams may be locked by a thread that did not come with the fork.
    sys.stdout = sys.stderr = io.TextIOWrapper(io.FileIO(null, "w"), errors="replace")
    for start, end, access, _, _ in regions([" rw-s ", " rwxs "]):
        if access.startswith("rw") and access.endswith("s"):
            _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)


def _restart_openmp() -> None:
    """Its threads do not survive a fork, and it would abort if it started under seccomp."""
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)
        sys.modules["torch"].get_num_threads()
        # LLVM's and Intel's runtimes make this file, and remove it only at an orderly exit.
        with suppress(OSError):
            os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}")


def _reopen(descriptor: int) -> bool:
    """Replaces a file that is open only for reading, so that its offset is no longer shared."""
    try:
        mode = os.fstat(descriptor).st_mode
        is_file = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
        if not is_file or fcntl.fcntl(descriptor, fcntl.F_GETFL) & WRITING:
            return False
        offset = os.lseek(descriptor, 0, os.SEEK_CUR)
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        os.dup2(own, descriptor)
        os.close(own)
        os.lseek(descriptor, offset, os.SEEK_SET)
    except OSError:
        return False
    return True


def _refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _FORBIDDEN or (event == "open" and arguments[2] & WRITING):
        raise PermissionError(f"it has an effect outside its process ({event})")
