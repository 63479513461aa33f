"""Works out, in a confined fork, the cheapest way to foresee what a dataset's samples read.

A few samples, which the job is about to read anyway, are loaded for real and twice. What both
loads touch is what repeats. A recipe is used only if its dry runs of those samples show the same.
A dataset that keeps what it has loaded allows no such check, so it gets the simplest recipe.
"""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from typing import Any, Iterator, NamedTuple, Sequence

from . import _faults, _renaming
from ._datasets import size_of
from ._records import suffix
from ._touches import Range, Script, Watcher

_PROBES = 4
# A file of up to this size, which is one block of the cache, is planned whole, however little of it a sample reads.
_SMALL_FILE_BYTES = 128 << 10
_MAX_STAND_IN_BYTES = 16 << 20
# The CPU time that a dry run of one sample may take: where a cheaper recipe is left, and at all.
_THOROUGH_SECONDS = 0.0005
_MAX_SECONDS = 0.002
# A real load, or a request's dry runs, that takes this much CPU time ends the fork.
_RUNAWAY_SECONDS = 10
_SLACK_SECONDS = 1
_ANSWER_SECONDS = 1
# A dataset that keeps its samples would fill the host with blank ones.
_MAX_GROWTH_BYTES = 1 << 30
_MIN_OVERLAP = 0.75
# A file is taken for an index of another if it is this many times smaller.
_INDEX_RATIO = 16
# Dry runs may make one short read for this many samples, beyond those that any index needs.
_SAMPLES_A_SHORT_READ = 16
_FREE_SHORT_READS = 256
_MAX_REASON_CHARS = 200
_TO_THE_END = 1 << 30
NOTHING_READ = "its samples read nothing from a mount"
_RANDOM = "an index reads something else each time"
_DEPENDS = "what an index reads depends on the data"
_TOO_SLOW = "a dry run takes too long"


class Unforeseeable(Exception):
    """No recipe works for a dataset. `places` are some that its samples were seen to read."""

    def __init__(self, reason: str, places: Sequence[str | Range] = ()) -> None:
        super().__init__(reason, places)
        self.reason, self.places = " ".join(reason.split())[:_MAX_REASON_CHARS], places

    @property
    def can_be_recorded(self) -> bool:
        return self.reason not in (NOTHING_READ, _RANDOM)


class Recipe(NamedTuple):
    """How to turn a dry run into the entry of a sample."""

    script: Script
    kept: Sequence[int] | None  # which of the opened files repeat, if not all of them
    derived: Sequence[tuple[int, _renaming.Renaming]]  # later files, each from an opened one
    has_ranges: bool
    unforeseen: Sequence[str | Range] = ()  # what the first samples read beyond their dry runs
    needs_warming: bool = False  # whether a process's first load opens what later ones rely on

    def foresee(self, watcher: Watcher, dataset: Any, key: Any) -> list[str | Range]:
        watcher.run(dataset, key, self.script)
        opened = watcher.opened[: self.script.depth]
        places: list[Any] = opened[:]
        if self.kept is not None:
            places = [opened[at] for at in self.kept if at < len(opened)]
        for at, renaming in self.derived:
            path = renaming.apply(opened[at]) if at < len(opened) else None
            if path is not None:
                places.append(path)
        return places + watcher.ranges if self.has_ranges else places


class _Probe(NamedTuple):
    """What the real loads of one sample touched."""

    key: Any
    files: list[str | None]  # those read whole, in order, with None for one that did not repeat
    ranges: list[Range]
    faults: list[_faults.Fault]
    is_random: bool
    is_kept: bool  # whether the second load touched nothing
    is_steady: bool  # whether both loads touched the same

    @property
    def places(self) -> list[str | Range]:
        return [*filter(None, self.files), *self.ranges]


