"""Observes the loading of batches, in a worker or in a loader's own process.

An iterator's collate function is the one thing of ours that reaches every kind of worker, so a
`StandIn` takes its place. The wrapped `fetch` finds an `Observer` there. The dataset gets the calls
that it would get anyway, with the same arguments, and is replaced only for `fetch` itself.
"""

from __future__ import annotations

import copy
import functools
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import context
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Tuple

from . import _advice, _control, _datasets, _notice, _recordings, _samplers
from ._recordings import NO_SAMPLE
from ._shared import Value

_MARK = "_aicache_observed"
# The daemon drops the log of a thread that has been silent for twice this time.
_LOG_RENEWAL_SECONDS = 60
_BATCHES_BETWEEN_ADVICE = 64

Recorded = Mapping[_datasets.Address, Tuple[str, Sequence[str]]]


class Settings(NamedTuple):
    """What a loader wants of the processes that load its batches."""

    recorded: Recorded  # for each dataset to record, its name and the mounts to tell
    ranged: Sequence[tuple[str, str]]  # the mount point and suffix of files that are read in ranges


def patch() -> None:
    fetcher = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
    fetch = fetcher.fetch
    if hasattr(fetch, _MARK):
        return

    @functools.wraps(fetch)
    def observed_fetch(self: Any, *args: Any, **kwargs: Any) -> Any:
        collate = getattr(self, "collate_fn", None)
        if type(collate) is not StandIn:
            return fetch(self, *args, **kwargs)
        observer = collate._aicache_observer
        batch = fetch(observer.before(self), *args, **kwargs)
        observer.after()
        return batch

    setattr(observed_fetch, _MARK, True)
    fetcher.fetch = observed_fetch


def _is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


