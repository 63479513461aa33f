"""Foretells the batches that a PyTorch loader will ask for, and leaves its sampler alone.

Torch's own samplers are copied and given private generators, so the copy can run on any thread
and no shared random state is ever touched. Any other sampler is code that might do anything, so
it runs only in a sealed fork of the process.
"""

from __future__ import annotations

import copy
import random
import sys
from typing import Any, Callable, Iterable, Iterator, List, NamedTuple, Optional

from . import _forked

# The batches of this epoch, None, and those of the next epoch where they are knowable.
Batches = Iterator[Optional[List[Any]]]

_MAX_NESTING = 8
_PLAIN_ITERATORS = ("_SingleProcessDataLoaderIter", "_MultiProcessingDataLoaderIter")
_DRAWING_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


class Outlook(NamedTuple):
    """How far to look, and what the job does to its sampler between two epochs."""

    max_indices: int
    advances_epoch: bool
    seeds_workers_from: Any  # the generator from which each new iterator draws a seed, or None


class _Uncopyable(Exception):
    pass


def keys(index: Any, /) -> list[Any]:
    """The dataset indices in one item of a loader's sampler, as plain Python values."""
    if hasattr(index, "tolist"):
        index = index.tolist()
    if not isinstance(index, list):
        return [index]
    if index and hasattr(index[0], "tolist"):
        return [key.tolist() if hasattr(key, "tolist") else key for key in index]
    return index


def batch_keys(batch: Any) -> list[Any]:
    if hasattr(batch, "__next__"):
        raise TypeError("its batches are iterators, which can be read only once")
    return keys(batch if isinstance(batch, list) or hasattr(batch, "tolist") else list(batch))


def key_reader(iterator: Any) -> Callable[[Any], list[Any]]:
    return batch_keys if iterator._auto_collation else keys


def epoch_numbers(sampler: Any) -> list[int]:
    return [link.epoch for link in _numbered_links(sampler)]


def from_copy(iterator: Any, outlook: Outlook) -> Batches | None:
    """Foretells a loader's iterator that has not begun, or returns None if that needs a fork."""
    if type(iterator).__name__ not in _PLAIN_ITERATORS:
        return None
    copier = _Copier(outlook.seeds_workers_from)
    try:
        sampler = copier.copy(iterator._index_sampler)
    except _Uncopyable:
        return None
    outlook = outlook._replace(seeds_workers_from=copier.seeds_workers_from)
    return _run(sampler, sampler, key_reader(iterator), outlook, lambda: copier.used_global_state)


def from_fork(iterator: Any, outlook: Outlook) -> _forked.Stream:
    """Foretells the rest of any loader's iterator, by running that very iterator in a fork."""
    python_state = random.getstate()

    def batches() -> Batches:
        random.setstate(python_state)  # `random` seeds itself anew in a fork
        before = _global_state()
        return _run(
            iterator._index_sampler,
            _rest(iterator._sampler_iter),
            key_reader(iterator),
            outlook,
            lambda: _global_state() != before,
        )

    return _forked.Stream(batches)


def _rest(iterator: Any) -> Iterator[Any]:
    """Calls only `next`, as the loader does: `iter` would rewind some samplers' iterators."""
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return


def _run(
    sampler: Any,
    this_epoch: Iterable[Any],
    read_keys: Callable[[Any], list[Any]],
    outlook: Outlook,
    used_global_state: Callable[[], bool],
) -> Batches:
    numbered = [(link, link.epoch) for link in _numbered_links(sampler)]

    def both_epochs() -> Batches:
        yield from map(read_keys, this_epoch)
        yield None
        if used_global_state():
            return  # training draws from the same state before the next epoch does
        if outlook.advances_epoch:
            for link, epoch in numbered:
                link.set_epoch(epoch + 1)
        if outlook.seeds_workers_from is not None:
            _draw_seed(outlook.seeds_workers_from)
        next_epoch = map(read_keys, _rest(iter(sampler)))
        first = next(next_epoch, None)
        # Some samplers had made all of this epoch's draws before we looked.
        if first is not None and not used_global_state():
            yield first
            yield from next_epoch

    room = outlook.max_indices
    for batch in both_epochs():
        if batch is None:
            yield None
        elif room > 0:
            yield batch
            room -= len(batch) or 1
        else:
            return


def _numbered_links(sampler: Any) -> Iterator[Any]:
    """The samplers of a chain that take an epoch's number."""
    for _ in range(_MAX_NESTING):
        if hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), int):
            yield sampler
        fields = getattr(sampler, "__dict__", {})
        sampler = fields.get("batch_sampler", fields.get("sampler"))


def _draw_seed(generator: Any) -> int:
    torch = sys.modules["torch"]
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def _global_state() -> tuple[Any, ...]:
    numpy_random = sys.modules.get("numpy.random")
    return (
        sys.modules["torch"].get_rng_state().tolist(),
        random.getstate(),
        numpy_random and repr(numpy_random.get_state()),
    )


class _Copier:
    """Copies a chain of torch's own samplers, so that it shares no generator and no dataset."""

    def __init__(self, seeds_workers_from: Any) -> None:
        self._torch = sys.modules["torch"]
        self._loader_generator = seeds_workers_from
        self.seeds_workers_from = None
        self.used_global_state = False

    def copy(self, sampler: Any) -> Any:
        kind = type(sampler)
        if kind in (list, tuple, range):
            return sampler[:]
        origins = (kind.__module__, getattr(getattr(kind, "__iter__", None), "__module__", None))
        if not all(str(origin).startswith("torch.utils.data.") for origin in origins):
            raise _Uncopyable
        twin = copy.copy(sampler)
        if kind.__name__ == "BatchSampler":
            twin.sampler = self.copy(sampler.sampler)
        elif kind.__name__ in _DRAWING_SAMPLERS:
            twin.generator = self._generator(sampler)
        elif kind.__name__ not in ("SequentialSampler", "DistributedSampler"):
            raise _Uncopyable
        for field in ("data_source", "dataset"):
            if field in vars(twin):
                setattr(twin, field, range(len(getattr(sampler, field))))
        return twin

    def _generator(self, sampler: Any) -> Any:
        original = sampler.generator
        if original is None:
            original = self._torch.default_generator
        if original.device.type != "cpu":
            raise _Uncopyable
        self.used_global_state = original is self._torch.default_generator
        twin = self._torch.Generator()
        twin.set_state(original.get_state())
        if original is self._loader_generator:
            self.seeds_workers_from = twin
        if sampler.generator is None and type(sampler).__name__ == "RandomSampler":
            twin.manual_seed(_draw_seed(twin))
        return twin
