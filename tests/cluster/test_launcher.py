"""Launchers are recognised, and refused where their tasks could not form one job."""

import os
from unittest import mock

import pytest

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.horovod import version as horovod_version
from hvd_rl.cluster.launcher import Launcher, detect_launcher, environment_without_launcher
from hvd_rl.errors import InputError
from tests.support.jobs import run, the_error

STEP = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
HOROVODRUN = {"HOROVOD_RANK": "5", "HOROVOD_SIZE": "8", "HOROVOD_LOCAL_SIZE": "4"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "6", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script, outside any step
        (STEP, ("srun", 1, 2, None)),
        (STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}, ("srun", 1, 2, None)),
        (STEP | HOROVODRUN, ("horovodrun", 5, 8, 4)),
        (STEP | MPIRUN, ("mpirun", 2, 6, 3)),
        (STEP | {"PMI_RANK": "7", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}, ("mpiexec", 7, 8, 4)),
    ],
)
def test_the_innermost_launcher_is_recognised(set_variables, variables, expected):
    set_variables(variables)
    assert detect_launcher() == expected


def test_children_do_not_inherit_a_place_in_the_job(set_variables):
    set_variables(STEP | HOROVODRUN | MPIRUN | {"PMIX_RANK": "1", "SLURM_JOB_ID": "9"})
    inherited = environment_without_launcher()
    assert not inherited.keys() & {*STEP, *HOROVODRUN, *MPIRUN, "PMIX_RANK"}
    assert inherited["SLURM_JOB_ID"] == "9"


def test_srun_without_a_process_manager_is_refused_before_any_file_is_written(tmp_path):
    job = run("train", "cartpole", env=STEP | {"SLURM_PROCID": "0"}, cwd=tmp_path, status=2)
    assert "srun started 2 tasks" in the_error(job)
    assert "srun --mpi=pmix" in job.err
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(".mpi" in (horovod_version.installed_version() or ""), reason="Horovod has MPI")
def test_mpirun_is_refused_by_a_horovod_without_mpi():
    with mock.patch.dict(os.environ), pytest.raises(InputError, match=r"without MPI.*install-horovod --mpi"):
        Ranks(Launcher("mpirun", 0, 2, 2))


@pytest.mark.parametrize(
    ("launcher", "installed", "cure"),
    [
        ("horovodrun", None, r"not installed\. Run: hvd-rl install-horovod$"),
        ("mpirun", None, "hvd-rl install-horovod --mpi$"),
        (
            "horovodrun",
            "0.28.1+tf2.19.0.e0123abcd.mpi.t0123abcd",
            r"against TensorFlow 2\.19\.0, .* Rebuild it",
        ),
    ],
)
def test_a_launcher_without_a_fitting_horovod_is_refused(monkeypatch, launcher, installed, cure):
    monkeypatch.setattr(horovod_version, "installed_version", lambda: installed)
    with pytest.raises(InputError, match=cure):
        Ranks(Launcher(launcher, 0, 2, 2))
    assert Ranks(Launcher(launcher, 0, 1, 1)).size == 1
