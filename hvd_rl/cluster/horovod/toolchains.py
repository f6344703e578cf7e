"""Finds what Horovod is built with: a compiler always, and MPI and NCCL where the host has them."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from hvd_rl.cluster.cuda import INSTALL_CUDA
from hvd_rl.errors import InputError

CUDA_MAJOR = 12  # what TensorFlow 2.22 is built for
_LIBRARY_FOLDERS = ("lib", "lib64", "lib/*-linux-gnu")
T = TypeVar("T")


class Nccl(NamedTuple):
    nvcc: Path
    include: Path
    library: Path


class Flavour(NamedTuple):
    """What a build has besides Gloo."""

    mpi: Path | None = None  # its compiler wrapper
    nccl: Nccl | None = None

    @property
    def label(self) -> str:
        """For the end of the version. A wheel only works with the libraries that it was linked to."""
        parts = ".mpi" * bool(self.mpi) + ".nccl" * bool(self.nccl)
        return parts and f"{parts}.t{hashlib.sha256(repr(self).encode()).hexdigest()[:8]}"


def choose_flavour(mpi: bool | None, nccl: bool | None) -> Flavour:
    """True demands a part, False leaves it out, and None takes it if it is there."""
    return Flavour(_part(mpi, _find_mpi), _part(nccl, _find_nccl))


def require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    missing = [
        name for name, tool in [("a C++ compiler", compiler), ("make", "make")] if not shutil.which(tool)
    ]
    if missing:
        raise InputError(
            f"Building Horovod needs {' and '.join(missing)}, not found on PATH.\n"
            "Debian, Ubuntu: apt-get install build-essential. Fedora, RHEL: dnf install gcc-c++ make."
        )


def _part(wanted: bool | None, find: Callable[[], T]) -> T | None:
    try:
        return None if wanted is False else find()
    except InputError:
        if wanted:
            raise
        return None


def _find_mpi() -> Path:
    if wrapper := shutil.which("mpicxx"):
        # Debian's wrapper is a link to whichever MPI is chosen, and so says which one this is.
        return Path(wrapper).resolve()
    raise InputError(
        "--mpi needs MPI's mpicxx, not found on PATH.\nOn a cluster: module load openmpi. Debian, Ubuntu: "
        "apt-get install libopenmpi-dev. horovodrun itself needs no MPI."
    )


def _find_nccl() -> Nccl:
    nvcc = _find_nvcc()
    if home := os.environ.get("HOROVOD_NCCL_HOME"):
        roots, cure = [Path(home)], f"HOROVOD_NCCL_HOME is {home}, which does not hold both."
    else:
        # pip's comes first: it is the one that TensorFlow loads, and a process can hold only one.
        roots = [*(Path(folder, "nvidia/nccl") for folder in sys.path), nvcc.parents[1], Path("/usr")]
        cure = f"Run {INSTALL_CUDA}, or set HOROVOD_NCCL_HOME."
    for root in roots:
        libraries = [file for folder in _LIBRARY_FOLDERS for file in root.glob(f"{folder}/libnccl.so.2")]
        if libraries and (root / "include/nccl.h").is_file():
            return Nccl(nvcc, root.absolute() / "include", libraries[0].absolute())
    raise InputError(f"--nccl needs NCCL's include/nccl.h and lib/libnccl.so.2.\n{cure}")


def _find_nvcc() -> Path:
    homes = [os.environ.get(name) for name in ("HOROVOD_CUDA_HOME", "CUDA_HOME")]
    named = [f"{home}/bin" for home in homes if home][:1]
    found = shutil.which("nvcc", path=os.pathsep.join(named or [*os.get_exec_path(), "/usr/local/cuda/bin"]))
    cure = (
        f"Install the CUDA {CUDA_MAJOR} toolkit, and set CUDA_HOME to it. Without NCCL, GPU ranks still train, "
        "and reduce in host memory."
    )
    if not found:
        raise InputError(
            f"--nccl needs CUDA's nvcc, not found {f'in {named[0]}' if named else 'on PATH'}.\n{cure}"
        )
    said = subprocess.run([found, "--version"], capture_output=True, text=True, errors="replace").stdout
    release = re.search(r"release (\d+)", said)
    if not release or int(release[1]) != CUDA_MAJOR:
        what = f"is of CUDA {release[1]}" if release else "does not tell its version"
        raise InputError(f"--nccl: {found} {what}, and TensorFlow needs CUDA {CUDA_MAJOR}.\n{cure}")
    return Path(found).absolute()