def _limit_cpu() -> None:
    """Ends this process if it computes for long before the next call."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, _RUNAWAY_SECONDS)


def study(watcher: Watcher, dataset: Any, keys: Sequence[Any]) -> Recipe:
    """Finds a recipe from the first few of `keys`, or else from the last few.

    The job is loading the first at this moment, and may have saved copies that it now reads instead.
    """
    distinct = list({repr(key): key for key in keys}.values())
    try:
        return _study(watcher, dataset, distinct[:_PROBES])
    except Unforeseeable as error:
        if error.reason not in (NOTHING_READ, _DEPENDS) or len(distinct) <= _PROBES:
            raise
        with suppress(Unforeseeable):
            recipe = _study(watcher, dataset, distinct[_PROBES:][-_PROBES:])
            return recipe._replace(needs_warming=True)
        raise


def warm(watcher: Watcher, dataset: Any, key: Any) -> None:
    """Loads a sample for real, so that the dataset opens what all of its samples use."""
    _load(watcher, dataset, key)


def _study(watcher: Watcher, dataset: Any, keys: Sequence[Any]) -> Recipe:
    probes = [_probe(watcher, dataset, key) for key in keys]
    if not any(probe.places for probe in probes):
        if watcher.error is not None:
            error = watcher.error
            raise Unforeseeable(f"a dry run fails with {type(error).__name__}: {error}")
        is_random = any(probe.is_random for probe in probes)
        raise Unforeseeable(_RANDOM if is_random else NOTHING_READ)
    try:
        return _choose(watcher, dataset, probes)._replace(needs_warming=not probes[0].is_steady)
    except Unforeseeable as error:
        places = [place for probe in probes for place in probe.places]
        raise Unforeseeable(error.reason, places) from None


def _choose(watcher: Watcher, dataset: Any, probes: list[_Probe]) -> Recipe:
    if all(probe.is_kept for probe in probes):
        # The first load may also have opened what the dataset needs only once.
        return _unchecked_recipe(probes[1:] or probes)
    reason = _DEPENDS
    for recipe, seconds in _recipes(probes):
        # The first round copies pages of the fork and fills caches, so only the second is timed.
        if all(_agrees(recipe, watcher, dataset, probe) for probe in probes):
            costs = []
            for probe in probes:
                start = time.process_time()
                if not _agrees(recipe, watcher, dataset, probe):
                    break
                costs.append(time.process_time() - start)
            else:
                if min(costs) <= seconds:
                    recipe = _with_fewest_lookups(recipe, watcher, dataset, probes)
                    return recipe._replace(unforeseen=_unforeseen(recipe, watcher, dataset, probes))
                reason = _TOO_SLOW
    raise Unforeseeable(reason)


def foresee(watcher: Watcher, dataset: Any, keys: Sequence[Any], recipe: Recipe) -> list[Any]:
    """The entry of each key, or of the first few if they wait for the source.

    A lone path is not put in a list, which makes it quicker to send.
    """
    _limit_cpu()
    began, answer_at = time.process_time(), time.monotonic() + _ANSWER_SECONDS
    entries = []
    for key in keys:
        entries.append(recipe.foresee(watcher, dataset, key))
        if watcher.short_reads:
            if _reads_too_much(watcher, dataset):
                raise Unforeseeable(_DEPENDS)
            if time.monotonic() > answer_at:
                break
    if watcher.growth_bytes() > _MAX_GROWTH_BYTES:
        raise Unforeseeable("a dry run takes too much memory")
    if time.process_time() > began + _SLACK_SECONDS + _MAX_SECONDS * len(entries):
        raise Unforeseeable(_TOO_SLOW)
    return [e[0] if len(e) == 1 and type(e[0]) is str else e for e in entries]


def _reads_too_much(watcher: Watcher, dataset: Any) -> bool:
    """Whether the index that dry runs read is too large a part of the dataset to be one.

    At first nearly every sample needs a new piece of a large index. How many need none tells its
    size, as shared birthdays tell the length of the year.
    """
    if watcher.short_reads <= _FREE_SHORT_READS:
        return False
    needy = watcher.runs_with_short_reads
    pieces = watcher.short_reads * max(1, needy / (2 * (watcher.runs - needy + 1)))
    samples = max(watcher.runs, size_of(dataset) or 0)
    return pieces > _FREE_SHORT_READS + samples / _SAMPLES_A_SHORT_READ


def _probe(watcher: Watcher, dataset: Any, key: Any) -> _Probe:
    first_files, first_ranges = _load(watcher, dataset, key)
    files, ranges = _load(watcher, dataset, key)
    is_kept, is_steady = not files and not ranges, (files, ranges) == (first_files, first_ranges)
    if is_kept:
        files, ranges = first_files, first_ranges
    repeated = [path if path in first_files else None for path in files]
    steady = [part for part in ranges if 2 * _overlap([part], first_ranges) > part[2]]
    is_random = None in repeated or steady != ranges
    return _Probe(key, repeated, steady, watcher.faults, is_random, is_kept, is_steady)


def _load(watcher: Watcher, dataset: Any, key: Any) -> tuple[list[str], list[Range]]:
    """The files that a real load reads whole, and the ranges that it reads of others."""
    _limit_cpu()
    watcher.run(dataset, key, None)
    files, ranges = [], watcher.ranges
    for path in watcher.opened:
        real, size = os.path.realpath(path), _size(path)
        read = sum(length for name, _, length in ranges if name == real)
        if size <= _SMALL_FILE_BYTES or 2 * read >= size:
            files.append(path)
            ranges = [part for part in ranges if part[0] != real]
    return files, ranges


def _recipes(probes: list[_Probe]) -> Iterator[tuple[Recipe, float]]:
    """The recipes to try, best first, each with the CPU time that it may take for a sample."""
    ranged = frozenset(suffix(path) for probe in probes for path, _, _ in probe.ranges)
    fullest = max((probe.files for probe in probes), key=len)
    stand_ins = _stand_ins([path for path in fullest if path])
    count = min(len(probe.files) for probe in probes)
    steady = [at for at in range(count) if all(probe.files[at] for probe in probes)]
    is_random = any(probe.is_random for probe in probes)
    if ranged or (count < len(fullest) and not is_random):
        script = Script(_TO_THE_END, stand_ins, ranged, _indexes(probes))
        for sites in _sites(probes, script):
            kept = steady if is_random else None
            recipe = Recipe(script._replace(sites=sites), kept, (), bool(ranged))
            yield recipe, _THOROUGH_SECONDS if steady else _MAX_SECONDS
    renamings = {
        (source, at): _renaming.find([(str(p.files[source]), str(p.files[at])) for p in probes])
        for source in steady[:2]
        for at in steady
        if at > source and len(probes) > 1
    }

    def stopping_at(last: int) -> Recipe:
        kept = [at for at in steady if at <= last]
        derived = {
            at: (source, renaming)
            for (source, at), renaming in renamings.items()
            if renaming is not None and source <= last < at
        }
        script = Script(last + 1, stand_ins)
        return Recipe(script, None if len(kept) > last else kept, list(derived.values()), False)

    for last in steady:
        recipe = stopping_at(last)
        if len(recipe.derived) == sum(at > last for at in steady):
            if last > steady[0]:
                yield recipe, _THOROUGH_SECONDS
            break
    if steady:
        yield stopping_at(steady[0]), _MAX_SECONDS


def _sites(probes: list[_Probe], script: Script) -> list[_faults.Sites | None]:
    """The ways to answer page faults, in the order in which to try them."""
    samples = [[it for it in p.faults if suffix(it[0]) not in script.indexes] for p in probes]
    sites = _faults.classify(samples)
    if not sites.lookups:
        return [None]
    return [sites, None] if _is_tree(probes, sites) else [None, sites]


def _is_tree(probes: list[_Probe], sites: _faults.Sites) -> bool:
    """Whether all lookups pass through one page. Zeros could leave a tree broken for good."""
    pages = [{fault[:2] for fault in it.faults if fault[2] in sites.lookups} for it in probes]
    return bool(set.intersection(*pages))


def _with_fewest_lookups(
    recipe: Recipe, watcher: Watcher, dataset: Any, probes: list[_Probe]
) -> Recipe:
    """Gives zeros to each site whose contents lead nowhere, such as a row's short column."""

    def pages(recipe: Recipe) -> list[set[tuple[str, int]]]:
        watcher.blank_lookups()
        found = []
        for probe in probes:
            recipe.foresee(watcher, dataset, probe.key)
            found.append({fault[:2] for fault in watcher.faults})
        return found

    sites = recipe.script.sites
    if sites is None or _is_tree(probes, sites):
        return recipe
    expected = pages(recipe)
    for site in sorted(sites.lookups):
        fewer = _faults.Sites(sites.lookups - {site}, sites.records | {site})
        simpler = recipe._replace(script=recipe.script._replace(sites=fewer))
        if pages(simpler) == expected:
            recipe, sites = simpler, fewer
    return recipe


