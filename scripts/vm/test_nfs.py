"""A source on the kernel's own NFS client and server."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from guest import (
    PATIENCE_SECONDS,
    USER,
    Case,
    export,
    is_mounted,
    make_dataset,
    run,
    sample,
    stats,
    uncached,
    wait_until,
)

EXPORT = Path("/srv/export")
NFS = Path("/mnt/nfs")


class Version3(Case):
    version = "3"

    def setUp(self):
        make_dataset(EXPORT)
        export(EXPORT)
        NFS.mkdir(exist_ok=True)
        options = f"vers={self.version},hard,timeo=20"
        run("mount", "-t", "nfs", "-o", options, f"127.0.0.1:{EXPORT}", NFS)
        self.addCleanup(run, "umount", "--lazy", NFS)
        self.addCleanup(run, "systemctl", "start", "nfs-server")

    def test_files_read_as_at_the_server_and_replaced_ones_are_seen(self):
        self.mount(NFS, "--metadata-ttl", "1s")
        self.assert_whole(self.point)
        for index in range(8):
            self.replace(index)

    def replace(self, index):
        uncached(self.point / str(index))
        (EXPORT / "new").write_bytes(b"replaced")
        (EXPORT / "new").rename(EXPORT / str(index))

        def replaced():
            data = uncached(self.point / str(index))
            self.assertIn(data, [sample(index), b"replaced"])
            return data == b"replaced"

        wait_until("the new file shows", replaced)

    def test_nobody_reads_what_the_server_refuses(self):
        (EXPORT / "1").chmod(0o600)
        (EXPORT / "2").chmod(0o644)
        run("setfacl", "-m", f"u:{USER}:---", EXPORT / "2")
        self.mount(NFS, "--allow-other")
        with self.assertRaises(PermissionError):
            uncached(self.point / "1")
        self.assertEqual(uncached(self.point / "2"), sample(2))
        self.assertIn("denied", run("cat", self.point / "2", user=USER, check=False))
        run("cmp", self.point / "3", EXPORT / "3", user=USER)

    def test_reads_wait_for_a_server_restart_while_cached_files_are_served(self):
        self.mount(NFS, "--metadata-ttl", "1s")
        uncached(self.point / "0")
        run("systemctl", "stop", "nfs-server")
        with ThreadPoolExecutor() as pool:
            try:
                waiting = pool.submit(uncached, self.point / "5")
                wait_until("the outage shows", lambda: not stats(self.point)["source"]["reachable"])
                cached = pool.submit(uncached, self.point / "0")
                self.assertEqual(cached.result(PATIENCE_SECONDS), sample(0))
                self.assertFalse(waiting.done())
            finally:
                run("systemctl", "start", "nfs-server")
            self.assertEqual(waiting.result(), sample(5))
        self.assert_whole(self.point)

    def test_a_hung_server_stops_neither_a_kill_a_restart_nor_umount(self):
        self.mount(NFS)
        os.stat(self.point / "7")
        run("systemctl", "stop", "nfs-server")
        reader = subprocess.Popen(["cat", self.point / "7"], stdout=subprocess.DEVNULL)
        wait_until("the read waits", lambda: stats(self.point)["reads"]["waiting"])
        first = stats(self.point)["pid"]
        os.kill(first, 9)
        wait_until("another process serves", lambda: stats(self.point)["pid"] != first)
        reader.kill()
        reader.wait(PATIENCE_SECONDS)
        run("aicache", "umount", self.point)
        self.assertFalse(is_mounted(self.point))

    def test_a_default_cache_there_is_refused(self):
        command = ["env", f"XDG_CACHE_HOME={NFS}", "aicache", "mount", "/usr/share", self.point]
        self.assertIn("--cache-dir", run(*command, check=False))
        self.assertFalse(is_mounted(self.point))


class Version4(Version3):
    version = "4.2"
