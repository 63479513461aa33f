"""Mounts that need credentials of their own, and a slow link to put in front of a real server."""

from __future__ import annotations

import asyncio
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from ..interop.minio import LOOPBACK, Delay
from ..mount import Mount
from ..rig import Rig
from ..system import isolated_environment


def mount(rig: Rig, source: Sequence[str], flags: Sequence[str], keys: dict[str, str]) -> Mount:
    made = Mount(rig.binary, rig.directory("aicache"), source, [*flags, *rig.options.flags])
    rig.callback(made.close)
    command = [rig.binary, "mount", *source, made.root, "--cache-dir", made.cache, *made.flags]
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=isolated_environment() | keys, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip())
    rig.mounts.append(made)
    return made


class Link(Delay):
    """A delay whose connections also share one rate, from the server to the client."""

    def __init__(self, rig: Rig, upstream: int, seconds: float, rate: float) -> None:
        self._rate, self._free_at = rate, 0.0
        super().__init__(rig, upstream, seconds)

    async def _relay(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with closing(client), suppress(OSError, asyncio.CancelledError):
            responses, server = await asyncio.open_connection(LOOPBACK, self._upstream)
            await asyncio.gather(
                self._carry(requests, server, False), self._carry(responses, client, True)
            )

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, down: bool
    ) -> None:
        with closing(writer), suppress(OSError):
            while data := await reader.read(1 << 20):
                now = time.monotonic()
                if down:
                    self._free_at = max(self._free_at, now) + len(data) / self._rate
                await asyncio.sleep(self._free_at - now if down else self._seconds)
                writer.write(data)
                await writer.drain()
