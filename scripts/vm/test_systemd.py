"""The shipped units, example config and fstab helper, under systemd."""

import os
import shutil
import signal
from pathlib import Path

from guest import USER, Case, Readers, export, is_mounted, make_dataset, run, stats, wait_until

EXPORT = Path("/srv/export")
SOURCE = Path("/srv/datasets/example")
FSTAB = Path("/etc/fstab")


def show(unit, key):
    return run("systemctl", "show", "--value", "-p", key, unit).strip()


class Systemd(Case):
    point = Path("/mnt/example")

    def setUp(self):
        """The example's source is an NFS mount that nothing but aicache asks for."""
        make_dataset(EXPORT)
        export(EXPORT)
        SOURCE.mkdir(parents=True, exist_ok=True)
        self.addCleanup(FSTAB.write_text, FSTAB.read_text())
        self.add_to_fstab(f"127.0.0.1:{EXPORT} {SOURCE} nfs vers=3,noauto")
        self.addCleanup(run, "systemctl", "stop", "srv-datasets-example.mount")
        shutil.copy("/usr/share/aicache/example.toml", "/etc/aicache/example.toml")
        self.addCleanup(os.remove, "/etc/aicache/example.toml")

    def add_to_fstab(self, line):
        FSTAB.write_text(f"{FSTAB.read_text()}{line} 0 0\n")

    def test_the_unit_waits_for_its_source_feeds_the_watchdog_and_upgrades_on_reload(self):
        run("systemctl", "enable", "--now", "aicache@example")
        self.addCleanup(run, "systemctl", "disable", "aicache@example")
        run("cmp", self.point / "0", EXPORT / "0", user=USER)
        fed = show("aicache@example", "WatchdogTimestampMonotonic")
        wait_until("a probe", lambda: show("aicache@example", "WatchdogTimestampMonotonic") != fed)

        def running():
            return os.stat(f"/proc/{stats(self.point)['pid']}/exe").st_ino

        with Readers(self.point):
            old, pid = running(), stats(self.point)["pid"]
            run("sh", "-c", "dpkg -i /media/*.deb")
            run("systemctl", "reload", "aicache@example")
            wait_until("another process serves", lambda: stats(self.point)["pid"] != pid)
            self.assertNotEqual(running(), old)
        self.assertEqual(show("aicache@example", "NRestarts"), "0")

        os.kill(int(show("aicache@example", "MainPID")), signal.SIGKILL)
        wait_until("systemd restarts it", lambda: show("aicache@example", "NRestarts") == "1")
        run("systemctl", "start", "aicache@example")
        self.assert_whole(self.point)
        run("systemctl", "stop", "aicache@example")
        self.assertFalse(is_mounted(self.point))
        self.assertEqual(show("aicache@example", "Result"), "success")

    def test_a_job_that_is_ordered_after_the_warm_up_finds_everything_cached(self):
        run("systemctl", "daemon-reload")
        order = [f"-p{key}=aicache-warm@example.service" for key in ["Requires", "After"]]
        check = ["aicache", "warm", "--check", self.point]
        run("systemd-run", "--wait", "--pipe", f"--uid={USER}", *order, *check)
        self.assertGreater(stats(self.point)["disk"]["used_bytes"], 0)

    def test_an_fstab_line_mounts_by_hand_and_through_systemd(self):
        options = f"allow_other,ram-size=32MiB,_netdev,x-systemd.requires-mounts-for={SOURCE}"
        self.add_to_fstab(f"{SOURCE} {self.point} fuse.aicache {options}")
        run("systemctl", "daemon-reload")
        run("systemctl", "start", "mnt-example.mount")
        self.assertEqual(stats(self.point)["ram"]["limit_bytes"], 32 << 20)
        self.assert_whole(self.point)
        run("systemctl", "stop", "mnt-example.mount")
        for _ in range(2):
            run("mount", "--all")
        run("cmp", self.point / "0", EXPORT / "0", user=USER)
        self.assertEqual(stats(self.point)["source"]["fetched_bytes"], 0)
        run("umount", self.point)
        self.assertFalse(is_mounted(self.point))
