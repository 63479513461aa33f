"""`aicache testbed` as a child process: the source that every measurement reads."""

from __future__ import annotations

import dataclasses
import http.client
import json
import subprocess
from pathlib import Path
from typing import Any

from .dataset import Sample, Series, Tape

BUCKET = "data"
REGION = "us-east-1"


class Testbed:
    """One bucket, at `endpoint` and as the slow directory `directory`."""

    def __init__(self, binary: Path, directory: Path) -> None:
        self.directory = directory
        self.process = subprocess.Popen(
            [binary, "testbed", "--directory", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # It unmounts when its input closes, which a Ctrl-C must not forestall.
            start_new_session=True,
        )
        assert self.process.stdout
        self.endpoint: str = self.process.stdout.readline().strip()
        if not self.endpoint:
            raise RuntimeError("the testbed did not start")
        self.address = self.endpoint.removeprefix("http://")
        self.tape = Tape(self._ask("tape"))

    def close(self) -> None:
        self.process.communicate()

    def generate(self, series: Series) -> None:
        self._ask("generate", dataclasses.asdict(series))

    def put(self, sample: Sample) -> None:
        self._ask("put", sample._asdict())

    def upload(self, key: str, path: Path) -> None:
        """The testbed keeps the file's bytes in memory."""
        self._request("PUT", f"/{BUCKET}/{key}", path.read_bytes())

    def enable_versioning(self) -> None:
        self._ask("enable-versioning")

    def set_link(self, latency_ms: float = 0, rate: float = 0) -> None:
        """A rate of zero is no limit."""
        self._ask("link", {"latency_ms": latency_ms, "bytes_per_second": int(rate)})

    def set_faults(self, **faults: object) -> None:
        """Takes the fields of src/testbed/faults.rs. With none, the source is healthy again."""
        self._ask("faults", faults)

    def counters(self) -> dict[str, int]:
        return dict(json.loads(self._ask("counters")))

    def take_counters(self) -> dict[str, int]:
        """Also starts them again from zero."""
        return dict(json.loads(self._ask("take-counters")))

    def _ask(self, command: str, argument: Any = None) -> bytes:
        return self._request("POST", f"/_testbed/{command}", json.dumps(argument).encode())

    def _request(self, method: str, path: str, content: bytes) -> bytes:
        connection = http.client.HTTPConnection(self.address)
        try:
            connection.request(method, path, content)
            response = connection.getresponse()
            body = response.read()
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"testbed {path}: {body.decode()}")
        return body
