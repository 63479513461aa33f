"""Maps a dataset's indices to what they read, without reading a sample.

Classes are recognised by name, so that torchvision is never imported.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import Any, Callable, List

from ._records import Entry

Locator = Callable[[List[Any]], List[Entry]]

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


def locator(dataset: Any, learn: Callable[[Any], Locator]) -> Locator:
    """A function from indices to their entries. `learn` gives one for each unknown dataset."""
    attachment = getattr(dataset, "__dict__", {}).get(_ATTRIBUTE)
    if isinstance(attachment, _Attachment):
        return lambda indices: [attachment.locate(index) for index in indices]
    classes = {(c.__module__.partition(".")[0], c.__name__) for c in type(dataset).__mro__}
    if ("torchvision", "DatasetFolder") in classes:
        samples = dataset.samples
        return lambda indices: [samples[index][0] for index in indices]
    if ("torch", "Subset") in classes:
        return _subset(locator(dataset.dataset, learn), dataset.indices)
    if ("torch", "ConcatDataset") in classes:
        parts = [locator(part, learn) for part in dataset.datasets]
        return _concatenation(parts, [0, *dataset.cumulative_sizes])
    return learn(dataset)


def _subset(inner: Locator, chosen: Any) -> Locator:
    if hasattr(chosen, "tolist"):
        return lambda indices: inner(chosen[indices].tolist())
    return lambda indices: inner([chosen[index] for index in indices])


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
