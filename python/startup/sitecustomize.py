"""Run by every Python that `aicache run` starts: installs the client, then the job's own hook.

Any Python may find this file, so it keeps to syntax that all of them parse.
"""

import os
import sys


def _run_hidden_sitecustomize():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    hidden = [(at, entry) for at, entry in enumerate(sys.path) if os.path.abspath(entry) == here]
    for at, _ in reversed(hidden):
        del sys.path[at]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        for at, entry in hidden:
            sys.path.insert(at, entry)


if sys.version_info >= (3, 8):  # noqa: UP036
    import aicache

    aicache.install()
_run_hidden_sitecustomize()
