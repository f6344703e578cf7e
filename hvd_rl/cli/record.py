"""`hvd-rl record` writes a policy's episodes as a dataset."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import Best, Overrides, Run, TrustCode, require_one_process
from hvd_rl.errors import InputError


def command(
    run: Run,
    out: Annotated[Path, typer.Argument(help="A new folder for the dataset.")],
    steps: Annotated[int, typer.Option(min=1, help="Transitions to record.")],
    overrides: Overrides = None,
    epsilon: Annotated[float, typer.Option(help="Chance of a random action.")] = 0.0,
    best: Best = False,
    trust_code: TrustCode = False,
) -> None:
    """Play a run's policy in its evaluation env, and write the episodes as an RLDS dataset.

    A policy with probabilities is sampled.
    """
    from hvd_rl.console import Console, number_text
    from hvd_rl.serving.playing import record
    from hvd_rl.serving.saved_run import open_run

    require_one_process("record")
    if not 0 <= epsilon <= 1:
        raise InputError(f"--epsilon: should be between 0 and 1; got {epsilon}.")
    saved_run = open_run(run, overrides or [], best=best, trust_code=trust_code)
    with Console().task("recording") as show_progress:
        returns = record(saved_run, out, steps, epsilon, show_progress)
    mean_return = f" with a mean return of {number_text(statistics.fmean(returns))}" if returns else ""
    print(f"{out}: {steps:,} transitions; {len(returns):,} whole episodes{mean_return}")
