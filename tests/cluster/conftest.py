"""Fixtures for jobs on two hosts, and for a Horovod with MPI and NCCL."""

import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from hvd_rl.config.cache_folder import cache_folder
from tests.cluster.hosts import some_hosts
from tests.cluster.programs import SYSTEM_PATH, call, has_cuda_12, require
from tests.support.jobs import BIN


@pytest.fixture
def folder():
    """Yields a temporary folder that has a short path, as sockets need, and is open to other users."""
    with tempfile.TemporaryDirectory(prefix="hvd-rl-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def hosts(folder):
    require("ip", "ss", "sshd", "ssh", "nsenter", "unshare", root=True)
    with some_hosts(folder) as pair:
        yield pair


@pytest.fixture(scope="session")
def flavoured():
    """Returns the `bin` of a virtualenv whose Horovod has MPI and, if there is CUDA 12's nvcc, NCCL.

    It borrows every other package from this one, and is kept, because the build takes minutes.
    """
    require("mpicxx", "mpirun")
    venv = cache_folder() / "tests" / "flavoured"
    call(sys.executable, "-m", "venv", venv)
    python = venv / "bin/python"
    command = venv / "bin/hvd-rl"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "borrowed.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    )
    command.write_text(f"#!{python}\nfrom hvd_rl.cli.main import main\nmain()\n")
    command.chmod(0o755)
    with_nccl = has_cuda_12()
    if with_nccl:
        call(python, "-m", "pip", "install", "nvidia-nccl-cu12", seconds=900)
    # Kernels for one kind of GPU are as good a test as for all, and much quicker.
    env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOROVOD_BUILD_CUDA_CC_LIST": "80"}
    call(command, "install-horovod", "--mpi", "--nccl" if with_nccl else "--no-nccl", env=env, seconds=7200)
    return venv / "bin"
