"""A real MinIO on loopback, reached directly or through a delay."""

from __future__ import annotations

import asyncio
import http.client
import socket
import subprocess
import threading
from contextlib import closing, suppress
from pathlib import Path

from ..mount import Mount
from ..rig import Rig
from ..system import isolated_environment, run, wait_until
from ..testbed import BUCKET, REGION
from .environments import MINIO

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(LOOPBACK, port, 5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == http.HTTPStatus.OK
    return False


def start_server(rig: Rig, command: list[object], variables: dict[str, str]) -> None:
    """Runs a server until the rig closes."""
    server = subprocess.Popen(
        [str(word) for word in command],
        env=isolated_environment() | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    rig.callback(server.wait)
    rig.callback(server.kill)


class Minio:
    """One bucket that holds a copy of the directory `local`."""

    def __init__(self, rig: Rig, local: Path) -> None:
        self.rig, self.port = rig, free_port()
        keys = isolated_environment()
        settings = {
            "MINIO_ROOT_USER": keys["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": keys["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "HOME": str(rig.directory("minio-home")),
        }
        address = f"{LOOPBACK}:{self.port}"
        server = MINIO.program(rig, "minio")
        start_server(
            rig, [server, "server", "--address", address, rig.directory("minio")], settings
        )
        wait_until("MinIO is ready", lambda: answers(self.port, "/minio/health/cluster"))
        run(
            *(MINIO.program(rig, "rclone"), "copy", local, f":s3:{BUCKET}", "--config="),
            *("--s3-provider=Minio", "--s3-env-auth", f"--s3-endpoint=http://{address}"),
            *("--transfers=16", "--s3-no-head", "--no-check-dest"),
        )

    def mount(self, delay_ms: float, *flags: str) -> Mount:
        rig = self.rig
        port = Delay(rig, self.port, delay_ms / 1000).port if delay_ms else self.port
        source = [f"s3://{BUCKET}", "--endpoint-url", f"http://{LOOPBACK}:{port}"]
        source += ["--region", REGION]
        mount = Mount(rig.binary, rig.directory("aicache"), source, [*flags, *rig.options.flags])
        rig.callback(mount.close)
        mount.mount()
        rig.mounts.append(mount)
        return mount


class Delay:
    """Relays TCP to a port, and holds back what the client sends."""

    def __init__(self, rig: Rig, upstream: int, seconds: float) -> None:
        self._upstream, self._seconds = upstream, seconds
        self._listener = socket.create_server((LOOPBACK, 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self._stop = threading.Event()
        thread = threading.Thread(target=lambda: asyncio.run(self._serve()))
        thread.start()
        rig.callback(thread.join)
        rig.callback(self._stop.set)

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._relay, sock=self._listener, backlog=1024)
        await asyncio.to_thread(self._stop.wait)
        server.close()

    async def _relay(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with closing(client), suppress(OSError, asyncio.CancelledError):
            responses, server = await asyncio.open_connection(LOOPBACK, self._upstream)
            await asyncio.gather(
                _copy(requests, server, self._seconds), _copy(responses, client, 0)
            )


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 20):
            if delay:
                await asyncio.sleep(delay)
            writer.write(data)
            await writer.drain()
