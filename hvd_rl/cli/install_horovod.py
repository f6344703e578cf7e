"""`hvd-rl install-horovod`"""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text


def command(
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Compile again, ignoring the cache.")] = False,
) -> None:
    """Build Horovod against the installed TensorFlow, install it and check it on two ranks."""
    from hvd_rl.cluster.horovod_build import install_horovod

    console = Console(stderr=True, soft_wrap=True)
    last_line = ""
    with console.status("") as status:

        def show(step: str, percent: int | None) -> None:
            nonlocal last_line
            status.update(Text(step if percent is None else f"{step}: {percent}%"))
            line = step if percent is None else f"{step}: {percent // 10 * 10}%"
            if not console.is_terminal and line != last_line:
                console.print(Text(line))
            last_line = line

        version = install_horovod(show, rebuild=rebuild)
    print(f"Horovod {version} is installed, and summed correctly on two ranks.")
