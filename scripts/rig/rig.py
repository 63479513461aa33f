"""One testbed with its mounts and readers, all taken down however the run ends."""

from __future__ import annotations

import argparse
import resource
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from .dataset import SAMPLE_BYTES, Sample, Series
from .mount import Mount
from .readers import Readers
from .testbed import BUCKET, REGION, Testbed

TARGET = Path(__file__).resolve().parents[2] / "target"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that all three scripts have."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = options.add_argument
    add("--binary", type=Path, default=TARGET / "release/aicache", help="default: %(default)s")
    add("--work-dir", type=Path, default=TARGET, help="for caches, on a local disk (%(default)s)")
    add("--count", type=int, help="samples in the dataset (usually 4,000)")
    add("--size", type=int, help=f"bytes in a sample (usually {SAMPLE_BYTES:,})")
    add("--directories", type=int, help="class directories, 0 for none (usually 10)")
    add("--flags", type=shlex.split, default=[], help="more mount flags: --flags='--ram-size 1GiB'")
    add("--peers", type=lambda names: names.lower().split(","), help="default: all found on PATH")
    return options


def parse(options: argparse.ArgumentParser) -> argparse.Namespace:
    """Also readies this process for a run."""
    arguments = options.parse_args()
    if not arguments.binary.is_file():
        options.error(f"no {arguments.binary}: run `cargo build --release`, or give --binary")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    return arguments


def stop(number: int, _: object) -> None:
    """A second signal, which `timeout` sends, must not cut the unmounting short."""
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


class Rig(ExitStack):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self.options = options
        self.binary: Path = options.binary.resolve()
        self.mounts: list[Mount] = []
        options.work_dir.mkdir(parents=True, exist_ok=True)
        home = tempfile.TemporaryDirectory(prefix="rig-", dir=options.work_dir.resolve())
        self.home = Path(self.enter_context(home))
        self.testbed = Testbed(self.binary, self.directory("source"))
        self.callback(self.testbed.close)

    def directory(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.home))

    def dataset(
        self, count: int = 4000, size: int = SAMPLE_BYTES, directories: int = 10, prefix: str = ""
    ) -> Series:
        """Puts a dataset in the bucket. The command line wins over these arguments."""
        given = self.options
        layout = directories if given.directories is None else given.directories
        series = Series(given.count or count, given.size or size, layout, prefix)
        self.testbed.generate(series)
        return series

    def large_file(self, size: int) -> Sample:
        sample = Sample("large.bin", 1, self.options.size or size)
        self.testbed.put(sample)
        return sample

    def local_copy(self, samples: Iterable[Sample]) -> Path:
        root = self.directory("local")
        for sample in samples:
            self.testbed.tape.save(sample, root)
        return root

    def s3_source(self) -> list[str]:
        return [f"s3://{BUCKET}", "--endpoint-url", self.testbed.endpoint, "--region", REGION]

    def mount(self, *flags: str, directory: bool = False) -> Mount:
        """Mounts the bucket, or the slow directory. Flags come in pairs, and --flags wins."""
        source = [str(self.testbed.directory)] if directory else self.s3_source()
        pairs = zip(flags[::2], flags[1::2])
        kept = [word for pair in pairs if pair[0] not in self.options.flags for word in pair]
        mount = Mount(self.binary, self.directory("aicache"), source, kept + self.options.flags)
        self.callback(mount.close)
        mount.mount()
        self.mounts.append(mount)
        return mount

    def readers(self, count: int = 4) -> Readers:
        """Ask for them after the mounts, so that they end before those do."""
        readers = Readers(self.testbed.tape, count)
        self.callback(readers.close)
        return readers
