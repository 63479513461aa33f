"""Maps a dataset's indices to what they read, without reading a sample.

Classes are recognised by name, so that torchvision is never imported.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, Callable, List, Tuple

from ._records import Entry
from ._samplers import keys

Locator = Callable[[List[Any]], List[Entry]]
# Which part is taken of each concatenation, on the way from a loader's dataset to one within it.
Address = Tuple[int, ...]

ATTACH, SAMPLES = "attach", "samples"
_ATTRIBUTE = "_aicache_attachment"


class _Attachment:
    """Lives in its dataset, so that a `locate` that refers to the dataset does not keep it alive."""

    def __init__(self, locate: Callable[[Any], Entry]) -> None:
        self.locate = locate

    def __reduce__(self) -> tuple[Any, ...]:
        # Spawned workers get the dataset by pickle, which would fail on a lambda.
        return tuple, ()


def attach(dataset: object, locate: Callable[[Any], Entry]) -> None:
    if not callable(locate):
        raise TypeError("locate must be a function of an index")
    if not hasattr(dataset, "__dict__"):
        raise TypeError("it takes no attributes, so use an instance of a subclass")
    vars(dataset)[_ATTRIBUTE] = _Attachment(locate)


def size_of(dataset: Any) -> int | None:
    """A dataset that is read through a sampler need have no length."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def method(dataset: Any) -> str | None:
    """How a dataset says what its samples read, if it does."""
    if isinstance(getattr(dataset, "__dict__", {}).get(_ATTRIBUTE), _Attachment):
        return ATTACH
    return SAMPLES if _is_a(dataset, "torchvision", "DatasetFolder") else None


def given(dataset: Any) -> Locator:
    """The locator of a dataset that has a `method`."""
    if method(dataset) == ATTACH:
        locate = vars(dataset)[_ATTRIBUTE].locate
        return lambda indices: [locate(index) for index in indices]
    samples = dataset.samples
    return lambda indices: [samples[index][0] for index in indices]


def locator(
    dataset: Any, of_leaf: Callable[[Address, Any], Locator], address: Address = ()
) -> Locator:
    """Follows subsets and concatenations to their parts, for each of which it calls `of_leaf`."""
    if method(dataset) is None:
        if _is_a(dataset, "torch", "Subset"):
            return _subset(locator(dataset.dataset, of_leaf, address), dataset.indices)
        if _is_a(dataset, "torch", "ConcatDataset"):
            parts = [locator(it, of_leaf, (*address, n)) for n, it in enumerate(dataset.datasets)]
            return _concatenation(parts, [0, *dataset.cumulative_sizes])
    return of_leaf(address, dataset)


def leaves(dataset: Any) -> dict[Address, Any]:
    """The datasets that `locator` would come to."""
    found = {}

    def note(address: Address, leaf: Any) -> Locator:
        found[address] = leaf
        return list

    locator(dataset, note)
    return found


def router(dataset: Any) -> Callable[[list[Any]], list[Any]]:
    """A function that gives, for each index, the address of its part and its index there."""

    def of_leaf(address: Address, _: Any) -> Callable[[list[Any]], list[Any]]:
        return lambda indices: [(address, index) for index in indices]

    return locator(dataset, of_leaf)


def loads_singly(dataset: Any) -> bool:
    """Whether `__getitems__` is only that of `Subset`, which loads one sample after another."""
    while load := getattr(dataset, "__getitems__", None):
        if getattr(load, "__qualname__", None) != "Subset.__getitems__":
            return False
        if not str(load.__module__).startswith("torch."):
            return False
        dataset = dataset.dataset
    return True


def _is_a(dataset: Any, package: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(dataset).__mro__
    )


def _subset(inner: Locator, chosen: Any) -> Locator:
    if hasattr(chosen, "tolist"):
        return lambda indices: inner(chosen[indices].tolist())
    return lambda indices: inner(keys([chosen[index] for index in indices]))


def _concatenation(parts: list[Locator], starts: list[int]) -> Locator:
    def locate(indices: list[int]) -> list[Entry]:
        owners = []
        shares: dict[int, list[int]] = {}
        for index in indices:
            index %= starts[-1]
            which = bisect_right(starts, index) - 1
            owners.append(which)
            shares.setdefault(which, []).append(index - starts[which])
        entries = {which: iter(parts[which](share)) for which, share in shares.items()}
        return [next(entries[which]) for which in owners]

    return locate
