"""Builds Horovod against the installed TensorFlow, caches the wheel, installs it and proves it."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from hvd_rl.cluster.allreduce_check import ON_TWO_LOCAL_RANKS
from hvd_rl.cluster.horovod.edits import apply_edits
from hvd_rl.cluster.horovod.toolchains import Flavour, choose_flavour, require_compiler
from hvd_rl.cluster.horovod.version import (
    HOROVOD_VERSION,
    installed_version,
    is_up_to_date,
    local_version,
    transports,
)
from hvd_rl.cluster.host import cache_folder, usable_cores
from hvd_rl.cluster.launcher import environment_without_launcher
from hvd_rl.errors import InputError, JobError

SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
_TROUBLE = (
    r"\b(error|ERROR|Error):|CMake Error|Could NOT find|Killed|Segmentation|No module|Error: (?!Command)"
)
# Told what is going on, and how far along it is in percent where that is known.
Progress = Callable[[str, int | None], None]


def install_horovod(
    progress: Progress, *, mpi: bool | None = None, nccl: bool | None = None, rebuild: bool = False
) -> str:
    """Make `horovodrun` work in this environment. Returns the installed version.

    A part that is None is built if the host has it. With no wishes at all, an up-to-date build stays.
    """
    installed = installed_version()
    if installed and is_up_to_date() and (mpi, nccl, rebuild) == (None, None, False):
        _install(installed, None, progress, rebuild=False)
        return installed
    found, demanded = choose_flavour(mpi, nccl), choose_flavour(bool(mpi), bool(nccl))
    try:
        return _install(_version(found), found, progress, rebuild=rebuild)
    except JobError as error:
        if found == demanded:
            raise
        progress(f"warning: {error}\nTrying again with {transports(_version(demanded))} only", None)
    return _install(_version(demanded), demanded, progress, rebuild=rebuild)


def _version(flavour: Flavour) -> str:
    return f"{HOROVOD_VERSION}+{local_version()}{flavour.label}"


def _install(version: str, flavour: Flavour | None, progress: Progress, *, rebuild: bool) -> str:
    """Without a flavour, only checks what is installed."""
    # The C library is part of the key because a home folder may be shared by unlike hosts.
    system = "-".join([sys.implementation.cache_tag, platform.machine(), "".join(platform.libc_ver())])
    folder = cache_folder() / "horovod" / f"{version}-{system}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder.") from None
    with FileLock(folder / "lock"):
        log = folder / "install.log"
        log.write_text("")
        if flavour is not None and (rebuild or installed_version() != version):
            wheel = None if rebuild else next(folder.glob("*.whl"), None)
            if wheel is None:
                wheel = _build_wheel(flavour, folder, log, progress)
            progress(f"Installing {wheel}", None)
            _run([*PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], log, "Installing Horovod")
            _run([*PIP, "install", str(wheel)], log, "Installing Horovod's dependencies")
        progress("Checking an allreduce on two ranks", None)
        _run(ON_TWO_LOCAL_RANKS, log, "The two-rank check", environment_without_launcher())
    return version


def _build_environment(flavour: Flavour, folder: Path) -> dict[str, str]:
    # The flavour alone decides what is built, or the cached wheel would not be what its name says.
    deciding = ("HOROVOD_WITH", "HOROVOD_GPU", "HOROVOD_NCCL_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(deciding)}
    tools = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    if nccl := flavour.nccl:
        link = folder / "libnccl.so"  # the only name that CMake looks for, and pip's NCCL lacks it
        link.unlink(missing_ok=True)
        link.symlink_to(nccl.library)
        run_path = shlex.quote(f"-Wl,-rpath,{nccl.library.parent}")
        tools.insert(1, str(nccl.nvcc.parent))
        # Horovod's search for CUDA misses the headers where conda keeps them.
        targets = nccl.nvcc.parents[1].glob("targets/*-linux")
        prefixes = [*map(str, targets), environment.get("CMAKE_PREFIX_PATH")]
        environment |= {
            "CMAKE_PREFIX_PATH": os.pathsep.join(filter(None, prefixes)),
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_CUDA_HOME": str(nccl.nvcc.parents[1]),
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_INCLUDE": str(nccl.include),
            "HOROVOD_NCCL_LIB": str(folder),
            "LDFLAGS": f"{environment.get('LDFLAGS', '')} {run_path}",
        }
    return environment | {
        "PATH": os.pathsep.join(tools),
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if flavour.mpi else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "MAKEFLAGS": f"-j{min(usable_cores(), 8)}",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the vendored Gloo otherwise
        "CXXFLAGS": environment.get("CXXFLAGS", "") + " -include stdexcept",  # for g++ 13 and later
    }


def _build_wheel(flavour: Flavour, folder: Path, log: Path, progress: Progress) -> Path:
    require_compiler()
    progress("Installing CMake", None)
    _run([*PIP, "install", "cmake>=3.13", "wheel", "cloudpickle"], log, "Installing the build tools")
    environment = _build_environment(flavour, folder)
    step = f"Compiling Horovod with {transports(_version(flavour))}"
    with tempfile.TemporaryDirectory(prefix="hvd-rl-horovod-") as name:
        scratch = Path(name)
        progress(f"Downloading Horovod {HOROVOD_VERSION}", None)
        source = _download_source(scratch, log, environment)
        apply_edits(source)

        def compiled(line: str) -> None:
            if percent := re.search(r"\[\s*(\d+)%\]", line):
                progress(step, int(percent[1]))

        progress(step, 0)
        command = [*PIP, "wheel", "-v", "--no-deps", "--no-build-isolation", "-w", name, str(source)]
        # Set only now: pip would refuse a download whose version differs from the one it asked for.
        environment["HOROVOD_LOCAL_VERSION"] = local_version() + flavour.label
        _run(command, log, step, environment, compiled)
        wheel = next(scratch.glob("*.whl"))
        # Copy under another name first, so that an interrupted copy is never taken for a cached wheel.
        return Path(shutil.copy(wheel, folder / "partial")).replace(folder / wheel.name)


def _download_source(scratch: Path, log: Path, environment: dict[str, str]) -> Path:
    # pip runs the archive's setup.py, so it has to be pip that checks the hash, before it does so.
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"horovod=={HOROVOD_VERSION} --hash=sha256:{SOURCE_SHA256}\n")
    options = ["--no-deps", "--no-binary", "horovod", "--no-build-isolation", "-d", str(scratch)]
    _run([*PIP, "download", *options, "-r", str(requirements)], log, "Downloading Horovod", environment)
    with tarfile.open(scratch / f"horovod-{HOROVOD_VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
        archive.extractall(scratch)
    return scratch / f"horovod-{HOROVOD_VERSION}"


def _run(
    command: list[str],
    log: Path,
    step: str,
    environment: dict[str, str] | None = None,
    on_line: Callable[[str], None] = lambda line: None,
) -> None:
    lines = []
    with (
        log.open("a", buffering=1) as record,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            record.write(line)
            lines.append(line.strip())
            on_line(line)
    if process.returncode:
        errors = [line for line in lines if re.search(_TROUBLE, line)]
        shown = "\n".join(f"  {line[:200]}" for line in errors[:5] or lines[-5:])
        raise JobError(
            f"{step} failed:\n{shown}\nThe whole output is in {log}. Horovod needs pip, a package index, "
            "a C++17 compiler and about 2 GB of memory per core. Then run: hvd-rl install-horovod --rebuild"
        )
