"""Runs real frameworks against real MinIO through a mount, and compares them with local files.

Name cases or groups to run them; name none to see the list. What a case needs is installed on first
use, with micromamba from conda-forge and with pip. Exits with 1 if a case fails or misses a target.
"""

from __future__ import annotations

import os
from pathlib import Path

from .. import reach, rig
from . import monitoring, ranges, same, speed

GROUPS = {
    "speed": speed.CASES | ranges.CASES,
    "loaders": same.LOADERS,
    "datasets": same.DATASETS,
    "formats": same.FORMATS,
    "monitoring": monitoring.CASES,
}


def main() -> int:
    parser = rig.parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="a case, a group, or `all`")
    add(
        "--environments",
        type=Path,
        default=os.environ.get("AICACHE_ENVIRONMENTS", rig.TARGET / "environments"),
        help="where programs are installed (default: $AICACHE_ENVIRONMENTS, or %(default)s)",
    )
    add("--tree-client", action="store_true", help="use python/, not the binary's own client")
    add("--stats", action="store_true", help="print each mount's final `stats --json`")
    return reach.run_named(parser, GROUPS)
