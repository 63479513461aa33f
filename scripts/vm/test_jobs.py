"""An ordinary user's jobs, under a one-node Slurm and under Open MPI."""

import hashlib
import os
import random
import shutil
from pathlib import Path

from guest import USER, Case, is_mounted, make_dataset, run, wait_until

SHIPPED = Path("/usr/share/aicache")
SOURCE = Path("/srv/datasets/example")
OUTPUT = Path("/tmp/job.out")

SLURM_CONF = f"""
ClusterName=test
SlurmctldHost=guest
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/cgroup
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MessageTimeout=60
BatchStartTimeout=60
KillWait=5
Prolog={SHIPPED}/slurm/prolog
Epilog={SHIPPED}/slurm/epilog
NodeName=guest CPUs=4
PartitionName=all Nodes=guest Default=YES
"""


def any_mount():
    return "fuse.aicache" in Path("/proc/mounts").read_text()


class Slurm(Case):
    @classmethod
    def setUpClass(cls):
        make_dataset(SOURCE)
        Path("/etc/slurm/slurm.conf").write_text(SLURM_CONF)
        Path("/etc/slurm/cgroup.conf").touch()
        # Slurm resolves no name on a host whose only address is 127.0.0.1.
        network = "[Match]\nName=lo\n[Network]\nAddress=127.0.0.2/8\n"
        Path("/etc/systemd/network/lo.network").write_text(network)
        run("systemctl", "start", "systemd-networkd", "munge")
        run("systemctl", "start", "slurmctld", "slurmd")
        cls.addClassCleanup(run, "systemctl", "stop", "slurmd", "slurmctld")
        wait_until("the node is idle", lambda: "idle" in run("sinfo", check=False))

    def submit(self, *arguments):
        OUTPUT.unlink(missing_ok=True)
        return run("sbatch", "--parsable", f"--output={OUTPUT}", *arguments, user=USER).strip()

    def finish(self):
        wait_until("the queue is empty", lambda: not run("squeue", "--noheader"))
        wait_until("nothing is mounted", lambda: not any_mount())
        return OUTPUT.read_text()

    def test_the_tasks_of_the_batch_example_share_one_mount(self):
        task = (
            f'diff -r {SOURCE} "$DATA" && aicache stats --json "$DATA" | grep -o \'"pid": *[0-9]*\''
        )
        # Each stays until all have come, as the ranks of a real job do.
        meet = "echo >>/tmp/met; until [ $(wc -l </tmp/met) = 4 ]; do sleep 1; done"
        self.submit(SHIPPED / "slurm/train.sbatch", SOURCE, "sh", "-c", f"{task}; {meet}")
        lines = self.finish().splitlines()
        self.assertEqual(lines, [lines[0]] * 4)
        self.assertIn("pid", lines[0])

    def test_the_prolog_mounts_a_named_dataset_and_the_epilog_unmounts_it(self):
        shutil.copy(SHIPPED / "example.toml", "/etc/aicache/example.toml")
        self.addCleanup(os.remove, "/etc/aicache/example.toml")
        limit = Path("/etc/aicache/slurm.conf")
        limit.write_text("AICACHE_PROLOG_SECONDS=50\n")
        self.addCleanup(limit.unlink)
        self.submit("--comment=aicache=example", f"--wrap=diff -r {SOURCE} /mnt/example && echo ok")
        self.assertEqual(self.finish(), "ok\n")

    def test_the_epilog_clears_the_mount_of_a_job_that_was_killed(self):
        point = Path("/tmp/killed job")
        stubborn = "sh -c 'trap \"\" TERM; echo up; sleep 600'"
        job = self.submit(f"--wrap=srun aicache mount {SOURCE} '{point}' -- {stubborn}")
        wait_until("the job runs", lambda: OUTPUT.exists() and "up" in OUTPUT.read_text())
        self.assertTrue(any_mount())
        run("scancel", job)
        self.finish()


class OpenMpi(Case):
    def test_ranks_stream_their_parts_of_one_file(self):
        source, point, part = Path("/srv/shard"), Path("/tmp/mpi"), 6_000_000
        data = random.Random(0).randbytes(4 * part)
        source.mkdir(exist_ok=True)
        (source / "shard").write_bytes(data)
        launch = ["mpirun", "-n", "4", "--oversubscribe", "--mca", "btl", "self,vader"]
        rank = ["python3", Path(__file__).with_name("mpi_rank.py"), point / "shard"]
        output = run(*launch, "aicache", "mount", source, point, "--", *rank, user=USER)
        parts = [data[start : start + part] for start in range(0, len(data), part)]
        self.assertIn(" ".join(hashlib.sha256(each).hexdigest() for each in parts), output)
        self.assertFalse(is_mounted(point))
