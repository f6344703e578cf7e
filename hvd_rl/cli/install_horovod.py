"""`hvd-rl install-horovod`"""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text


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

    console = Console(stderr=True, soft_wrap=True)
    last_line = ""
    with console.status("") as status:

        def show(step: str, percent: int | None) -> None:
            nonlocal last_line
            status.update(Text(step if percent is None else f"{step}: {percent}%"))
            line = step if percent is None else f"{step}: {percent // 10 * 10}%"
            if line != last_line and (not console.is_terminal or line.startswith("warning")):
                console.print(Text(line))
            last_line = line

        version = install_horovod(show, mpi=mpi, nccl=nccl, rebuild=rebuild)
    print(f"Horovod {version} is installed with {transports(version)}, and summed correctly on two ranks.")
