"""Real stores on loopback, each with one empty bucket, dummy credentials and no telemetry."""

from __future__ import annotations

import base64
import json
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from ..interop.environments import MINIO, Environment
from ..interop.minio import LOOPBACK, Minio, free_port
from ..rig import Rig
from ..system import isolated_environment, run, wait_until
from ..testbed import BUCKET, REGION

SEAWEEDFS = Environment("seaweedfs", "seaweedfs")
GARAGE = Environment("garage", "garage")
AZURITE = "azurite@3.35.0"
ACCOUNT = "account"
# The only form that Garage takes.
GARAGE_KEY, GARAGE_SECRET = "GK" + "0" * 24, "0" * 64


@dataclass
class Server:
    scheme: str
    port: int
    # What a client adds to its environment, to be let in and to be refused.
    right: dict[str, str]
    wrong: dict[str, str]

    def endpoint(self, port: int | None = None) -> str:
        account = f"/{ACCOUNT}" if self.scheme == "az" else ""
        return f"http://{LOOPBACK}:{port or self.port}{account}"

    def source(self, port: int | None = None) -> list[str]:
        return [f"{self.scheme}://{BUCKET}", "--endpoint-url", self.endpoint(port)]

    def upload(self, rig: Rig, local: Path) -> None:
        """Makes the bucket a copy of `local`, with its names as they are."""
        keys = isolated_environment() | self.right
        if self.scheme == "az":
            backend, flags = "azureblob", [f"account={ACCOUNT}", f"key={keys['AZURE_STORAGE_KEY']}"]
        else:
            backend, flags = "s3", ["provider=Other", f"region={REGION}", "list-url-encode=true"]
            flags += [f"access-key-id={keys['AWS_ACCESS_KEY_ID']}"]
            flags += [f"secret-access-key={keys['AWS_SECRET_ACCESS_KEY']}"]
        flags += [f"endpoint={self.endpoint()}", "encoding=None"]
        run(
            *(MINIO.program(rig, "rclone"), "copy", local, f":{backend}:{BUCKET}", "--config="),
            *("--local-encoding=None", "--transfers=8", "--no-check-dest"),
            *(f"--{backend}-{flag}" for flag in flags),
        )


def s3_server(port: int, right: dict[str, str] | None = None) -> Server:
    right = right or {}
    return Server("s3", port, right, right | {"AWS_SECRET_ACCESS_KEY": "mistaken"})


def start(rig: Rig, port: int, *command: object, **variables: str) -> subprocess.Popen[bytes]:
    """Runs a server until the rig closes, and returns once it listens on `port`."""
    server = subprocess.Popen(
        [str(word) for word in command],
        env=isolated_environment() | variables,
        cwd=rig.directory("server"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    rig.callback(server.wait)
    rig.callback(server.kill)
    wait_until(f"{command[0]} listens", lambda: listens(port))
    return server


def listens(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port)):
        return True
    return False


def minio(rig: Rig) -> Server:
    return s3_server(Minio(rig, rig.directory("empty")).port)


def rclone(rig: Rig) -> Server:
    """It ignores If-Match, and answers a range with 200."""
    port, keys = free_port(), isolated_environment()
    start(
        *(rig, port, MINIO.program(rig, "rclone"), "serve", "s3", rig.directory("served")),
        *("--config=", f"--addr={LOOPBACK}:{port}"),
        f"--auth-key={keys['AWS_ACCESS_KEY_ID']},{keys['AWS_SECRET_ACCESS_KEY']}",
    )
    return s3_server(port)


def seaweedfs(rig: Rig) -> Server:
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    start(
        *(rig, ports["s3.port"], SEAWEEDFS.program(rig, "weed"), "server", "-s3", "-dir=."),
        *(f"-ip={LOOPBACK}", f"-ip.bind={LOOPBACK}", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=32", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    )
    return s3_server(ports["s3.port"])


def garage_cluster(rig: Rig, nodes: int) -> list[tuple[Server, subprocess.Popen[bytes]]]:
    """Every node holds a copy of each object, and each is a gateway."""
    program, started, configs = GARAGE.program(rig, "garage"), [], []
    keys = {"AWS_ACCESS_KEY_ID": GARAGE_KEY, "AWS_SECRET_ACCESS_KEY": GARAGE_SECRET}
    for _ in range(nodes):
        home, port, rpc = rig.directory("garage"), free_port(), f"{LOOPBACK}:{free_port()}"
        settings = {
            "metadata_dir": str(home / "meta"),
            "data_dir": str(home / "data"),
            "replication_factor": nodes,
            "compression_level": "none",
            "rpc_bind_addr": rpc,
            "rpc_public_addr": rpc,
            "rpc_secret": GARAGE_SECRET,
            "s3_api.s3_region": REGION,
            "s3_api.api_bind_addr": f"{LOOPBACK}:{port}",
        }
        config = home / "garage.toml"
        config.write_text("".join(f"{key} = {json.dumps(it)}\n" for key, it in settings.items()))
        process = start(rig, port, program, "-c", config, "server", RUST_LOG="error")
        started.append((s3_server(port, keys), process))
        configs.append(config)

    def admin(*words: object) -> None:
        run(program, "-c", configs[0], *words)

    for config in configs:
        address = run(program, "-c", config, "node", "id", "-q").strip()
        if config != configs[0]:
            admin("node", "connect", address)
        admin("layout", "assign", "-z", "zone", "-c", "10G", address.partition("@")[0])
    admin("layout", "apply", "--version", 1)
    admin("key", "import", "--yes", GARAGE_KEY, GARAGE_SECRET)
    admin("bucket", "create", BUCKET)
    admin("bucket", "allow", "--read", "--write", "--owner", BUCKET, "--key", GARAGE_KEY)
    return started


def garage(rig: Rig) -> Server:
    return garage_cluster(rig, 1)[0][0]


def azurite(rig: Rig) -> Server:
    home: Path = rig.options.environments.resolve() / "azurite"
    program, port = home / "node_modules/.bin/azurite-blob", free_port()
    if not program.exists():
        print(f"       installing {AZURITE} in {home}", flush=True)
        home.mkdir(parents=True, exist_ok=True)
        run("npm", "install", "--prefix", home, "--no-audit", "--no-fund", AZURITE)
    right, wrong = (base64.b64encode(key).decode() for key in (b"right" * 9, b"wrong" * 9))
    start(
        *(rig, port, program, "--blobHost", LOOPBACK, "--blobPort", port, "--silent"),
        *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"),
        AZURITE_ACCOUNTS=f"{ACCOUNT}:{right}",
    )
    # The user's own account stays out of it.
    others = {name: it for name, it in os.environ.items() if not name.startswith("AZURE_")}
    rig.enter_context(mock.patch.dict(os.environ, others, clear=True))
    account = {"AZURE_STORAGE_ACCOUNT": ACCOUNT}
    keys = (account | {"AZURE_STORAGE_KEY": key} for key in (right, wrong))
    return Server("az", port, *keys)
