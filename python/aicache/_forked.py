"""Runs a generator in a fork of this process that cannot change the job, and streams its items.

The fork has its own copy of every object and random state. What a fork would still share is cut
off first: descriptors, shared memory, signal handlers, and Python's ways to write files, open
sockets and start programs. Code that needs one of those fails there, and nowhere else.
"""

from __future__ import annotations

import ctypes
import gc
import io
import mmap
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any, Callable, Iterator, NoReturn

# The fork is stuck, perhaps on a thread that did not come with it, if a message takes this long.
_PATIENCE_SECONDS = 60
_ITEMS_A_MESSAGE = 32
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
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
_libc = ctypes.CDLL(None)


class Failed(Exception):
    """The generator did not run to its end."""


class Stream:
    """The items of `produce()`, which starts at once. `close` must follow."""

    def __init__(self, produce: Callable[[], Iterator[Any]]) -> None:
        reading, writing = os.pipe()
        # Unbuffered, since a buffer's lock would be inherited, held, by every later fork.
        self._pipe = io.FileIO(reading)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._pid = os.fork()
            if self._pid == 0:
                _serve(produce, writing)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(writing)

    def __iter__(self) -> Iterator[Any]:
        while True:
            message = pickle.loads(self._read(int.from_bytes(self._read(8), "little")))
            if message is None:
                return
            if isinstance(message, str):
                raise Failed(f"the sampler cannot be run ahead: {message}")
            for item in message:
                yield item if item is None else pickle.loads(item)

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            part = self._pipe.read(length - len(data))
            if not part:
                raise Failed("the sampler cannot be run ahead: it waits, or writes shared memory")
            data += part
        return data

    def interrupt(self) -> None:
        """Ends the fork, and so any wait for its next item. Any thread may call it."""
        pid = self._pid
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        self.interrupt()
        pid, self._pid = self._pid, 0
        self._pipe.close()
        if pid:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _serve(produce: Callable[[], Iterator[Any]], pipe: int) -> NoReturn:
    try:
        _seal(pipe)
        with open(pipe, "wb") as output:
            sys.addaudithook(_refuse_side_effects)

            def send(message: Any) -> None:
                signal.alarm(0)
                data = pickle.dumps(message)
                output.write(len(data).to_bytes(8, "little") + data)
                output.flush()
                signal.alarm(_PATIENCE_SECONDS)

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
    finally:
        os._exit(0)


def _seal(pipe: int) -> None:
    gc.disable()  # a finalizer might remove the job's files
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PATIENCE_SECONDS)
    _libc.signal(signal.SIGSEGV, _libc._exit)  # leaves no core dump
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM, signal.SIGSEGV])
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (pipe, null):
            os.dup2(null, descriptor)
    # The job's own streams may be locked by a thread that did not come with the fork.
    sys.stdout = sys.stderr = io.TextIOWrapper(io.FileIO(null, "w"), errors="replace")
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split()[:2] for line in maps]
    for span, access in regions:
        if access.startswith(b"rw") and access.endswith(b"s"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.PROT_READ)


def _refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _FORBIDDEN or (event == "open" and arguments[2] & _WRITING):
        raise PermissionError(f"it has an effect outside its process ({event})")
