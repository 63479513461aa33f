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


def locator(dataset: Any) -> Locator | None:
    """A function from a batch of indices to their entries, or None for an unknown dataset."""
    attachment = getattr(dataset, "__dict__", {}).get(_ATTRIBUTE)
    if isinstance(attachment, _Attachment):
        return lambda indices: [attachment.locate(index) for index in indices]
    classes = {(c.__module__.partition(".")[0], c.__name__) for c in type(dataset).__mro__}
    if ("torchvision", "DatasetFolder") in classes:
        samples = dataset.samples
        return lambda indices: [samples[index][0] for index in indices]
    if ("torch", "Subset") in classes:
        return _subset(dataset)
    if ("torch", "ConcatDataset") in classes:
        return _concatenation(dataset)
    return None


def _subset(dataset: Any) -> Locator | None:
    inner, chosen = locator(dataset.dataset), dataset.indices
    if inner is None:
        return None
    if hasattr(chosen, "tolist"):
        return lambda indices: inner(chosen[indices].tolist())
    return lambda indices: inner([chosen[index] for index in indices])


def _concatenation(dataset: Any) -> Locator | None:
    parts = [locator(part) for part in dataset.datasets]
    if not any(parts):
        return None
    starts = [0, *dataset.cumulative_sizes]

    def locate(index: int) -> Entry:
        index %= starts[-1]
        which = bisect_right(starts, index) - 1
        part = parts[which]
        return None if part is None else part([index - starts[which]])[0]

    return lambda indices: [locate(index) for index in indices]
