"""Sees what one sample opens, reads and maps on aicache mounts. It lives in a confined fork.

In a real run the sample gets the true bytes. In a dry run an open stops the sample or gives it a
stand-in file, and a read or a map gives it zeros. Only an index of the samples is really read,
whether it is a file of its own or lies among them.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import resource
import sys
from bisect import bisect_right, insort
from typing import Any, NamedTuple, Sequence, Tuple

from . import _faults, _forked, _seccomp
from ._mounts import Mounts, visible
from ._records import suffix
from ._seccomp import MMAP, PREAD, READ, WRITING, call, open_file
from ._shared import unnamed_file

Range = Tuple[str, int, int]

_PAGE = mmap.PAGESIZE
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_BLANK = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
# New maps of a mount are put from here up, where the kernel puts nothing by itself. So an address
# that we remember is never reused for other memory after its map has gone.
_FIRST_MAP_ADDRESS = 1 << 44
_NOT_FOR_DATA = WRITING | os.O_DIRECTORY | os.O_PATH

_MAX_FILLED_PAGES = 32768
_MAX_VIEW_BYTES = 256 << 20

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.madvise.argtypes = _libc.mprotect.argtypes
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Script(NamedTuple):
    """How a dry run answers a sample's opens."""

    depth: int  # the sample is stopped at its open of this many files
    stand_ins: Sequence[tuple[str, bytes]]  # the suffix and contents for each of its files in turn
    ranged: frozenset[str] = frozenset()  # suffixes of files that are opened, to see their reads
    indexes: frozenset[str] = frozenset()  # those among them of files that are really read
    real_below: int = 0  # a shorter read is taken for one of an index within the file, and is real
    sites: _faults.Sites | None = None  # without them, every page of a map is blank


class _Stop(BaseException):
    """Ends a sample. `except Exception` does not catch it."""


