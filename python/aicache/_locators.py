"""Chooses, for each dataset of a loader, how to find out what its samples read.

What the dataset itself says comes first, and then a dry run. What that cannot foresee is recorded
as it is read. Recording starts with the first batch, and stops once a dry run is known to work.
"""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from typing import Any, Callable

from . import _control, _datasets, _mounts, _naming, _notice, _recordings
from ._datasets import Address, Locator
from ._dry_run import NOTHING_READ
from ._fetchers import Settings
from ._learned import Learner, Memory, Session
from ._records import Entry, Records
from ._shared import SharedValue, Value

# A recording is said to be in use once it knows one in this many of an order's samples.
_SAMPLES_A_RECORDED_ONE = 8
_SURVEYED_ENTRIES = 8
# A search for a dataset's mounts takes one order to record and one to recall.
_SEARCHING_ORDERS, _ORDERS_A_SEARCH = 2, 8


class _Part:
    """A dataset that does not say what it reads."""

    def __init__(self, identity: _naming.Identity, memory: Memory) -> None:
        self.identity, self.memory = identity, memory
        self.used: set[str] = set()  # the mounts that it has been seen to read
        self.fruitless_orders = 0  # the latest, for which nothing was recalled

    @property
    def is_sought(self) -> bool:
        """If a dry run has failed without showing its mounts, others are tried now and then."""
        is_lost = self.memory.failure is not None and self.memory.needs_recording and not self.used
        return is_lost and self.fruitless_orders % _ORDERS_A_SEARCH < _SEARCHING_ORDERS

    def points(self, visible: list[str], answering: list[str]) -> list[str]:
        """The mounts on which to record it. A thread that loads samples will wait for each."""
        if not self.memory.needs_recording:
            return []
        wanted = self.used.union(self.identity.points, answering if self.is_sought else ())
        return [it for it in visible if it in wanted]


class Knowledge:
    """What one loader has found out about its datasets, and tells its workers."""

    def __init__(self) -> None:
        self.learner = Learner()
        self.parts: dict[Address, _Part] = {}
        self.ranged: set[tuple[str, str]] = set()
        self.has_entries = False  # whether any have been looked at for ranges
        self.answering: list[str] = []  # the mounts that have answered the feed in this epoch
        self._visible: list[str] = []
        self._takes_records: dict[str, bool] = {}
        # The iterators own it, so that a loader holds no descriptor between its epochs.
        self._settings: Callable[[], Value | None] = lambda: None

    def prepare(self, dataset: Any, has_workers: bool) -> Value | None:
        """The settings for a new iterator's workers, or None if they could have no use for any."""
        leaves = _datasets.leaves(dataset)
        if all(_datasets.method(leaf) == _datasets.SAMPLES for leaf in leaves.values()):
            return None
        self._visible, self.answering = _mounts.visible(), []
        for address, leaf in leaves.items():
            if _datasets.method(leaf) is None:
                self.part(address, leaf)
            else:
                self.parts.pop(address, None)
        is_settled = self.has_entries and not self.ranged
        if is_settled and not any(it.memory.needs_recording for it in self.parts.values()):
            return None
        settings, kind = self._settings(), SharedValue if has_workers else Value
        if settings is None or type(settings) is not kind:
            settings = kind()
            self._settings = weakref.ref(settings)
        self.publish()
        return settings

    def part(self, address: Address, dataset: Any) -> _Part:
        memory, part = self.learner.memory(dataset), self.parts.get(address)
        if part is None or part.memory is not memory:
            identity = _naming.identify(dataset, memory.size, self._visible)
            part = self.parts[address] = _Part(identity, memory)
        return part

    @property
    def used(self) -> set[str]:
        """The mounts that the datasets which need recording have been seen to read."""
        return set().union(*(part.used for part in self.parts.copy().values()))

    def points(self, part: _Part) -> list[str]:
        points = part.points(self._visible, self.answering)
        return [it for it in points if self._takes_records.get(it, True)]

    def publish(self) -> None:
        settings = self._settings()
        if settings is not None:
            recorded = {
                address: (part.identity.name, points)
                for address, part in self.parts.copy().items()
                if (points := self.points(part))
            }
            settings.set(tuple(Settings(recorded, list(self.ranged))))

    def stop_recording(self) -> None:
        self._visible = []
        self.publish()

    def recall(self, part: _Part, point: str, keys: list[Any]) -> list[list[Any]]:
        """A mount that fails is not asked again, by this process or by the workers."""
        with suppress(OSError):  # it has gone, or is another user's
            try:
                if point not in self._takes_records:
                    _recordings.record(point, part.identity.name)
                    self._takes_records[point] = True
                return _recordings.recall(point, part.identity.name, keys)
            except _control.Refused as error:
                _notice.say_once("cannot record what samples read", f"{point}: {error}")
        self._takes_records[point] = False
        return []


