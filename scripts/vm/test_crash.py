"""Crashes on a kernel that cannot resend requests."""

import os
import signal
from pathlib import Path

from guest import Case, Readers, make_dataset, stats, wait_until


class OldKernel(Case):
    def test_kills_give_no_reader_an_error(self):
        self.assertTrue(os.uname().release.startswith("6.1."))
        source = Path("/srv/local")
        make_dataset(source)
        self.mount(source, "--ram-size", "8MiB", "--cache-size", "0", "--metadata-ttl", "1s")
        with Readers(self.point):
            for _ in range(25):
                wait_until("readers are served", lambda: stats(self.point)["reads"]["misses"])
                pid = stats(self.point)["pid"]
                os.kill(pid, signal.SIGKILL)
                wait_until("another serves", lambda old=pid: stats(self.point)["pid"] != old)
