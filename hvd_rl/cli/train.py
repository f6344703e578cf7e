"""The `hvd-rl train` command. The work is done in `training/launch.py`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import Json, Overrides
from hvd_rl.errors import STOPPED_STATUS


def command(
    config: Annotated[str, typer.Argument(help="A preset's name or a YAML file.")],
    overrides: Overrides = None,
    run: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/CONFIG.")] = None,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes",
            help="Resume under new values of such settings as the learning rate, exploration and env.kwargs.",
        ),
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Write a TensorFlow profile and a Horovod timeline.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Train an agent, or resume where the same command stopped."""
    from hvd_rl.loading import load_config
    from hvd_rl.runs.summary_file import reached_its_return
    from hvd_rl.training.launch import train_as_command

    summary = train_as_command(
        load_config(config, overrides or []),
        run or Path("runs", Path(config).stem),
        allow_changes=allow_changes,
        profile=profile,
    )
    if as_json and summary["rank"] == 0:
        print(json.dumps(summary))
    if summary["status"] == "stopped" and not reached_its_return(summary):
        raise typer.Exit(STOPPED_STATUS)
