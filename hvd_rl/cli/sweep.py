"""`hvd-rl sweep`"""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import require_one_process
from hvd_rl.errors import STOPPED_STATUS, JobError


def command(
    config: Annotated[str, typer.Argument(help="A preset's name or a YAML file; or several, with commas.")],
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each setting, counting up from its seed.")],
    run: Annotated[Path, typer.Option(help="The sweep's folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE,...]...", help="Settings to change. Several values make a grid."),
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, max=4096, help="Ranks of each run, on this host.")] = 1,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Runs at a time. Default: what the cores and GPUs hold.")
    ] = None,
) -> None:
    """Train every combination of settings with several seeds, or resume where the same command stopped."""
    from hvd_rl.datasets.command_line import printable
    from hvd_rl.experiments.sweep.attempt import LOG
    from hvd_rl.experiments.sweep.grid import expand
    from hvd_rl.experiments.sweep.runner import run_sweep
    from hvd_rl.experiments.sweep.table import print_table, tally

    require_one_process("sweep")
    rows = run_sweep(expand(config, overrides or [], seeds), run.expanduser(), ranks, parallel)
    print_table(rows)
    if failed := [row for row in rows if row.status == "failed"]:
        causes = [f"{row.path / LOG}:\n{textwrap.indent(row.cause, '  ')}" for row in failed]
        lines = [
            f"{tally(rows)}. The same command tries the failed runs again.",
            *"\n".join(causes).split("\n"),
        ]
        raise JobError("\n".join(map(printable, lines)))
    if any(row.status != "finished" for row in rows):
        print(f"{tally(rows)}. The same command resumes the sweep.")
        raise typer.Exit(STOPPED_STATUS)
