"""Recognises the launcher that started this process, from its environment variables."""

import os
from typing import NamedTuple


class Launcher(NamedTuple):
    """The program that started this process, and what it says of the job."""

    name: str
    rank: int
    tasks: int
    local_tasks: int | None  # on this host, if the launcher tells


class _Variables(NamedTuple):
    """The environment variables in which a launcher gives the fields of `Launcher`."""

    rank: str
    tasks: str
    local_tasks: str | None


# The innermost comes first: horovodrun and mpirun may themselves run inside a Slurm step. A batch script alone has
# no step, and so no launcher.
_LAUNCHERS = {
    "horovodrun": _Variables("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    "mpirun": _Variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "srun": _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None),
    "mpiexec": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
}
_LOCAL_RANK_VARIABLES = (
    "HOROVOD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_LAUNCHER_PREFIXES = ("HOROVOD_", "OMPI_", "PMIX_", "PMI_", "SLURM_STEP_", "SLURM_PROCID")


def detect_launcher() -> Launcher | None:
    """Returns the launcher that started this process, or None if it was started directly."""
    for name, variables in _LAUNCHERS.items():
        if name == "srun" and "MPI_LOCALNRANKS" in os.environ:
            continue  # MPICH's mpiexec starts its proxies with srun, so its ranks inherit a step that is not theirs
        tasks = _number_in(variables.tasks)
        if tasks is not None:
            return Launcher(name, _number_in(variables.rank) or 0, tasks, _number_in(variables.local_tasks))
    return None


def local_rank() -> int:
    """Returns this process's number on its host, or 0 if no launcher tells."""
    for variable in _LOCAL_RANK_VARIABLES:
        number = _number_in(variable)
        if number is not None:
            return number
    return 0


def environment_without_launcher() -> dict[str, str]:
    """Returns the environment for a child process, which must not take itself for a rank of this job."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_PREFIXES)}


def _number_in(variable: str | None) -> int | None:
    text = os.environ.get(variable, "") if variable else ""
    return int(text) if text.isdigit() else None
