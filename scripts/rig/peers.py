"""Other mounts of the testbed's bucket, each with the best settings that we know for it."""

from __future__ import annotations

import argparse
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .dataset import MIB, Sample
from .rig import Rig
from .system import detach, is_mounted, isolated_environment, run, wait_until
from .testbed import BUCKET, REGION

YEAR = 365 * 24 * 3600


@dataclass(frozen=True)
class Peer:
    name: str
    program: str
    # Words in braces are filled in by `mount`. It stays in the foreground.
    arguments: str
    # Whether its cache can be held to a size.
    bounded: bool = True
    # Copies the dataset into the peer's own format.
    load: Callable[[Rig, Path, Sequence[Sample]], None] | None = None

    def version(self) -> str:
        return run(self.program, "--version").splitlines()[0]

    def mount(self, rig: Rig, samples: Sequence[Sample], capacity: float) -> tuple[Path, Path]:
        """Returns the mount point and the cache directory."""
        home = rig.directory(self.program)
        if self.load:
            self.load(rig, home, samples)
        root, cache = home / "mount", home / "cache"
        root.mkdir()
        cache.mkdir()
        values = {"home": home, "root": root, "cache": cache, "endpoint": rig.testbed.endpoint}
        mebibytes = max(1, int(capacity / MIB))
        words = [word.format(**values, mebibytes=mebibytes) for word in self.arguments.split()]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [self.program, *words], env=isolated_environment(), stdout=log, stderr=log
            )
        rig.callback(stop, process, root)
        wait_until(f"{self.name} mounts", lambda: is_mounted(root) or process.poll() is not None)
        if not is_mounted(root):
            raise RuntimeError(f"{self.name} did not mount: {(home / 'log').read_text()[-500:]}")
        return root, cache


def stop(process: subprocess.Popen[bytes], root: Path) -> None:
    detach(root)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def load_juicefs(rig: Rig, home: Path, samples: Sequence[Sample]) -> None:
    """Its blocks go to the same bucket, under a prefix of their own."""
    meta, bucket = f"sqlite3://{home}/meta.db", f"{rig.testbed.endpoint}/{BUCKET}"
    volume = home.name.replace("_", "0")
    run("juicefs", "format", "--no-agent", "--storage", "minio", "--bucket", bucket,
        "--access-key", "testbed", "--secret-key", "testbed-secret", meta, volume)  # fmt: skip
    source = rig.local_copy(samples)
    run("env", f"volume={meta}", "juicefs", "sync", "--no-agent", f"{source}/", "jfs://volume/")
    shutil.rmtree(source)


PEERS = [
    Peer(
        "Mountpoint",
        "mount-s3",
        f"{BUCKET} {{root}} --foreground --read-only --endpoint-url {{endpoint}} --force-path-style"
        f" --region {REGION} --maximum-throughput-gbps 10 --metadata-ttl indefinite"
        " --cache {cache} --max-cache-size {mebibytes}",
    ),
    Peer(
        "JuiceFS",
        "juicefs",
        "mount sqlite3://{home}/meta.db {root} --read-only --no-usage-report --no-agent"
        " --metrics 127.0.0.1:0 --cache-dir {cache} --cache-size {mebibytes} --free-space-ratio 0.01"
        f" --attr-cache {YEAR} --entry-cache {YEAR} --dir-entry-cache {YEAR} --open-cache {YEAR}",
        load=load_juicefs,
    ),
    Peer(
        "rclone",
        "rclone",
        f"mount :s3:{BUCKET} {{root}} --config /dev/null --read-only --s3-provider Other"
        f" --s3-env-auth --s3-endpoint {{endpoint}} --s3-region {REGION} --s3-no-head-object"
        " --use-server-modtime --no-checksum --vfs-fast-fingerprint --vfs-cache-mode full"
        " --cache-dir {cache} --vfs-cache-max-size {mebibytes}M --vfs-cache-poll-interval 1s"
        f" --vfs-cache-max-age {YEAR}s --dir-cache-time {YEAR}s --attr-timeout {YEAR}s",
    ),
    Peer(
        "s3fs",
        "s3fs",
        f"{BUCKET} {{root}} -f -o ro,url={{endpoint}},endpoint={REGION},use_path_request_style"
        " -o compat_dir,umask=022,use_cache={cache},parallel_count=16,max_stat_cache_size=1000000"
        f" -o stat_cache_expire={YEAR},kernel_cache,entry_timeout={YEAR},attr_timeout={YEAR}",
        bounded=False,
    ),
]


def installed(options: argparse.Namespace) -> list[Peer]:
    """Those on PATH, less any that --peers leaves out."""
    wanted = options.peers
    found = [peer for peer in PEERS if shutil.which(peer.program)]
    return [peer for peer in found if wanted is None or peer.name.lower() in wanted]