class StandIn:
    """Takes the place of a collate function, whose attributes it gets, sets and deletes."""

    __slots__ = ("__weakref__", "_aicache_observer")
    _aicache_observer: Observer

    def __init__(self, collate: Callable[[Any], Any], settings: Value | None) -> None:
        object.__setattr__(self, "_aicache_observer", Observer(collate, settings))

    def __reduce__(self) -> tuple[Any, ...]:
        observer, is_for_worker = self._aicache_observer, context.get_spawning_popen() is not None
        return StandIn, (observer.collate, observer.shared if is_for_worker else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._aicache_observer.before_collation()
        return self._aicache_observer.collate(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._aicache_observer.collate, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._aicache_observer.collate, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._aicache_observer.collate, name)


class Observer:
    """Carries out a loader's settings around each batch."""

    def __init__(self, collate: Callable[[Any], Any], settings: Value | None) -> None:
        self.collate = collate
        self.shared = settings
        self._settings = Settings({}, ())
        self._route: Callable[[list[Any]], list[Any]] | None = None
        self._timed: _Timed | None = None
        self._told_at: dict[tuple[int, str], float] = {}  # by thread and mount point
        self._refusing: set[str] = set()
        self._batches = 0
        self._count: _advice.Count | None = None
        patch()

    def before_collation(self) -> None:
        if self._timed is not None:
            self._timed.finish()

    def before(self, fetcher: Any) -> Any:
        """Returns the fetcher with which to load the next batch."""
        self._timed = self._count = None
        try:
            if self.shared is not None:
                return self._prepare(fetcher, Settings(*self.shared.get()))
        except Exception as error:
            self._stop(error)
        return fetcher

    def after(self) -> None:
        timed = self._timed
        if timed is not None:
            self._advise(len(timed.keys))
            try:
                self._report(timed)
            except Exception as error:
                self._stop(error)

    def _advise(self, samples: int) -> None:
        """The loader may have learned of ranges since the batch began."""
        try:
            if self._count is not None and self.shared is not None:
                ranged = Settings(*self.shared.get()).ranged
                if ranged:
                    _advice.advise(self._count, samples, ranged)
        except Exception as error:
            self._stop(error)

    def _before_sample(self, loaded: int) -> None:
        """A worker's first samples open its files, so the rest of their batch can gain already."""
        if self._batches == 1 and _is_power_of_two(loaded):
            self._advise(loaded)

    def _stop(self, error: Exception) -> None:
        self.shared = None
        _notice.say_once("cannot observe a loader's batches", error)

    def _prepare(self, fetcher: Any, settings: Settings) -> Any:
        self._settings = settings
        self._batches += 1
        # A dataset may open its files at any time, but most do so early.
        is_due = _is_power_of_two(self._batches) or self._batches % _BATCHES_BETWEEN_ADVICE == 0
        if not (settings.recorded or (settings.ranged and is_due)):
            return fetcher
        self._start_logs(settings.recorded)
        twin = copy.copy(fetcher)
        twin.dataset = _Timed(fetcher.dataset, fetcher.auto_collation, self._before_sample)
        self._route = self._route or _datasets.router(fetcher.dataset)
        self._timed, self._count = twin.dataset, _advice.count() if is_due else None
        return twin

    def _start_logs(self, recorded: Recorded) -> None:
        thread, stale = threading.get_ident(), time.monotonic() - _LOG_RENEWAL_SECONDS
        for name, points in recorded.values():
            for point in points:
                if self._told_at.get((thread, point), stale) <= stale:
                    self._tell(point, name, ())

    def _report(self, timed: _Timed) -> None:
        assert self._route is not None
        starts: dict[_datasets.Address, list[tuple[int, int]]] = {}
        routes = self._route(_samplers.batch_keys(timed.keys))
        for (address, key), (start, end) in zip(routes, timed.spans()):
            if address in self._settings.recorded:
                own = starts.setdefault(address, [])
                if own and (own[-1][0] == start or own[-2][0] == start):
                    own.pop()  # no other dataset's sample came between
                own += (start, _recordings.number(key)), (end, NO_SAMPLE)
        for address, own in starts.items():
            name, points = self._settings.recorded[address]
            for point in points:
                self._tell(point, name, own)

    def _tell(self, point: str, name: str, starts: Sequence[tuple[int, int]]) -> None:
        """The loader's own process meets the same refusal, and is the one to mention it."""
        if point not in self._refusing:
            self._refusing.add(point)
            with suppress(OSError, _control.Refused):
                _recordings.record(point, name, starts)
                self._refusing.remove(point)
        self._told_at[threading.get_ident(), point] = time.monotonic()


class _Timed:
    """Passes one batch's calls on to a dataset, and notes when each began."""

    def __init__(self, dataset: Any, is_batched: bool, on_call: Callable[[int], None]) -> None:
        self.keys: list[Any] = []
        self._dataset = dataset
        self._is_batched = is_batched
        self._on_call = on_call  # it is told how many samples have been loaded
        self._calls: list[tuple[int, int]] = []  # the time of each, and how many keys it had
        self._loads_singly = _datasets.loads_singly(dataset)
        self.__getitems__ = self._load_all if getattr(dataset, "__getitems__", None) else None

    def __getitem__(self, key: Any) -> Any:
        self._note([key] if self._is_batched else _samplers.keys(key))
        return self._dataset[key]

    def _load_all(self, keys: Any) -> Any:
        if not self._loads_singly:
            self._note(keys if isinstance(keys, (list, tuple)) else [])
            return self._dataset.__getitems__(keys)
        samples = []
        for key in keys:
            self._note([key])
            samples += self._dataset.__getitems__([key])
        return samples

    def _note(self, keys: Sequence[Any]) -> None:
        if keys:
            self._on_call(len(self.keys))
        self.keys += keys
        self._calls.append((time.time_ns(), len(keys)))

    def finish(self) -> None:
        self._note([])

    def spans(self) -> list[tuple[int, int]]:
        """For each key, when the call that loaded it began and ended."""
        calls = zip(self._calls, self._calls[1:])
        return [(start, end) for (start, keys), (end, _) in calls for _ in range(keys)]
