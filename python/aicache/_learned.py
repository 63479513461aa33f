"""Locates the samples of datasets that the client does not know, by asking a fork for dry runs.

A loader's `Learner` remembers the answers, so an index is usually run only once. Each order has a
`Session`, whose fork is made on the job's thread and then questioned from the feed's thread.
"""

from __future__ import annotations

import gc
import marshal
import signal
import struct
import time
import weakref
from array import array
from contextlib import suppress
from typing import Any, Callable, Sequence

from . import _dry_run, _forked, _notice, _seccomp, _touches
from ._datasets import Locator, size_of
from ._records import Entry

_MAX_REMEMBERED_BYTES = 256 << 20
_MAX_REMEMBERED_INDICES = 16_000_000
_CHECKED_INDICES = 16
_FIRST_CHECKS = 2
_SESSIONS_BETWEEN_CHECKS = 8
# This version of `marshal` has no references, so packed entries can be joined into one list.
_MARSHAL_VERSION = 2
_LIST = struct.Struct("<cI")
_IDLE_SECONDS = 600
_GRACE_SECONDS = 1
_MAX_SILENT_SECONDS = 60
_POLL_SECONDS = 0.1
_KEYS_A_REQUEST = 512
_STUDY, _WARM, _FORESEE = "study", "warm", "foresee"
_CURE = "aicache.attach can name its files"
_CURE_WITH_RECORDING = f"samples are planned once they have been read, or {_CURE}"


class Memory:
    """What is known of one dataset. Entries are packed, since there may be millions."""

    def __init__(self, dataset: Any) -> None:
        self.name = type(dataset).__name__
        self.size = size_of(dataset) or 0
        self.failure: _dry_run.Unforeseeable | None = None
        self.sessions = 0
        self.has_changed = False
        self.recipe: _dry_run.Recipe | None = None
        self.forget_entries()

    def forget_entries(self) -> None:
        self._count = 0
        self._packed = bytearray(marshal.dumps(None))
        # Where the entry of each index lies in `_packed`. At first that is the None.
        self._starts, self._ends = array("I"), array("I")

    @property
    def is_due(self) -> bool:
        """A dataset may change between epochs, so even a known one is checked now and then."""
        return self.sessions <= _FIRST_CHECKS or self.sessions % _SESSIONS_BETWEEN_CHECKS == 0

    @property
    def is_complete(self) -> bool:
        return 0 < self.size == self._count and not self.has_changed

    @property
    def needs_fork(self) -> bool:
        return self.failure is None and (self.is_due or not self.is_complete)

    @property
    def unforeseen(self) -> Sequence[Any]:
        """Some places that samples were seen to read, and that dry runs do not name."""
        if self.failure is not None:
            return self.failure.places
        return () if self.recipe is None else self.recipe.unforeseen

    @property
    def needs_recording(self) -> bool:
        if self.failure is not None:
            return self.failure.can_be_recorded
        return self.recipe is None or bool(self.recipe.unforeseen)

    def recall(self, keys: list[Any]) -> list[Any]:
        """The entry of each key, or None where that is not known."""
        starts, ends, packed = self._starts, self._ends, self._packed
        if not self._are_indices(keys):
            return [None] * len(keys)
        parts = [packed[starts[key] : ends[key]] for key in keys]
        entries: list[Any] = marshal.loads(_LIST.pack(b"[", len(keys)) + b"".join(parts))
        return entries

    def remember(self, keys: list[Any], entries: list[Any]) -> None:
        if not self._starts and self.size <= _MAX_REMEMBERED_INDICES:
            self._starts = array("I", [0]) * self.size
            self._ends = array("I", [len(self._packed)]) * self.size
        starts, ends, packed = self._starts, self._ends, self._packed
        if len(packed) < _MAX_REMEMBERED_BYTES and self._are_indices(keys):
            for key, entry in zip(keys, entries):
                if not starts[key]:
                    starts[key] = len(packed)
                    packed += marshal.dumps(entry, _MARSHAL_VERSION)
                    ends[key] = len(packed)
                    self._count += 1

    def _are_indices(self, keys: list[Any]) -> bool:
        return set(map(type, keys)) == {int} and min(keys) >= 0 and max(keys) < len(self._starts)


class Learner:
    """The memories of one loader's datasets."""

    def __init__(self) -> None:
        self.silent_seconds = 0.0  # spent waiting for forks since one last answered
        self._memories: dict[int, tuple[Any, Memory]] = {}

    def memory(self, dataset: Any) -> Memory:
        reference, memory = self._memories.get(id(dataset), (None, None))
        fresh = Memory(dataset)
        is_same = reference is None or reference() is dataset
        if memory is not None and is_same and memory.size == fresh.size:
            return memory
        reference = None
        with suppress(TypeError):  # a list, for one, takes no weak reference
            reference = weakref.ref(dataset)
        self._memories[id(dataset)] = reference, fresh
        return fresh


