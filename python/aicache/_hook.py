"""Patches PyTorch's loader module when the job imports it, and never imports it itself.

It also takes an early place among the hooks that run in a fork, which run in order of registration.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

_LOADER_MODULE = "torch.utils.data.dataloader"

# For each thread that is making one of the client's forks, what that fork does first.
first_in_fork: dict[int, Callable[[], None]] = {}


def _after_fork() -> None:
    first = first_in_fork.get(get_ident())
    first_in_fork.clear()
    if first is not None:
        first()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def install() -> None:
    if _LOADER_MODULE in sys.modules:
        _patch(sys.modules[_LOADER_MODULE])
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _patch(module: ModuleType) -> None:
    from . import _notice

    with _notice.contained("cannot observe the loaders of this version of torch"):
        from . import _loaders

        _loaders.patch(module)


class _Finder:
    """Lets the other finders find the module, and patches it once it has run."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _LOADER_MODULE or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _patch(module)


_FINDER = _Finder()
