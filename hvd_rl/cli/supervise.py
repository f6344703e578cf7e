"""The `hvd-rl supervise` command. The work is done in `ops/supervisor.py`."""

from typing import Annotated

import typer

PARSING = {"allow_interspersed_args": False}  # the options after COMMAND are its own


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="COMMAND...", help="Such as: horovodrun -np 2 hvd-rl train ...")
    ],
) -> None:
    """Run a launcher, leave its ranks time to stop on SIGTERM, and exit with 75 after a stop."""
    from hvd_rl.ops.supervisor import supervise

    raise typer.Exit(supervise(words))