class Session:
    """The dry runs of one order. Call `locator` for each dataset, then `start`, and last `close`."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._subjects: list[tuple[Any, Memory]] = []
        self._unchecked: set[int] = set()
        self._used: set[int] = set()
        self._fork: _forked.Fork | None = None
        self._give_up_at = float("inf")

    def locator(self, dataset: Any) -> Locator:
        memory, number = self._learner.memory(dataset), len(self._subjects)
        memory.sessions += 1
        self._subjects.append((dataset, memory))
        return lambda keys: self._locate(number, memory, keys)

    def start(self) -> bool:
        """Forks if there is anything to learn or check, and says whether answers will be slow."""
        subjects, self._subjects = self._subjects, []
        if any(memory.needs_fork for _, memory in subjects):
            self._unchecked = set(range(len(subjects)))
            try:
                self._fork = _forked.Fork(lambda pipe: _confine(subjects, pipe), keeps_files=True)
            except OSError as error:
                _notice.say_once("cannot fork for a dry run", error)
        return any(memory.needs_fork and not memory.is_complete for _, memory in subjects)

    def interrupt(self) -> None:
        """Ends any wait soon. The grace lets a loader with very short epochs still learn."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + _GRACE_SECONDS)

    def close(self) -> None:
        if self._fork is not None:
            self._fork.close()

    def _locate(self, number: int, memory: Memory, keys: list[Any]) -> list[Entry]:
        if self._fork is not None and memory.failure is None:
            try:
                return self._learn(number, memory, keys)
            except _dry_run.Unforeseeable as error:
                memory.failure = _dry_run.Unforeseeable(error.reason, error.places)
                memory.forget_entries()
                cure = _CURE_WITH_RECORDING if error.can_be_recorded else _CURE
                _notice.say_once(f"reading {memory.name} without a plan", f"{error.reason}; {cure}")
        return memory.recall(keys)

    def _learn(self, number: int, memory: Memory, keys: list[Any]) -> list[Entry]:
        if number not in self._used:
            self._used.add(number)
            if memory.recipe is not None and memory.recipe.needs_warming:
                self._ask(_WARM, number, keys[-1:])
        entries = memory.recall(keys)
        if number in self._unchecked and any(entries):
            self._unchecked.remove(number)
            if self._has_changed(number, memory, keys, entries):
                memory.has_changed = True
                memory.forget_entries()
                entries = [None] * len(keys)
        if None not in entries:
            return entries
        missing = [key for key, entry in zip(keys, entries) if entry is None]
        if memory.recipe is None:
            self._unchecked.discard(number)
            memory.recipe = self._ask(_STUDY, number, missing)
        learned = self._ask(_FORESEE, number, missing)
        memory.remember(missing, learned)
        rest = iter(learned)
        return [next(rest) if entry is None else entry for entry in entries]

    def _has_changed(self, number: int, memory: Memory, keys: list[Any], known: list[Any]) -> bool:
        """Checks some remembered entries, and finds the recipe anew if they differ."""
        places = [at for at, entry in enumerate(known) if entry][:_CHECKED_INDICES]
        checked, expected = [keys[at] for at in places], [known[at] for at in places]
        if self._ask(_FORESEE, number, checked) == expected:
            return False
        memory.recipe = self._ask(_STUDY, number, keys[places[-1] + 1 :] or keys)
        return bool(self._ask(_FORESEE, number, checked) != expected)

    def _ask(self, verb: str, number: int, keys: list[Any]) -> Any:
        assert self._fork is not None
        answers: list[Any] = []
        while (start := len(answers)) < len(keys):
            try:
                self._fork.channel.send((verb, number, keys[start : start + _KEYS_A_REQUEST]))
                while not self._fork.channel.has_message(_POLL_SECONDS):
                    self._fork.nudge()
                    # This adds up over orders, since each may be replaced before its fork gives up.
                    self._learner.silent_seconds += _POLL_SECONDS
                    if self._learner.silent_seconds > _MAX_SILENT_SECONDS:
                        self._fork.interrupt()
                        raise EOFError
                    if time.monotonic() > self._give_up_at:
                        raise InterruptedError("the order has been replaced")
                answer = self._fork.channel.receive()
                self._learner.silent_seconds = 0
            except (EOFError, BrokenPipeError):
                answer = _dry_run.Unforeseeable("a dry run crashes, hangs or writes shared memory")
            if isinstance(answer, _dry_run.Unforeseeable):
                raise answer
            if verb != _FORESEE:
                return answer
            answers += answer
        return answers


def _confine(subjects: list[tuple[Any, Memory]], channel: _forked.Channel) -> Callable[[], None]:
    try:
        watcher = _touches.Watcher(channel.descriptors[0])
    except _seccomp.Unavailable as error:
        channel.send(_dry_run.Unforeseeable(str(error)))
        raise
    return lambda: _serve(subjects, channel, watcher)


def _serve(
    subjects: list[tuple[Any, Memory]], channel: _forked.Channel, watcher: _touches.Watcher
) -> None:
    """Answers the job's requests in the fork. An answer may be an `Unforeseeable`."""
    # The job's own garbage is never collected here, but what the dry runs leave must be.
    gc.freeze()
    gc.enable()
    _forked.end_on_deadlock()
    while True:
        signal.alarm(_IDLE_SECONDS)
        verb, number, keys = channel.receive()
        dataset, memory = subjects[number]
        _forked.renew_deadline()
        try:
            if verb == _STUDY:
                memory.recipe = _dry_run.study(watcher, dataset, keys)
                channel.send(memory.recipe)
            elif verb == _WARM:
                _dry_run.warm(watcher, dataset, keys[0])
                channel.send(None)
            else:
                assert memory.recipe is not None
                channel.send(_dry_run.foresee(watcher, dataset, keys, memory.recipe))
        except _dry_run.Unforeseeable as error:
            channel.send(error)
