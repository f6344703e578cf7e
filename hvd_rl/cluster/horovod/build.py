"""Builds Horovod against the installed TensorFlow, caches the wheel, installs it and checks it on two ranks."""

import contextlib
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
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from hvd_rl.cluster.allreduce_check import ON_TWO_LOCAL_RANKS
from hvd_rl.cluster.horovod.edits import apply_edits
from hvd_rl.cluster.horovod.toolchains import Flavour, Nccl, choose_flavour, require_compiler
from hvd_rl.cluster.horovod.version import (
    HOROVOD_VERSION,
    installed_version,
    is_up_to_date,
    local_version,
    transports,
)
from hvd_rl.cluster.host import usable_cores
from hvd_rl.cluster.launcher import environment_without_launcher
from hvd_rl.config.cache_folder import cache_folder
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError

SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
_ERROR_LINE = (
    r"\b(error|ERROR|Error):|CMake Error|Could NOT find|Killed|Segmentation|No module|Error: (?!Command)"
)


def install_horovod(
    console: Console, *, mpi: bool | None = None, nccl: bool | None = None, rebuild: bool = False
) -> str:
    """Makes `horovodrun` work in this environment, and returns the installed version.

    A part that is None is built if the host has it, and is dropped if that build fails. If nothing is asked for, an
    up-to-date build stays, whatever parts it has.
    """
    installed = installed_version()
    asks_for_nothing = mpi is None and nccl is None and not rebuild
    if installed and is_up_to_date() and asks_for_nothing:
        with _locked_cache(installed) as (_, log):
            _check_on_two_ranks(log, console)
        return installed
    detected = choose_flavour(mpi, nccl)
    demanded = choose_flavour(bool(mpi), bool(nccl))
    try:
        return _install(detected, console, rebuild=rebuild)
    except JobError as error:
        if detected == demanded:
            raise
        console.warn(f"{error}\nTrying again with {transports(_version(demanded))} only")
    return _install(demanded, console, rebuild=rebuild)


def _version(flavour: Flavour) -> str:
    return f"{HOROVOD_VERSION}+{local_version()}{flavour.label}"


def _install(flavour: Flavour, console: Console, *, rebuild: bool) -> str:
    """Installs and checks a flavour, from its cached wheel if there is one. Returns its version."""
    version = _version(flavour)
    with _locked_cache(version) as (folder, log):
        if rebuild or installed_version() != version:
            wheel = None if rebuild else next(folder.glob("*.whl"), None)
            if wheel is None:
                wheel = _build_wheel(flavour, folder, log, console)
            console.say(f"Installing {wheel}")
            _run([*PIP, "install", "--force-reinstall", "--no-deps", str(wheel)], log, "Installing Horovod")
            _run([*PIP, "install", str(wheel)], log, "Installing Horovod's dependencies")
        _check_on_two_ranks(log, console)
    return version


@contextlib.contextmanager
def _locked_cache(version: str) -> Iterator[tuple[Path, Path]]:
    """Yields the folder for this version's wheel and an empty log in it. Other installers wait for the block."""
    # The C library is part of the name because a home folder may be shared by unlike hosts.
    system = "-".join([sys.implementation.cache_tag, platform.machine(), "".join(platform.libc_ver())])
    folder = cache_folder() / "horovod" / f"{version}-{system}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder.") from None
    with FileLock(folder / "lock"):
        log = folder / "install.log"
        log.write_text("")
        yield folder, log


def _check_on_two_ranks(log: Path, console: Console) -> None:
    console.say("Checking an allreduce on two ranks")
    _run(ON_TWO_LOCAL_RANKS, log, "The two-rank check", environment_without_launcher())