def _unchecked_recipe(probes: list[_Probe]) -> Recipe:
    """Foresees the first file, or else the long reads, which is what a chunk cache keeps."""
    if all(probe.files for probe in probes):
        *_, (recipe, _) = _recipes(probes)
        return recipe
    if not all(probe.ranges for probe in probes):
        raise Unforeseeable(_DEPENDS)
    ranged = frozenset(suffix(path) for probe in probes for path, _, _ in probe.ranges)
    shortest = min(probe.ranges[-1][2] for probe in probes)
    return Recipe(Script(_TO_THE_END, (), ranged, real_below=shortest // 2), None, (), True)


def _indexes(probes: list[_Probe]) -> frozenset[str]:
    """The suffixes of the files that are read in part and are far smaller than the largest."""
    sizes: dict[str, int] = {}
    for path in {path for probe in probes for path, _, _ in probe.ranges}:
        sizes[suffix(path)] = max(sizes.get(suffix(path), 0), _size(path))
    largest = max(sizes.values(), default=0)
    return frozenset(kind for kind, size in sizes.items() if size * _INDEX_RATIO < largest)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _stand_ins(paths: list[str]) -> list[tuple[str, bytes]]:
    found, left = [], _MAX_STAND_IN_BYTES
    for path in paths:
        contents = b""
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size <= left:
                contents = file.readall()
        found.append((suffix(path), contents))
        left -= len(contents)
    return found


def _agrees(recipe: Recipe, watcher: Watcher, dataset: Any, probe: _Probe) -> bool:
    """Whether a dry run names only what was read, and most of the bytes if it has ranges."""
    places = recipe.foresee(watcher, dataset, probe.key)
    files = [place for place in places if isinstance(place, str)]
    ranges = [place for place in places if not isinstance(place, str)]
    if not set(files) <= set(probe.files):
        return False
    if not ranges:
        return bool(files) or not probe.places
    ranges += watcher.looked_up
    real = [part for part in probe.ranges if suffix(part[0]) not in recipe.script.indexes]
    foreseen, read = (sum(part[2] for part in parts) for parts in (ranges, real))
    return _overlap(ranges, real) >= _MIN_OVERLAP * max(foreseen, read)


def _unforeseen(
    recipe: Recipe, watcher: Watcher, dataset: Any, probes: list[_Probe]
) -> list[str | Range]:
    """The files, and the ranges of a recipe without any, that dry runs of the probes leave out."""
    missed: list[str | Range] = []
    by_chance = {at for probe in probes for at, path in enumerate(probe.files) if path is None}
    for probe in probes:
        foreseen = recipe.foresee(watcher, dataset, probe.key)
        files = (path for at, path in enumerate(probe.files) if at not in by_chance)
        missed += [path for path in files if path and path not in foreseen]
        missed += [] if recipe.has_ranges else probe.ranges
    # A file that every sample reads stays in the page cache.
    return [place for place in missed if missed.count(place) == 1]


def _overlap(ours: list[Range], theirs: list[Range]) -> int:
    return sum(
        max(0, min(start + length, other_start + other_length) - max(start, other_start))
        for path, start, length in ours
        for other_path, other_start, other_length in theirs
        if path == other_path
    )
