"""The `hvd-rl sweep` command. The work is done in `experiments/sweep/`."""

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
    from hvd_rl.experiments.sweep.attempt import LOG_FILE
    from hvd_rl.experiments.sweep.grid import expand
    from hvd_rl.experiments.sweep.progress import print_table, tally
    from hvd_rl.experiments.sweep.runner import run_sweep

    require_one_process("sweep")
    grid = expand(config, overrides or [], seeds)
    sweep_runs = run_sweep(grid, run.expanduser(), ranks, parallel)
    print_table(sweep_runs)

    failed_runs = [sweep_run for sweep_run in sweep_runs if sweep_run.status == "failed"]
    if failed_runs:
        message = f"{tally(sweep_runs)}. The same command tries the failed runs again."
        for failed in failed_runs:
            message += f"\n{failed.path / LOG_FILE}:\n{textwrap.indent(failed.cause, '  ')}"
        raise JobError("\n".join(printable(line) for line in message.split("\n")))
    if any(sweep_run.status != "finished" for sweep_run in sweep_runs):
        print(f"{tally(sweep_runs)}. The same command resumes the sweep.")
        raise typer.Exit(STOPPED_STATUS)
