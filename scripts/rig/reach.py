"""Measures aicache against its targets, each case with a source and a cache of its own.

Name cases or groups to run them; name none to see the list. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import time

from . import rig
from .cases import GROUPS
from .figure import Case
from .system import cpu_seconds, is_mounted, status_bytes


def measure(name: str, case: Case, options: argparse.Namespace) -> bool:
    print(name, flush=True)
    started, met = time.monotonic(), True
    try:
        with rig.Rig(options) as bench:
            for figure in case(bench):
                print(figure, flush=True)
                met &= not figure.missed
            costs = f"testbed {cpu_seconds(bench.testbed.process.pid):.1f} s of CPU"
            for mount in (it for it in bench.mounts if is_mounted(it.root)):
                stats = mount.stats()
                peak = status_bytes(stats["pid"], "VmHWM") >> 20
                costs += f"; aicache {cpu_seconds(stats['pid']):.1f} s of CPU, {peak} MiB"
                if options.stats:
                    print(json.dumps(stats))
    except (OSError, RuntimeError) as error:
        print(f"  FAIL {error}", flush=True)
        return False
    print(f"       ({time.monotonic() - started:.0f} s; {costs})", flush=True)
    return met


def main() -> int:
    parser = rig.parser(__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CASE", help="a case, a group, or `all`")
    add("--epochs", type=int, default=2, help="steady epochs to measure (%(default)s)")
    add("--outage", type=float, default=300, help="seconds that the source is gone (%(default)s)")
    add("--stats", action="store_true", help="print each mount's final `stats --json`")
    return run_named(parser, GROUPS)


def run_named(parser: argparse.ArgumentParser, groups: dict[str, dict[str, Case]]) -> int:
    options = rig.parse(parser)
    everything = {name: case for group in groups.values() for name, case in group.items()}
    known = {"all": everything} | groups | {name: {name: it} for name, it in everything.items()}
    for name in options.names:
        if name not in known:
            parser.error(f"no case or group is called {name}; name none to see the list")
    if not options.names:
        for group, cases in groups.items():
            print(f"{group}: {' '.join(cases)}")
    chosen = [item for name in options.names for item in known[name].items()]
    met = [measure(name, case, options) for name, case in chosen]
    return 0 if all(met) else 1
