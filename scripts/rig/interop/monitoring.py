"""The shipped rules and dashboard, against real promtool and a Prometheus that scrapes a mount."""

from __future__ import annotations

import json
import shutil
import subprocess
import urllib.parse
import urllib.request
from typing import Any

from ..dataset import MB
from ..figure import COUNT, Case, Figure, Figures
from ..mount import SMALL_DISK, SMALL_RAM, tier_flags
from ..rig import Rig
from ..system import run, wait_until
from .jobs import REPOSITORY
from .minio import LOOPBACK, answers, free_port, start_server

SHIPPED = REPOSITORY / "packaging/monitoring"


def get(port: int, path: str) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{LOOPBACK}:{port}{path}") as response:
        return bytes(response.read())


def prometheus(rig: Rig) -> Figures:
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        raise RuntimeError(
            "prometheus and promtool must be on PATH (Debian: apt install prometheus)"
        )
    run("promtool", "check", "rules", SHIPPED / "alerts.yml")
    run("promtool", "test", "rules", SHIPPED / "alerts.test.yml")

    series, exported, port = rig.dataset(), free_port(), free_port()
    rig.testbed.set_link(20, 100 * MB)
    mount = rig.mount(*tier_flags(SMALL_RAM, SMALL_DISK), "--metrics", str(exported))
    page = get(exported, "/metrics")
    lint = subprocess.run(["promtool", "check", "metrics"], input=page, check=False)
    yield Figure("status of `promtool check metrics`", lint.returncode, COUNT, most=0)

    target = {"job_name": "aicache", "static_configs": [{"targets": [f"{LOOPBACK}:{exported}"]}]}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(SHIPPED / "alerts.yml")],
        "scrape_configs": [target],
    }
    config = rig.home / "prometheus.yml"
    config.write_text(json.dumps(settings))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={rig.directory('tsdb')}"]
    start_server(rig, ["prometheus", *flags, f"--web.listen-address={LOOPBACK}:{port}"], {})
    wait_until("Prometheus is ready", lambda: answers(port, "/-/ready"))

    def ask(expression: str) -> Any:
        text = expression.replace("$instance", ".*").replace("$__rate_interval", "1m")
        reply = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": text}))
        return [float(found["value"][1]) for found in json.loads(reply)["data"]["result"]]

    wait_until("the mount is scraped", lambda: ask("aicache_info"))
    order = series.shuffled(0)
    mount.plan([order])
    rig.readers().epoch(mount.root, order, drop=True)
    wait_until(
        "Prometheus has seen the epoch",
        lambda: ask("aicache_source_fetched_bytes_total")[0] >= series.total_bytes,
    )

    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [query["expr"] for panel in panels for query in panel["targets"]]
    answered = sum(1 for query in queries if ask(query))
    yield Figure("queries of the dashboard that have data", answered, COUNT, least=len(queries))
    (group,) = json.loads(get(port, "/api/v1/rules"))["data"]["groups"]
    calm = [rule for rule in group["rules"] if rule["health"] == "ok" and rule["state"] != "firing"]
    yield Figure("rules that run and do not fire", len(calm), COUNT, least=len(group["rules"]))


CASES: dict[str, Case] = {"prometheus": prometheus}
