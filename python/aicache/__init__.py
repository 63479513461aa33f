"""Tells an aicache mount in which order a training job will read its samples.

Nothing here raises into the job, waits for the daemon, or changes the job's order or random state.
Off an aicache mount it does nothing. `aicache run` imports this package into every Python process
of a job, so the modules that do the work are imported only once there is work.
"""

from __future__ import annotations

from . import _hook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, TypeVar

    from ._records import Entry

    Dataset = TypeVar("Dataset")

__all__ = ["Plan", "attach", "install", "plan"]


def install() -> None:
    """Makes every PyTorch `DataLoader` of this process report its order from its next epoch on.

    It may be called before or after `import torch`, and more than once. It does not import torch.
    """
    _hook.install()


def attach(dataset: Dataset, locate: Callable[[Any], Entry]) -> Dataset:
    """Says what `dataset[index]` reads, calls `install()`, and returns `dataset`.

    `locate(index)` returns a path, a tuple `(path, offset, length)`, a list of those, or None.
    It is called on a background thread, so it should be quick and draw no random numbers.
    A copy of the dataset that was made by pickling is not attached.
    """
    from . import _datasets, _notice

    with _notice.contained(f"cannot attach to a {type(dataset).__name__}"):
        _datasets.attach(dataset, locate)
    install()
    return dataset


def plan(paths: Iterable[Entry], *later: Iterable[Entry], name: str | None = None) -> Plan:
    """Prefetches `paths` in that order, and then each of the `later` epochs. Returns at once.

    An entry is a path, a tuple `(path, offset, length)`, or a list of those.
    A plan with a `name` replaces this process's earlier plan of that name, and is dropped when the
    process exits. One without joins the others, and lapses when nobody follows it.
    """
    from . import _notice

    handle = Plan()
    with _notice.contained("cannot plan these paths"):
        from . import _listed

        handle._order = _listed.submit((paths, *later), name)
    return handle


class Plan:
    """What `plan()` returns. Dropping it does not drop the plan."""

    _order: Any = None

    def position(self, count: int) -> None:
        """Says that the first `count` entries of a named plan, across its epochs, have been read.

        The daemon follows the reads that it sees, so this matters only where the kernel's page
        cache answers most of them. It costs an assignment.
        """
        if self._order is not None:
            self._order.count = count

    def forget(self) -> None:
        """Drops a named plan, which frees its place in the cache."""
        if self._order is not None:
            self._order.withdrawn = True
