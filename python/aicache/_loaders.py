"""Observes PyTorch's loaders, and turns each epoch into an order for the loader's feed.

Two methods of the loaders' base iterator are wrapped: `__init__`, to learn the loader, and
`_next_index`, to see an epoch begin and advance. Both pass arguments, results and exceptions
through. No sampler is wrapped, since frameworks decide how to shard by a sampler's type.
`_fetchers` observes the loading itself.
"""

from __future__ import annotations

import functools
import os
import weakref
from array import array
from typing import Any, Collection, Iterator, Sequence

from . import _mounts, _notice, _samplers
from ._datasets import size_of
from ._dry_run import NOTHING_READ
from ._feed import MAX_ENTRIES, Declined, Feed, Order
from ._fetchers import StandIn
from ._forked import Stream
from ._locators import Knowledge, Lookup
from ._records import Entry

_ATTRIBUTE = "_aicache_cursor"
_ITERABLE = 1  # in torch's `_DatasetKind`
_MIN_LOOKAHEAD = 65536
# After this many iterators in a row that each gave one batch, wait to see more before planning.
_MAX_GLANCES = 3
# Indices are located this many at a time, since a dry run costs a round trip to its fork.
_INDICES_A_LOOKUP = 256

_watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()


def patch(module: Any) -> None:
    base = module._BaseDataLoaderIter
    construct, next_index = base.__init__, base._next_index
    if hasattr(next_index, _ATTRIBUTE):
        return

    @functools.wraps(construct)
    def observed_construct(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, loader, *args, **kwargs)
        with _notice.contained(f"cannot observe a {type(loader).__name__}"):
            if _mounts.any_mounted():
                if loader not in _watches or _watches[loader].pid != os.getpid():
                    _watches[loader] = _Watch(loader)
                setattr(self, _ATTRIBUTE, _Cursor(_watches[loader]))
                _watches[loader].observe_fetches(self)

    @functools.wraps(next_index)
    def observed_next_index(self: Any) -> Any:
        cursor = getattr(self, _ATTRIBUTE, None)
        if cursor is None or cursor.watch.stepped_aside:
            return next_index(self)
        cursor.guard(cursor.before_index, self)
        try:
            index = next_index(self)
        except StopIteration:
            cursor.watch.glances = 0
            raise
        cursor.guard(cursor.after_index, index)
        return index

    setattr(observed_next_index, _ATTRIBUTE, True)
    base.__init__, base._next_index = observed_construct, observed_next_index


def _digest(keys: list[Any]) -> int:
    return hash(tuple(keys) if keys and type(keys[0]) is int else repr(keys))


def _is_iterable(iterator: Any) -> bool:
    return bool(iterator._dataset_kind == _ITERABLE)


def _take(batches: _samplers.Batches, indices: int) -> list[list[Any] | None]:
    """The next batches, until they hold that many indices."""
    group = []
    for batch in batches:
        group.append(batch)
        indices -= len(batch or ()) or 1
        if indices <= 0:
            break
    return group


class _History:
    """What a loader's orders have found out, for its later ones."""

    def __init__(self) -> None:
        self.knowledge = Knowledge()
        self.stepped_aside = False
        self.foretold_digest: int | None = None  # of the first batch of the next epoch
        self.foretold_was_sent = False

    def step_aside(self) -> None:
        self.stepped_aside = True
        self.knowledge.stop_recording()


class _Watch:
    """One loader. Its plan is dropped once the loader and its iterators have gone."""

    def __init__(self, loader: Any) -> None:
        self.history = _History()
        self.glances = 0
        self.pid = os.getpid()
        self._label = type(loader.dataset).__name__
        keeps_iterator = loader.persistent_workers and loader.num_workers > 0
        self._seeds_workers_from = None if keeps_iterator else loader.generator
        self._epoch_numbers: list[int] | None = None
        self._advances_epoch = True
        self._feed: Feed | None = None

    @property
    def stepped_aside(self) -> bool:
        return self.history.stepped_aside

    def observe_fetches(self, iterator: Any) -> None:
        """Call it before `iterator` has made its workers."""
        if not self.stepped_aside and not _is_iterable(iterator):
            settings = self.history.knowledge.prepare(iterator._dataset, iterator._num_workers > 0)
            if settings is not None:
                iterator._collate_fn = StandIn(iterator._collate_fn, settings)

    def decline(self, reason: str) -> None:
        self.history.step_aside()
        self._submit(Declined(reason))

    def _submit(self, order: Order) -> None:
        if self._feed is None or self._feed.is_inherited:
            self._feed = Feed(self._label)
            weakref.finalize(self, self._feed.close)
        self._feed.submit(order)

    def begin_epoch(self, iterator: Any) -> None:
        numbers = _samplers.epoch_numbers(iterator._index_sampler)
        self._advances_epoch = numbers != self._epoch_numbers
        self._epoch_numbers = numbers

    def plan(self, cursor: _Cursor, iterator: Any) -> _LoaderOrder:
        """Submits what `iterator` has yet to ask for."""
        dataset = iterator._dataset
        if _is_iterable(iterator):
            raise TypeError("it is iterable, so its files are unknown; name them with aicache.plan")
        lookup = Lookup(self.history.knowledge, dataset)
        size = size_of(dataset) or MAX_ENTRIES
        outlook = _samplers.Outlook(
            max_indices=min(MAX_ENTRIES, max(2 * size, _MIN_LOOKAHEAD)),
            advances_epoch=self._advances_epoch,
            seeds_workers_from=self._seeds_workers_from,
        )
        order = _LoaderOrder(cursor, lookup, self.history)
        copied = _samplers.from_copy(iterator, outlook) if cursor.asked == 0 else None
        order.batches = copied or _samplers.from_fork(iterator, outlook)
        order.is_slow = lookup.session.start()
        self._submit(order)
        return order


