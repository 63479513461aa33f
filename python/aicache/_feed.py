"""Carries orders and positions to the daemons, on a thread for each plan.

The job's own threads only put an order in a queue and set its attributes. A feed belongs to the
process that made it: a forked child neither uses it nor drops its plans.
"""

from __future__ import annotations

import multiprocessing.util
import os
import queue
import signal
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Collection, Iterator, Sequence

from . import _control, _mounts, _notice
from ._records import Entry, MountOrder, Records

MAX_ENTRIES = 16_000_000
_REPORT_SECONDS = 0.2
_EXIT_SECONDS = 10.0
# A long order takes seconds to write while its first samples are already being read. So its
# beginning is sent as a plan of its own at this length, and again each time that it has grown.
_FIRST_PREVIEW_ENTRIES = 8192
_PREVIEW_GROWTH = 8
# An order that comes slowly is also sent after this time, and again each time that has doubled.
_FIRST_PREVIEW_SECONDS = 0.02
# Python lets a busy thread keep the GIL for 5 ms, and a trainer asks for it after every operator.
_ENTRIES_BETWEEN_YIELDS = 512


class Order(ABC):
    """What a feed sends. Its methods are called on the feed's thread, except for `cancel`."""

    failure = "reading on without a plan"  # how the notice begins, if it cannot be written

    def __init__(self) -> None:
        self.cwd = os.getcwd()
        self.cancelled = False
        self.withdrawn = False
        self.is_slow = False
        self.why_unplanned: str | None = None  # once it has been given up
        self.foreseen = False  # whether the plan that it replaces already covers its beginning

    @abstractmethod
    def steps(self) -> Iterator[Sequence[Entry] | None]:
        """Yields the entries of each step, and None between epochs."""

    @abstractmethod
    def steps_done(self) -> int: ...

    @abstractmethod
    def describe(self, has_plan: bool) -> tuple[str, str | None]:
        """For `aicache stats`: how its entries were found, and why any are missing."""

    def touched(self) -> Collection[str] | None:
        """The mounts that its samples were seen to read, or None if those are unknown."""
        return None

    def is_over(self, steps: int) -> bool:
        """Whether there is nothing more to report once that many steps are done."""
        return False

    def cancel(self) -> None:
        """Makes `steps` end soon."""
        self.cancelled = True

    def release(self) -> None:  # noqa: B027
        """Frees what `steps` needed, whether or not that was called."""

    def on_useless(self) -> None:  # noqa: B027
        """Learns that it could not be written, or that none of it is on an aicache mount."""

    def on_lapsed(self) -> None:  # noqa: B027
        """Learns that a daemon no longer holds its plan."""


