"""The `hvd-rl supervise` command. The work is done in `ops/supervision/`."""

from typing import Annotated

import typer

PARSING = {"allow_interspersed_args": False}  # the options after COMMAND are its own


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="Such as: horovodrun -np 2 hvd-rl train ...")
    ],
    restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="Start it again up to N times after a lost rank or host.")
    ] = 0,
    hosts_command: Annotated[
        str | None,
        typer.Option(
            metavar="CMD",
            help="A shell command that prints the live hosts as name:slots. They fill {hosts} and {ranks}.",
        ),
    ] = None,
) -> None:
    """Run a launcher, start it again after a lost host, and leave its ranks time to stop on SIGTERM."""
    from hvd_rl.ops.supervision.restarts import supervise

    raise typer.Exit(supervise(words, restarts, hosts_command))