class Lookup:
    """Locates the samples of one order. Make it on the job's thread, and use it on the feed's."""

    def __init__(self, knowledge: Knowledge, dataset: Any) -> None:
        self.session = Session(knowledge.learner)
        self._knowledge = knowledge
        self._cwd = os.getcwd()
        self._given: dict[str, None] = {}  # the methods of the datasets that say what they read
        self._tallies: list[_Tally] = []
        self._has_tried_mounts = False
        self._is_stale = True  # whether the workers' settings may be
        self._locate: Locator | None = _datasets.locator(dataset, self._locator)

    def locate(self, keys: list[Any]) -> list[Entry]:
        assert self._locate is not None
        entries = self._locate(keys)
        if self._is_stale:
            self._is_stale = False
            self._knowledge.publish()
        return entries

    def close(self) -> None:
        self._locate = None
        self.session.close()
        for tally in self._tallies:
            part = tally.part
            if tally.is_recorded:
                part.used |= tally.points
            if tally.asked:
                part.fruitless_orders = 0 if tally.recalled else part.fruitless_orders + 1

    @property
    def is_recording(self) -> bool:
        """Whether a later order may know more than this one."""
        return any(tally.part.memory.needs_recording for tally in self._tallies)

    def describe(self, has_plan: bool) -> tuple[str, str | None]:
        """The methods in use, and why a dataset has no plan."""
        methods = dict(self._given) if has_plan else {}
        reason = None
        for tally in self._tallies:
            memory = tally.part.memory
            if tally.is_recorded:
                methods["recorded"] = None
            elif memory.failure is None and memory.recipe is not None:
                methods["dry run"] = None
            elif tally.asked:
                methods["recording" if tally.asked_points else "none"] = None
                if reason is None and memory.failure is not None:
                    reason = memory.failure.reason
        return (", ".join(methods), reason) if methods else ("none", NOTHING_READ)

    def _locator(self, address: Address, dataset: Any) -> Locator:
        method = _datasets.method(dataset)
        if method is not None:
            self._given[method] = None
            return self._surveying(_datasets.given(dataset))
        tally = _Tally(self._knowledge.part(address, dataset))
        self._tallies.append(tally)
        foresee = self.session.locator(dataset)
        return self._surveying(lambda keys: self._complete(tally, keys, foresee(keys)))

    def _surveying(self, locate: Locator) -> Locator:
        """Looks for ranges in the first entries that `locate` finds."""
        is_surveyed = False

        def surveying(keys: list[Any]) -> list[Entry]:
            nonlocal is_surveyed
            entries = locate(keys)
            if not is_surveyed and (found := [it for it in entries if it is not None]):
                is_surveyed = True
                self._survey(found[:_SURVEYED_ENTRIES])
                self._knowledge.has_entries = True
            return entries

        return surveying

    def _survey(self, entries: list[Any]) -> set[str]:
        """Notes the files that are read in ranges, and returns the mounts that are read."""
        records = Records(self._cwd)
        records.add_step(entries)
        self._knowledge.ranged |= records.ranged
        self._is_stale = True
        return set(records.by_mount)

    def _complete(self, tally: _Tally, keys: list[Any], entries: list[Any]) -> list[Entry]:
        """Adds what was recorded to what a dry run has foreseen."""
        part, knowledge = tally.part, self._knowledge
        tally.asked += len(keys)
        if part.memory.unforeseen is not tally.unforeseen:
            tally.unforeseen = part.memory.unforeseen
            part.used |= self._survey(list(tally.unforeseen))
        if part.is_sought and not self._has_tried_mounts:
            self._has_tried_mounts, knowledge.answering = True, _mounts.answering()
        points = knowledge.points(part)
        self._is_stale |= points != tally.asked_points
        for point in points:
            for at, places in enumerate(knowledge.recall(part, point, keys)):
                if places:
                    tally.recalled += 1
                    tally.points.add(point)
                    known = [entries[at]] if type(entries[at]) is str else entries[at] or []
                    entries[at] = known + [place for place in places if place not in known]
        tally.asked_points = knowledge.points(part)  # less those that have just refused
        self._is_stale |= points != tally.asked_points
        return entries


class _Tally:
    """What one order has asked about one dataset."""

    def __init__(self, part: _Part) -> None:
        self.part = part
        self.asked = 0
        self.recalled = 0
        self.asked_points: list[str] | None = None
        self.points: set[str] = set()  # the mounts that recalled something
        self.unforeseen: object = None  # what was last surveyed

    @property
    def is_recorded(self) -> bool:
        return self.recalled * _SAMPLES_A_RECORDED_ONE > self.asked
