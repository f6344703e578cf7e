"""The `hvd-rl sagemaker` command. The work is done in `ops/sagemaker.py`."""

from typing import Annotated

import typer

PARSING = {"ignore_unknown_options": True}  # SageMaker passes each hyper-parameter as an option


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[--KEY VALUE]...", help="Hyper-parameters: config, and any settings."),
    ] = None,
) -> None:
    """Train as a SageMaker job: from its hyper-parameters and channels, into its folders."""
    from hvd_rl.ops.sagemaker import run_job

    raise typer.Exit(run_job(words or []))