class Watcher:
    """Making one confines the process. `run` leaves what it saw in the public attributes."""

    def __init__(self, channel: int) -> None:
        self.opened: list[str] = []
        self.ranges: list[Range] = []
        self.faults: list[_faults.Fault] = []
        self.looked_up: list[Range] = []  # the pages of an index within a map, not in `ranges`
        self.error: BaseException | None = None
        self.runs = 0
        self.short_reads = 0  # made for real by dry runs, in all
        self.runs_with_short_reads = 0
        self._script: Script | None = None
        self._first_peak_bytes = 0
        self._mounts, self._cwd = Mounts(), os.getcwd()
        self._directories: dict[str, bool] = {}
        self._stand_ins: dict[bytes, bytes] = {}
        self._maps = [it for it in _forked.regions(visible()) if self._is_ours(it.path)]
        self._real_maps = list(self._maps)
        self._blank: set[int] = set()  # the starts of the maps that have zeros behind them
        self._addresses: dict[Range, int] = {}
        self._next_address = _FIRST_MAP_ADDRESS
        self._exposed: dict[int, _faults.Site] = {}  # by the address of a page
        self._turns: dict[_faults.Code, int] = {}
        self._filled: set[int] = set()  # the pages of blank maps that have true contents
        self._read_pages: set[tuple[str, int]] = set()
        self._record_sites: set[_faults.Site] = set()  # those that the script does not know
        for region in self._maps:
            _libc.mprotect(region.start, region.end - region.start, 0)
        _seccomp.confine(channel, self._on_open, self._on_call, self._on_fault)
        sys.addaudithook(self._on_audit)

    def run(self, dataset: Any, key: Any, script: Script | None) -> None:
        """Loads one sample: for real, or dry if there is a script."""
        self._script, self.opened, self.ranges, self.error = script, [], [], None
        self.faults, self.looked_up = [], []
        self.runs += 1
        short_reads = self.short_reads
        if script is not None and self._real_maps:
            self._blank_maps(script.indexes)
        try:
            sample = _load(dataset, key)
            if self._maps:
                _read_views(sample)
        except _Stop:
            pass
        except BaseException as error:
            self.error = error.with_traceback(None)
        if self.faults:
            self._note_faults(script and script.sites)
            self._hide_pages()
        self.runs_with_short_reads += self.short_reads > short_reads

    def growth_bytes(self) -> int:
        """How far the peak of this process's memory has risen since the first call."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        self._first_peak_bytes = self._first_peak_bytes or peak
        return peak - self._first_peak_bytes

    def _note_faults(self, sites: _faults.Sites | None) -> None:
        for run in _faults.runs(self.faults):
            path, offset, _ = run[0]
            is_lookup = sites and all(site in sites.lookups for _, _, site in run)
            (self.looked_up if is_lookup else self.ranges).append((path, offset, len(run) * _PAGE))
        if sites and {*self._exposed.values()} - sites.lookups - sites.records - self._record_sites:
            self._record_sites |= _faults.classify([self.faults]).records - sites.lookups

    def _hide_pages(self) -> None:
        pages, self._exposed, self._turns = self._exposed, {}, {}
        for start in (page for page in pages if page - _PAGE not in pages):
            end = start + _PAGE
            while end in pages:
                end += _PAGE
            _libc.mprotect(start, end - start, 0)
        if len(self._filled) > _MAX_FILLED_PAGES:
            self.blank_lookups()

    def blank_lookups(self) -> None:
        """Puts zeros back in the pages that were given their true contents."""
        while self._filled:
            _libc.madvise(self._filled.pop(), _PAGE, mmap.MADV_DONTNEED)

    def _blank_maps(self, indexes: frozenset[str]) -> None:
        """Puts zeros behind each map, but makes those of indexes plainly readable."""
        while self._real_maps:
            region = self._real_maps.pop()
            start, length = region.start, region.end - region.start
            if suffix(region.path) in indexes:
                _libc.mprotect(start, length, mmap.PROT_READ)
            else:
                call(MMAP, start, length, 0, _BLANK | _MAP_FIXED, -1)
                self._blank.add(start)

    def _restore_map(self, region: _forked.Region) -> None:
        descriptor = open_file(os.fsencode(region.path), os.O_RDONLY)
        start, length, flags = region.start, region.end - region.start, mmap.MAP_PRIVATE
        call(MMAP, start, length, 0, flags | _MAP_FIXED, descriptor, region.offset)
        os.close(descriptor)
        self._note_map(region, is_real=True)

    def _note_map(self, region: _forked.Region, is_real: bool) -> None:
        self._filled = {page for page in self._filled if not region.start <= page < region.end}
        if is_real:
            self._blank.discard(region.start)
            self._real_maps.append(region)
        else:
            self._blank.add(region.start)

    def _is_ours(self, name: str) -> bool:
        """Whether a name from /proc is of a file on a mount. `[heap]` is no relative path."""
        return name.startswith("/") and self._is_on_mount(name)

    def _is_on_mount(self, path: str) -> bool:
        directory = path[: path.rfind("/") + 1]
        found = self._directories.get(directory)
        if found is None:
            absolute = os.path.join(self._cwd, directory).rstrip("/") or "/"
            found = self._directories[directory] = self._mounts.find(absolute) is not None
        return found

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Stops a sample at an open from Python, which costs far less than a trapped call."""
        if event == "open":
            script, (path, mode, flags) = self._script, arguments
            if script is None or len(self.opened) + 1 != script.depth or flags & _NOT_FOR_DATA:
                return
            if type(path) is not str:
                if isinstance(path, int):
                    return
                path = os.fsdecode(path)
            # The event of `os.open` has no mode, and leaves out the directory that it starts from.
            is_plain = mode is not None or path.startswith("/")
            if is_plain and self._is_on_mount(path) and path not in self.opened:
                self.opened.append(path)
                raise _Stop

    def _on_call(self, number: int, a: int, b: int, c: int, d: int, e: int, f: int) -> int:
        descriptor = ctypes.c_int(e if number == MMAP else a).value
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        is_index = self._script is not None and suffix(path) in self._script.indexes
        if is_index or not self._is_ours(path):
            return call(number, a, b, c, d, e, f)
        if number == MMAP:
            return self._map(path, descriptor, f, b, d)
        return self._read(path, descriptor, b, c, d if number == PREAD else None)

    def _on_open(self, name: bytes, flags: int) -> int:
        if flags & WRITING:
            return open_file(os.fsencode(os.devnull), os.O_RDWR)
        path, script = os.fsdecode(name), self._script
        if flags & _NOT_FOR_DATA:
            return open_file(name, flags)
        if not self._is_on_mount(path):
            return _seccomp.open_if_harmless(name, flags)
        if script is not None and suffix(path) in script.ranged:
            return open_file(name, flags)
        if path not in self.opened:
            self.opened.append(path)
            if script is not None and len(self.opened) == script.depth:
                return -errno.ENOENT
        return open_file(name, flags) if script is None else self._open_stand_in(path, script)

    def _open_stand_in(self, path: str, script: Script) -> int:
        """A sample that catches its stop and tries again also comes here, and so comes to an end."""
        at, wanted = self.opened.index(path), suffix(path)
        choices = [*script.stand_ins[at : at + 1], *script.stand_ins]
        if not choices:
            return -errno.ENOENT
        contents = next((data for kind, data in choices if kind == wanted), choices[0][1])
        if contents not in self._stand_ins:
            descriptor = unnamed_file()
            os.write(descriptor, contents)
            self._stand_ins[contents] = b"/proc/self/fd/%d" % descriptor
        return open_file(self._stand_ins[contents], os.O_RDONLY)

    def _read(self, path: str, descriptor: int, buffer: int, count: int, at: int | None) -> int:
        offset = os.lseek(descriptor, 0, os.SEEK_CUR) if at is None else at
        if self._script is None or count < self._script.real_below:
            count = call(READ if at is None else PREAD, descriptor, buffer, count, offset)
            if self._script is not None:
                self.short_reads += 1
                return count
        else:
            count = max(0, min(count, os.fstat(descriptor).st_size - offset))
            ctypes.memset(buffer, 0, count)
            if at is None:
                os.lseek(descriptor, count, os.SEEK_CUR)
        if count > 0:
            self._note(path, offset, count)
        return count

    def _note(self, path: str, offset: int, length: int) -> None:
        if self.ranges:
            last_path, start, size = self.ranges[-1]
            if last_path == path and offset <= start + size and start <= offset + length:
                self.ranges.pop()
                end = max(start + size, offset + length)
                offset = min(start, offset)
                length = end - offset
        self.ranges.append((path, offset, length))

    def _map(self, path: str, descriptor: int, offset: int, length: int, flags: int) -> int:
        if flags & _MAP_FIXED:
            return -errno.EPERM
        is_real, key = self._script is None, (path, offset, length)
        backing = (mmap.MAP_PRIVATE, descriptor, offset) if is_real else (_BLANK, -1, 0)
        for wanted in filter(None, (self._addresses.get(key), self._next_address)):
            start = call(MMAP, wanted, length, 0, *backing)
            if start == wanted:
                break
            if start < 0:
                return start
            _libc.munmap(start, length)
        else:
            return -errno.ENOMEM
        region = _forked.Region(start, start + length + -length % _PAGE, "", offset, path)
        if start == self._next_address:
            self._addresses[key], self._next_address = start, region.end
            insort(self._maps, region)
        self._note_map(region, is_real)
        return start

    def _on_fault(self, address: int, code: _faults.Code) -> bool:
        page = address - address % _PAGE
        at = bisect_right(self._maps, (page + 1,)) - 1
        if at < 0 or page >= self._maps[at].end or page in self._exposed:
            return False
        region = self._maps[at]
        if self._script is None and region.start in self._blank:
            self._restore_map(region)
        offset = region.offset + page - region.start
        turn = self._turns.get(code, 0)
        self._turns[code], site = min(turn + 1, _faults.MAX_TURN), (code, turn)
        self.faults.append((region.path, offset, site))
        self._exposed[page] = site
        sites = self._script and self._script.sites
        if sites and page not in self._filled and self._may_look_up(page, site, sites):
            self._fill(page, region.path, offset)
        return bool(_libc.mprotect(page, _PAGE, mmap.PROT_READ) == 0)

    def _may_look_up(self, page: int, site: _faults.Site, sites: _faults.Sites) -> bool:
        """Zeros could crash a lookup, so a new site is taken for one until it runs over pages."""
        if site in sites.records or site in self._record_sites:
            return False
        neighbours = self._exposed.get(page - _PAGE), self._exposed.get(page + _PAGE)
        return site in sites.lookups or site not in neighbours

    def _fill(self, page: int, path: str, offset: int) -> None:
        descriptor = open_file(os.fsencode(path), os.O_RDONLY)
        _libc.mprotect(page, _PAGE, mmap.PROT_READ | mmap.PROT_WRITE)
        call(PREAD, descriptor, page, _PAGE, offset)
        os.close(descriptor)
        self._filled.add(page)
        self.short_reads += (path, offset) not in self._read_pages
        self._read_pages.add((path, offset))


def _load(dataset: Any, key: Any) -> Any:
    """A dataset that a loader reads in batches need have no `__getitem__` of its own."""
    try:
        return dataset[key]
    except (NotImplementedError, TypeError):
        if not hasattr(dataset, "__getitems__"):
            raise
        return dataset.__getitems__([key])


def _read_views(sample: Any) -> None:
    """Reads the arrays of a sample, as collation will: a slice of a map has read nothing yet."""
    if isinstance(sample, (dict, list, tuple)):
        for part in sample.values() if isinstance(sample, dict) else sample:
            _read_views(part)
    elif getattr(sample, "nbytes", 0) > _MAX_VIEW_BYTES:
        return  # collation will take only a part of it
    elif hasattr(sample, "tobytes"):
        sample.tobytes()
    elif hasattr(sample, "data_ptr"):
        sample.clone()