class _Cursor:
    """One iterator of a loader, on the thread that drives it. It lives as long as the iterator."""

    def __init__(self, watch: _Watch) -> None:
        self.watch = watch
        self.asked = 0
        self.in_flight = 1
        self.failure = "reading a loader without a plan"
        self._sampler_iter: Any = None
        self._read_keys = _samplers.keys
        self._order: _LoaderOrder | None = None
        self._plan_at = 0

    def guard(self, step: Any, argument: Any) -> None:
        try:
            step(argument)
        except Exception as error:
            _notice.say_once(self.failure, _notice.text_of(error))
            with _notice.contained(self.failure):
                self.watch.decline(_notice.text_of(error))

    def before_index(self, iterator: Any) -> None:
        if iterator._sampler_iter is not self._sampler_iter:
            self._begin_epoch(iterator)
        order = self._order
        if self.asked == self.in_flight + 1:
            self.watch.glances = 0
        if self.asked >= (self._plan_at if order is None else order.renew_at):
            order = self._order = self.watch.plan(self, iterator)
        self.asked += 1
        if order is not None:
            order.asked = self.asked

    def after_index(self, index: Any) -> None:
        if self._order is not None:
            self._order.last_seen = self.asked, _digest(self._read_keys(index))

    def _begin_epoch(self, iterator: Any) -> None:
        self.failure = f"reading {type(iterator._dataset).__name__} without a plan"
        self._sampler_iter = iterator._sampler_iter
        self._read_keys = _samplers.key_reader(iterator)
        self.in_flight = max(
            1, iterator._num_workers * (getattr(iterator, "_prefetch_factor", 0) or 0)
        )
        self.asked, self._order = 0, None
        self._plan_at = self.in_flight + 1 if self.watch.glances >= _MAX_GLANCES else 0
        self.watch.glances += 1
        self.watch.begin_epoch(iterator)


class _LoaderOrder(Order):
    """The batches that an iterator was foretold to ask for, checked against those that it does."""

    batches: _samplers.Batches | Stream

    def __init__(self, cursor: _Cursor, lookup: Lookup, history: _History) -> None:
        super().__init__()
        self.failure = cursor.failure
        self.asked = self._first = cursor.asked
        self.last_seen = (0, 0)  # the number of a real batch, from 1, and its digest
        self.renew_at = float("inf")
        self._cursor = weakref.ref(cursor)
        self._in_flight = cursor.in_flight
        self._lookup = lookup
        self._history = history
        self._digests = array("q")

    def steps(self) -> Iterator[Sequence[Entry] | None]:
        batches = self._trusted_batches()
        while group := _take(batches, _INDICES_A_LOOKUP):
            entries = self._lookup.locate([key for batch in group if batch for key in batch])
            at = 0
            for batch in group:
                yield None if batch is None else entries[at : at + len(batch)]
                at += len(batch or ())

    def _trusted_batches(self) -> _samplers.Batches:
        history, batches = self._history, iter(self.batches)
        foretold, history.foretold_digest = history.foretold_digest, None
        for batch in batches:
            if batch is None:
                break
            self._digests.append(_digest(batch))
            if len(self._digests) == 1:
                self.foreseen = history.foretold_was_sent and foretold == self._digests[0]
            yield batch
        else:
            # The sampler is endless, or too long for one plan.
            self.renew_at = self._first + max(1, len(self._digests) // 2)
            return
        trusted = foretold is None or self._first > 0 or foretold in self._digests[:1]
        history.foretold_was_sent = trusted and not self._lookup.is_recording
        yield None
        for batch in filter(None, batches):
            if history.foretold_digest is None:
                history.foretold_digest = _digest(batch)
            if not trusted:
                return
            yield batch

    def steps_done(self) -> int:
        number, digest = self.last_seen
        at = number - 1 - self._first
        if 0 <= at < len(self._digests) and self._digests[at] != digest:
            self.withdrawn, self.why_unplanned = True, "a sampler's order cannot be foretold"
            self._history.step_aside()
            _notice.say_once("reading on without a plan", self.why_unplanned)
        if self._cursor() is None:
            return len(self._digests)  # the iterator has gone, so the rest will not be read
        return min(self.asked - self._first - self._in_flight, len(self._digests))

    def touched(self) -> Collection[str] | None:
        used = self._history.knowledge.used
        reads_nothing = self.why_unplanned is None and self.describe(False)[1] == NOTHING_READ
        return used if used or reads_nothing else None

    def is_over(self, steps: int) -> bool:
        return steps >= len(self._digests)

    def describe(self, has_plan: bool) -> tuple[str, str | None]:
        return self._lookup.describe(has_plan)

    def cancel(self) -> None:
        super().cancel()
        self._lookup.session.interrupt()
        batches = self.batches
        if isinstance(batches, Stream):
            batches.interrupt()

    def release(self) -> None:
        self._lookup.close()
        if isinstance(self.batches, Stream):
            self.batches.close()
        self.batches = iter(())

    def on_useless(self) -> None:
        may_learn = self.why_unplanned is None and self._lookup.is_recording
        if (self._digests or not self._first) and not may_learn:
            self._history.step_aside()

    def on_lapsed(self) -> None:
        self.renew_at = 0
