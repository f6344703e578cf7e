"""What install-horovod decides and says. Nothing here compiles, or changes the installed Horovod."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from hvd_rl.cluster.horovod import build as horovod_build
from hvd_rl.cluster.horovod.edits import EDITS, apply_edits
from hvd_rl.cluster.horovod.toolchains import Flavour, choose_flavour
from hvd_rl.cluster.horovod.version import transports
from hvd_rl.console import Console
from hvd_rl.errors import InputError, JobError
from tests.cluster.programs import write_program
from tests.support.jobs import run, the_error


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """An empty folder, as the only place where programs, CUDA and NCCL are looked for."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path


def add_cuda(tools, release="12.9"):
    write_program(tools / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V{release}.86'")


def add_nccl(root):
    for name in ("include/nccl.h", "lib/libnccl.so.2"):
        write_program(root / name)


@pytest.mark.parametrize(
    ("option", "cause", "cure"),
    [
        ("--rebuild", "needs a C++ compiler and make", "apt-get install build-essential"),
        ("--mpi", "mpicxx, not found on PATH", "module load openmpi"),
        ("--nccl", "nvcc, not found", "CUDA 12 toolkit"),
    ],
)
def test_a_missing_tool_is_named_with_its_cure(tools, option, cause, cure):
    message = the_error(run("install-horovod", option, status=2))
    assert cause in message
    assert cure in message


def test_mpi_and_nccl_are_taken_when_found_unless_declined(tools):
    assert choose_flavour(None, None) == Flavour()
    write_program(tools / "bin/mpicxx")
    add_cuda(tools)
    assert transports(choose_flavour(None, None).label) == "Gloo and MPI"
    with pytest.raises(InputError, match=r"nccl\.h"):
        choose_flavour(None, True)
    add_nccl(tools)
    assert transports(choose_flavour(None, None).label) == "Gloo, MPI and NCCL"
    assert transports(choose_flavour(False, None).label) == "Gloo and NCCL"
    assert choose_flavour(False, False).label == ""


def test_a_cuda_that_tensorflow_is_not_built_for_is_not_used(tools):
    add_cuda(tools, "13.0")
    add_nccl(tools)
    assert choose_flavour(None, None).nccl is None
    with pytest.raises(InputError, match="is of CUDA 13, and TensorFlow needs CUDA 12"):
        choose_flavour(None, True)


def test_the_nccl_that_tensorflow_loads_is_preferred_and_gets_its_own_cached_wheel(tools, monkeypatch):
    add_cuda(tools)
    add_nccl(tools)
    with_toolkit_nccl = choose_flavour(False, True)
    add_nccl(tools / "site/nvidia/nccl")
    monkeypatch.delenv("HOROVOD_NCCL_HOME")
    monkeypatch.setattr(sys, "path", [str(tools / "site"), *sys.path])
    with_pip_nccl = choose_flavour(False, True)
    assert with_pip_nccl.nccl.library == tools / "site/nvidia/nccl/lib/libnccl.so.2"
    assert with_pip_nccl.label != with_toolkit_nccl.label


@pytest.fixture
def failing_pip(tools, monkeypatch):
    """Fails every build, and returns the file that lists which of them had MPI."""
    for name in ("c++", "make", "mpicxx"):
        write_program(tools / "bin" / name)
    failure = f'echo "${{HOROVOD_WITH_MPI:-0}}" >>{tools}/tries; echo chatter; echo "ERROR: no index"; exit 1'
    write_program(tools / "pip", f'[ "$1" = install ] || {{ {failure}; }}')
    monkeypatch.setattr(horovod_build, "PIP", [str(tools / "pip")])
    return tools / "tries"


def test_a_failed_step_shows_its_error_and_where_the_log_is(failing_pip):
    with pytest.raises(JobError, match=r"Downloading Horovod failed:\n  ERROR: no index\n") as caught:
        horovod_build.install_horovod(Console(), mpi=True, rebuild=True)
    assert "chatter" in Path(re.search(r"output is in (\S+\.log)", str(caught.value))[1]).read_text()
    assert failing_pip.read_text().split() == ["1"]  # MPI was asked for, so nothing less is tried


def test_a_part_that_was_only_detected_is_dropped_if_its_build_fails(failing_pip, capsys):
    with pytest.raises(JobError):
        horovod_build.install_horovod(Console(), rebuild=True)
    assert failing_pip.read_text().split() == ["1", "0"]
    assert "\nTrying again with Gloo only\n" in capsys.readouterr().err


def test_the_percentages_that_make_prints_are_shown_as_progress(tmp_path):
    write_program(tmp_path / "build", "echo '[  7%] Building'; echo chatter; echo '[100%] Built'")
    console = mock.MagicMock()
    horovod_build._compile([str(tmp_path / "build")], tmp_path / "log", "Compiling", {}, console)
    show = console.task.return_value.__enter__.return_value
    assert show.call_args_list == [mock.call(0.07), mock.call(1.0)]


def test_a_source_that_an_edit_does_not_fit_is_refused(tmp_path):
    for edit in EDITS:
        write_program(tmp_path / edit.file)
    with pytest.raises(JobError, match="exactly once in Horovod's source"):
        apply_edits(tmp_path)
