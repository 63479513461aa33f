"""The outside programs, each in an environment of its own that is installed on first use."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from ..rig import Rig
from ..system import run


@dataclass(frozen=True)
class Environment:
    name: str
    conda: str
    pip: str = ""

    def program(self, rig: Rig, name: str = "python") -> Path:
        home: Path = rig.options.environments.resolve() / self.name
        stamp, wanted = home / "installed-by-interop", f"{self.conda} {self.pip}"
        if not stamp.is_file() or stamp.read_text() != wanted:
            if not shutil.which("micromamba"):
                raise RuntimeError(f"micromamba must be on PATH, to install {self.name}")
            print(f"       installing {self.name} in {home}", flush=True)
            verb = "install" if (home / "conda-meta").is_dir() else "create"
            channel = ("--override-channels", "-c", "conda-forge")
            run("micromamba", verb, "-y", "-p", home, *channel, *self.conda.split())
            if self.pip:
                run(home / "bin/python", "-m", "pip", "install", *self.pip.split())
            stamp.write_text(wanted)
        return home / "bin" / name


_WITH_TORCH = "torchvision=*=cpu* libblas=*=*openblas pytest pip"

MINIO = Environment("minio", "minio-server rclone")
TORCH = Environment(
    "torch",
    f"python=3.12 pytorch-cpu {_WITH_TORCH}",
    "lightning accelerate torchdata webdataset pyarrow h5py pandas safetensors datasets"
    " lmdb opencv-python-headless pycocotools soundfile timm ultralytics",
)
OLD_TORCH = Environment("torch21", f"python=3.11 pytorch=2.1.*=cpu* numpy<2 {_WITH_TORCH}")
# TensorFlow fails to import with a later NumPy.
TENSORFLOW = Environment("tensorflow", "python=3.12 pip", "tensorflow-cpu jax numpy<2.5")