class Declined(Order):
    """Takes the place of an order that could not be made, to say why."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    def steps(self) -> Iterator[Sequence[Entry] | None]:
        return iter(())

    def steps_done(self) -> int:
        return 0

    def describe(self, has_plan: bool) -> tuple[str, str | None]:
        return "none", self._reason


class Feed:
    """One plan, replaced by each order. Without a label it sends one order, which outlives it."""

    def __init__(self, label: str | None) -> None:
        # Jobs in different containers share process ids, and the `random` module is the job's.
        unique = f"{os.getpid()}-{os.urandom(3).hex()}"
        self._name = None if label is None else f"{label[:100]}-{unique}"
        self._preview_name = f"{self._name or unique}-start"
        self._pid = os.getpid()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._latest: Order | None = None
        self._held: set[tuple[str, str]] = set()  # the mount point and name of each plan sent
        self._sent: dict[str, MountOrder] = {}
        self._reported: dict[str, int] = {}
        self._described: dict[str, tuple[str, str | None]] = {}
        self._thread = threading.Thread(target=self._run, name="aicache", daemon=True)
        _enrol(self)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def submit(self, order: Order) -> None:
        if self._latest is not None:
            self._latest.cancel()
        self._latest = order
        self._orders.put(order)

    def close(self) -> None:
        """Has the plan dropped, without waiting. It takes no lock, so a finalizer may call it."""
        if not self.is_inherited:
            if self._latest is not None and self._name is not None:
                self._latest.cancel()
            self._orders.put(None)

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        # A request to a fork that has ended must not kill a job that dies of SIGPIPE.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        order = self._orders.get()
        while order is not None:
            self._send(order)
            order = None if self._name is None else self._follow(order)
        self._forget_all_but(set())
        _feeds.discard(self)

    def _send(self, order: Order) -> None:
        self._sent, self._reported = {}, {}
        with _notice.contained(order.failure):
            try:
                records = self._write(order)
            except Exception as error:
                if order.cancelled:
                    return
                order.why_unplanned = _notice.text_of(error)
                order.on_useless()
                raise
            finally:
                order.release()
            if order.cancelled:
                return
            if not records.by_mount:
                order.on_useless()
            for point, part in records.by_mount.items():
                if self._plan(point, self._name, part):
                    self._sent[point] = part
                part.body = bytearray()
        self._describe(order, self._sent)
        self._forget_all_but({(point, self._name) for point in self._sent})

    def _write(self, order: Order) -> Records:
        records = Records(order.cwd)
        entries, yield_at, preview_at = 0, _ENTRIES_BETWEEN_YIELDS, _FIRST_PREVIEW_ENTRIES
        began, preview_after = 0.0, _FIRST_PREVIEW_SECONDS
        for step in order.steps():
            began = began or time.monotonic()
            if order.cancelled:
                break
            if step is None:
                records.end_epoch()
                continue
            is_late = order.is_slow and time.monotonic() - began >= preview_after
            if (entries >= preview_at or is_late) and not order.foreseen:
                if entries >= preview_at:
                    preview_at *= _PREVIEW_GROWTH
                preview_after = max(preview_after, 2 * (time.monotonic() - began))
                for point, part in records.by_mount.items():
                    if self._plan(point, self._preview_name, part):
                        _report(point, self._preview_name, part.position(order.steps_done()))
                self._describe(order, records.by_mount)
            records.add_step(step)
            entries += len(step)
            if entries >= yield_at:
                yield_at = entries + _ENTRIES_BETWEEN_YIELDS
                time.sleep(0)
        return records

    def _plan(self, point: str, name: str | None, part: MountOrder) -> bool:
        with _notice.contained(f"{point} did not take a plan"):
            _control.request(point, {"op": "plan", "name": name}, part.body)
            if name is not None:
                self._held.add((point, name))
            return True
        return False

    def _describe(self, order: Order, planned: Collection[str]) -> None:
        """Tells the mounts that have the plan how it was made, or those it may read why none has."""
        if self._name is None:
            return
        why = order.why_unplanned
        method, reason = said = order.describe(bool(planned)) if why is None else ("none", why)
        header = {"op": "loader", "name": self._name, "method": method, "reason": reason}
        points = planned or order.touched()
        for point in _mounts.answering() if points is None else points:
            if self._described.get(point) != said:
                self._described[point] = said
                with suppress(OSError, _control.Refused):  # an older daemon has no such request
                    _control.request(point, header)

    def _follow(self, order: Order) -> Order | None:
        """Reports the position of `order` while that can change, and returns what comes after it."""
        while True:
            if self._sent:
                with _notice.contained("cannot report a position"):
                    self._report_progress(order)
            with suppress(queue.Empty):
                return self._orders.get(timeout=_REPORT_SECONDS if self._sent else None)

    def _report_progress(self, order: Order) -> None:
        steps = order.steps_done()
        if order.withdrawn:
            self._describe(order, self._sent)
            self._sent = {}
            self._forget_all_but(set())
        for point, part in self._sent.items():
            position = part.position(steps)
            if position != self._reported.get(point, 0):
                self._reported[point] = position
                if not _report(point, self._name, position):
                    order.on_lapsed()
        if order.is_over(steps):
            self._sent = {}

    def _forget_all_but(self, kept: set[tuple[str, str | None]]) -> None:
        for point, name in self._held - kept:
            self._held.discard((point, name))
            # A mount that has gone, or a plan that has lapsed, holds nothing.
            with suppress(OSError, _control.Refused):
                _control.request(point, {"op": "forget", "name": name})


def _report(point: str, name: str | None, position: int) -> bool:
    try:
        _control.request(point, {"op": "position", "name": name, "position": position})
    except (OSError, _control.Refused):
        return False
    return True


_feeds: set[Feed] = set()
_exit_hook_pid = 0


def _enrol(feed: Feed) -> None:
    global _exit_hook_pid
    _feeds.add(feed)
    if _exit_hook_pid != os.getpid():
        _exit_hook_pid = os.getpid()
        # Unlike atexit's hooks, this also runs in a process that multiprocessing has forked.
        multiprocessing.util.Finalize(None, close_all, exitpriority=0)


def close_all() -> None:
    """Drops this process's named plans. It waits, as a thread inside torch would abort the exit."""
    feeds = [feed for feed in _feeds.copy() if not feed.is_inherited]
    for feed in feeds:
        feed.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    for feed in feeds:
        feed.join(max(0.0, deadline - time.monotonic()))
