"""Runs aicache against real object stores on loopback, as sources and as a shared cache.

Name cases or groups to run them; name none to see the list. The servers are installed on first
use, with micromamba and, for Azurite, npm. Exits with 1 if a check fails or a target is missed.
"""

from __future__ import annotations

import os
from pathlib import Path

from .. import rig
from ..reach import run_named
from . import shared, sources


def main() -> int:
    parser = rig.parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="a case, a group, or `all`")
    home = os.environ.get("AICACHE_ENVIRONMENTS", rig.TARGET / "environments")
    add("--environments", type=Path, default=home, help="for the servers (%(default)s)")
    add("--link", type=float, default=15, help="MB/s of the source's link (%(default)s)")
    add("--stats", action="store_true", help="print each mount's final `stats --json`")
    return run_named(parser, {"sources": sources.CASES, "shared": shared.CASES})
