"""Recognises the launcher that started this process, from its environment variables."""

import os
from typing import NamedTuple

# Name, then the variables for rank, size and the number of ranks on this host. The innermost comes first:
# horovodrun and mpirun may themselves run inside a Slurm step. A batch script alone has no step.
_LAUNCHERS = (
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
_PREFIXES = ("HOROVOD_", "OMPI_", "PMIX_", "PMI_", "SLURM_STEP_", "SLURM_PROCID")


class Launcher(NamedTuple):
    name: str
    rank: int
    tasks: int
    local_tasks: int | None


def detect_launcher() -> Launcher | None:
    for name, *variables in _LAUNCHERS:
        rank, tasks, local = (os.environ.get(variable, "") for variable in variables)
        # MPICH's mpiexec starts its helpers with srun, so its ranks inherit a step that is not theirs.
        if tasks.isdigit() and not (name == "srun" and "MPI_LOCALNRANKS" in os.environ):
            return Launcher(
                name, int(rank) if rank.isdigit() else 0, int(tasks), int(local) if local.isdigit() else None
            )
    return None


def local_rank() -> int:
    """This process's number on its host, as far as its launcher tells."""
    names = ("HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), 0)


def environment_without_launcher() -> dict[str, str]:
    """For child processes, which must not take themselves for ranks of this job."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_PREFIXES)}
