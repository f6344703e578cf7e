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
    """Where CUDA's compiler, NCCL's headers and NCCL's library are."""

    nvcc: Path
    include: Path
    library: Path


class Flavour(NamedTuple):
    """What a build has besides Gloo."""

    mpi: Path | None = None  # its compiler wrapper
    nccl: Nccl | None = None

    @property
    def label(self) -> str:
        """The end of the build's version, which is empty for Gloo alone.

        It has a hash of the paths, because a wheel only works with the libraries that it was linked to.
        """
        parts = [name for name, part in self._asdict().items() if part]
        if not parts:
            return ""
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return f".{'.'.join(parts)}.t{digest}"


def choose_flavour(mpi: bool | None, nccl: bool | None) -> Flavour:
    """Returns what to build. True demands a part, False leaves it out, and None takes it if the host has it."""
    return Flavour(_find_if_wanted(mpi, _find_mpi), _find_if_wanted(nccl, _find_nccl))


def require_compiler() -> None:
    """Raises InputError unless a C++ compiler and make are on PATH."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    programs = {"a C++ compiler": compiler, "make": "make"}
    missing = [description for description, program in programs.items() if not shutil.which(program)]
    if missing:
        raise InputError(
            f"Building Horovod needs {' and '.join(missing)}, not found on PATH.\n"
            "Debian, Ubuntu: apt-get install build-essential. Fedora, RHEL: dnf install gcc-c++ make."
        )


def _find_if_wanted(wanted: bool | None, find: Callable[[], T]) -> T | None:
    if wanted is False:
        return None
    try:
        return find()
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
        roots = [Path(home)]
        cure = f"HOROVOD_NCCL_HOME is {home}, which does not hold both."
    else:
        # pip's comes first: it is the one that TensorFlow loads, and a process can hold only one.
        pip_roots = [Path(folder, "nvidia/nccl") for folder in sys.path]
        roots = [*pip_roots, nvcc.parents[1], Path("/usr")]
        cure = f"Run {INSTALL_CUDA}, or set HOROVOD_NCCL_HOME."
    for root in roots:
        libraries = [file for folder in _LIBRARY_FOLDERS for file in root.glob(f"{folder}/libnccl.so.2")]
        if libraries and (root / "include/nccl.h").is_file():
            return Nccl(nvcc, root.absolute() / "include", libraries[0].absolute())
    raise InputError(f"--nccl needs NCCL's include/nccl.h and lib/libnccl.so.2.\n{cure}")


def _find_nvcc() -> Path:
    """Returns CUDA's compiler. Raises InputError if there is none of the release that TensorFlow needs."""
    cure = (
        f"Install the CUDA {CUDA_MAJOR} toolkit, and set CUDA_HOME to it. Without NCCL, GPU ranks still train, "
        "and reduce in host memory."
    )
    if home := os.environ.get("HOROVOD_CUDA_HOME") or os.environ.get("CUDA_HOME"):
        folders = [f"{home}/bin"]
        place = f"in {home}/bin"
    else:
        folders = [*os.get_exec_path(), "/usr/local/cuda/bin"]
        place = "on PATH"
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not nvcc:
        raise InputError(f"--nccl needs CUDA's nvcc, not found {place}.\n{cure}")
    version_text = subprocess.run(
        [nvcc, "--version"], capture_output=True, text=True, errors="replace"
    ).stdout
    release = re.search(r"release (?P<major>\d+)", version_text)
    if not release or int(release["major"]) != CUDA_MAJOR:
        fault = f"is of CUDA {release['major']}" if release else "does not tell its version"
        raise InputError(f"--nccl: {nvcc} {fault}, and TensorFlow needs CUDA {CUDA_MAJOR}.\n{cure}")
    return Path(nvcc).absolute()
