"""`aicache run`, with a stand-in for torch that has only the two methods which the client wraps."""

import os
import signal
import subprocess
import sys

import pytest

IS_OBSERVED = """
import torch.utils.data.dataloader as loaders
print(hasattr(loaders._BaseDataLoaderIter._next_index, "__wrapped__"), flush=True)
"""


@pytest.fixture
def run(binary, tmp_path):
    package = tmp_path / "site/torch/utils/data"
    package.mkdir(parents=True)
    (package / "dataloader.py").write_text(
        "class _BaseDataLoaderIter:\n    def _next_index(self): pass\n"
    )
    for directory in (package, package.parent, package.parent.parent):
        (directory / "__init__.py").touch()

    def run(*command, verb=("run",), **variables):
        own = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        environment = {**os.environ, **own, **variables}
        return subprocess.run(
            [binary, *verb, "--", *command],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )

    return run


def test_a_python_without_the_package_and_its_children_are_observed(run):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {IS_OBSERVED!r}])"
    done = run(sys.executable, "-c", IS_OBSERVED + child)
    assert (done.stdout, done.stderr) == ("True\nTrue\n", "")


def test_the_command_of_a_mount_is_observed_too(run, tmp_path):
    verb = ("mount", tmp_path / "site", tmp_path / "mount", "--ram-size=32MiB", "--cache-size=0")
    done = run(sys.executable, "-c", IS_OBSERVED, verb=verb)
    assert (done.returncode, done.stdout) == (0, "True\n")


def test_a_process_that_needs_no_torch_imports_next_to_nothing(run):
    listing = "import sys; print(*sys.modules)"
    plain = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    added = set(run(sys.executable, "-c", listing).stdout.split()) - set(plain)
    assert added - {"__future__", "sitecustomize"} == {"aicache", "aicache._hook"}


@pytest.mark.parametrize("depth", [1, 2])
def test_the_jobs_own_sitecustomize_still_runs_once(run, binary, tmp_path, depth):
    (tmp_path / "site/sitecustomize.py").write_text("print('own'); mark = 7")
    nested = [binary, "run", "--"] * (depth - 1)
    done = run(*nested, sys.executable, "-c", "import sitecustomize as s; print(s.mark)")
    assert (done.stdout, done.stderr) == ("own\n7\n", "")


def test_a_torch_that_cannot_be_observed_is_mentioned_once_and_still_imports(run, tmp_path):
    (tmp_path / "site/torch/utils/data/dataloader.py").write_text("DataLoader = 1")
    done = run(sys.executable, "-c", "from torch.utils.data.dataloader import DataLoader")
    assert done.returncode == 0
    assert done.stderr.startswith("aicache: cannot observe the loaders of this version of torch")
    assert done.stderr.count("\n") == 1


def test_a_home_that_cannot_be_written_is_no_obstacle(run, tmp_path):
    done = run(sys.executable, "-c", IS_OBSERVED, XDG_CACHE_HOME=os.devnull, TMPDIR=str(tmp_path))
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_with_nowhere_to_unpack_the_job_still_runs(run):
    done = run("echo", "trained", XDG_CACHE_HOME=os.devnull, TMPDIR=os.devnull)
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert "running without the Python client" in done.stderr


def test_an_empty_python_path_does_not_become_the_working_directory(run):
    assert ":" not in run("printenv", "PYTHONPATH", PYTHONPATH="").stdout


def test_arguments_status_and_signals_are_the_commands_own(run):
    assert run("printf", "%s|", "--help", "a b", "--").stdout == "--help|a b|--|"
    assert run("sh", "-c", "exit 42").returncode == 42
    assert run("sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert int(run("sh", "-c", "echo $PPID").stdout) == os.getpid()


def test_a_missing_command_gets_one_line_and_the_shells_status(run):
    done = run("no-such-trainer")
    assert done.returncode == 127
    assert done.stderr.startswith("aicache: cannot run no-such-trainer")
    assert done.stderr.count("\n") == 1
