"""Tells the user, once, why the client stepped aside.

It logs rather than warns, because a job may have turned warnings into errors.
"""

from __future__ import annotations

import logging
from contextlib import contextmanager
from typing import Iterator

_said: set[str] = set()


def say_once(what: str, why: object) -> None:
    if what not in _said:
        _said.add(what)
        logging.getLogger("aicache").warning("aicache: %s: %s", what, why)


def text_of(error: Exception) -> str:
    return str(error) or type(error).__name__


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Turns an exception into a notice that begins with `what`."""
    try:
        yield
    except Exception as error:
        say_once(what, text_of(error))