def _build_environment(flavour: Flavour, folder: Path) -> dict[str, str]:
    """Returns the environment variables under which Horovod's setup.py builds this flavour."""
    # The flavour alone decides what is built, or the cached wheel would not be what its name says.
    build_options = ("HOROVOD_WITH", "HOROVOD_GPU", "HOROVOD_NCCL_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(build_options)}
    tool_folders = [sysconfig.get_path("scripts")]
    if flavour.nccl:
        tool_folders.append(str(flavour.nccl.nvcc.parent))
        environment |= _prepare_nccl(flavour.nccl, folder)
    mpi_option = "HOROVOD_WITH_MPI" if flavour.mpi else "HOROVOD_WITHOUT_MPI"
    return environment | {
        "PATH": os.pathsep.join([*tool_folders, *os.get_exec_path()]),
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        mpi_option: "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "MAKEFLAGS": f"-j{min(usable_cores(), 8)}",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the vendored Gloo otherwise
        "CXXFLAGS": environment.get("CXXFLAGS", "") + " -include stdexcept",  # for g++ 13 and later
    }


def _prepare_nccl(nccl: Nccl, folder: Path) -> dict[str, str]:
    """Puts a link to NCCL's library into `folder`, and returns the variables that make the build use it."""
    link = folder / "libnccl.so"  # the only name that CMake looks for, and pip's NCCL lacks it
    link.unlink(missing_ok=True)
    link.symlink_to(nccl.library)
    cuda_home = nccl.nvcc.parents[1]
    # Horovod's search for CUDA misses the headers where conda keeps them.
    prefixes = [str(target) for target in cuda_home.glob("targets/*-linux")]
    if user_prefixes := os.environ.get("CMAKE_PREFIX_PATH"):
        prefixes.append(user_prefixes)
    run_path = shlex.quote(f"-Wl,-rpath,{nccl.library.parent}")
    return {
        "CMAKE_PREFIX_PATH": os.pathsep.join(prefixes),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_CUDA_HOME": str(cuda_home),
        "HOROVOD_NCCL_LINK": "SHARED",
        "HOROVOD_NCCL_INCLUDE": str(nccl.include),
        "HOROVOD_NCCL_LIB": str(folder),
        "LDFLAGS": f"{os.environ.get('LDFLAGS', '')} {run_path}",
    }


def _build_wheel(flavour: Flavour, folder: Path, log: Path, console: Console) -> Path:
    """Downloads, edits and compiles Horovod's source, and returns the wheel, which it leaves in `folder`."""
    require_compiler()
    console.say("Installing CMake")
    _run([*PIP, "install", "cmake>=3.13", "wheel", "cloudpickle"], log, "Installing the build tools")
    environment = _build_environment(flavour, folder)
    with tempfile.TemporaryDirectory(prefix="hvd-rl-horovod-") as scratch_name:
        scratch = Path(scratch_name)
        console.say(f"Downloading Horovod {HOROVOD_VERSION}")
        source = _download_source(scratch, log, environment)
        apply_edits(source)
        # This is set only now, because pip would refuse a download whose version differs from the one it asked for.
        environment["HOROVOD_LOCAL_VERSION"] = local_version() + flavour.label
        command = [*PIP, "wheel", "-v", "--no-deps", "--no-build-isolation", "-w", str(scratch), str(source)]
        _compile(
            command, log, f"Compiling Horovod with {transports(_version(flavour))}", environment, console
        )
        wheel = next(scratch.glob("*.whl"))
        # Copy under another name first, so that an interrupted copy is never taken for a cached wheel.
        return Path(shutil.copy(wheel, folder / "partial")).replace(folder / wheel.name)


def _compile(command: list[str], log: Path, step: str, environment: dict[str, str], console: Console) -> None:
    """Runs the build, and shows the progress that make prints in the form `[ 42%]`."""
    console.say(step)
    with console.task("compiling") as show:

        def show_progress_in(line: str) -> None:
            if progress := re.search(r"\[\s*(?P<percent>\d+)%\]", line):
                show(int(progress["percent"]) / 100)

        _run(command, log, step, environment, on_line=show_progress_in)


def _download_source(scratch: Path, log: Path, environment: dict[str, str]) -> Path:
    """Downloads and unpacks Horovod's source in `scratch`, and returns its folder."""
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
    """Runs a command, and appends its output to the log. If it fails, a JobError names `step` and quotes the errors."""
    lines = []
    with (
        log.open("a", buffering=1) as log_file,
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process,
    ):
        assert process.stdout is not None
        for line in process.stdout:
            log_file.write(line)
            lines.append(line.strip())
            on_line(line)
    if process.returncode:
        errors = [line for line in lines if re.search(_ERROR_LINE, line)]
        telling_lines = errors[:5] if errors else lines[-5:]
        shown = "\n".join(f"  {line[:200]}" for line in telling_lines)
        raise JobError(
            f"{step} failed:\n{shown}\nThe whole output is in {log}. Horovod needs pip, a package index, "
            "a C++17 compiler and about 2 GB of memory per core. Then run: hvd-rl install-horovod --rebuild"
        )
