"""The `hvd-rl install-horovod` command. The work is done in `cluster/horovod/build.py`."""

from typing import Annotated

import typer


def command(
    mpi: Annotated[
        bool | None, typer.Option(help="Add MPI, for mpirun and srun. Default: if mpicxx is on PATH.")
    ] = None,
    nccl: Annotated[
        bool | None, typer.Option(help="Add NCCL, to reduce on GPUs. Default: if CUDA 12 and NCCL are found.")
    ] = None,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Compile again, ignoring the cache.")] = False,
) -> None:
    """Build Horovod against the installed TensorFlow, install it and check it on two ranks."""
    from hvd_rl.cluster.horovod.build import install_horovod
    from hvd_rl.cluster.horovod.version import transports
    from hvd_rl.console import Console

    version = install_horovod(Console(), mpi=mpi, nccl=nccl, rebuild=rebuild)
    print(f"Horovod {version} is installed with {transports(version)}, and summed correctly on two ranks.")
