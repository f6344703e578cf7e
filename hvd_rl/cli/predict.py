"""`hvd-rl predict` adds a policy's actions to a table."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.cli.options import Best, Run, TrustCode
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    import numpy as np


def command(
    run: Run,
    table: Annotated[
        Path, typer.Argument(help="A CSV, TSV, JSON Lines, Parquet or .xlsx file with the features.")
    ],
    out: Annotated[Path, typer.Argument(help="The file to write: .csv, .tsv, .jsonl or .parquet.")],
    options: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE...]", help="Reading options, such as decimal=, or encoding=cp1250."
        ),
    ] = None,
    best: Best = False,
    trust_code: TrustCode = False,
) -> None:
    """Add the policy's action and Q-values to each row of a table. Features are matched by name."""
    from hvd_rl.console import Console
    from hvd_rl.datasets.command_line import printable, split_words
    from hvd_rl.datasets.notes import Notes
    from hvd_rl.datasets.opening import reading_settings
    from hvd_rl.serving.policy import load_policy
    from hvd_rl.serving.predict import annotate_table
    from hvd_rl.serving.table_history import table_history

    paths, reading_options = split_words(options or [])
    if paths:
        raise InputError(f"{paths[0]}: predict takes one table. The words after OUT are KEY=VALUE options.")
    settings = reading_settings(reading_options)
    policy = load_policy(run, best=best, trust_code=trust_code)

    def predict(
        observations: "np.ndarray", mask: "np.ndarray | None"
    ) -> tuple["np.ndarray", "np.ndarray | None"]:
        actions = policy.act(observations, mask)
        return actions, policy.q_values(observations) if policy.has_q_values else None

    notes = Notes()
    recall = None
    if policy.has_memory:
        recall = partial(
            table_history,
            task=policy.task,
            given=settings,
            trained=policy.reading,
            inputs=policy.last_step_inputs,
            notes=notes,
        )
    rows = annotate_table(
        source=table.expanduser(),
        out=out.expanduser(),
        spec=policy.task,
        predict=policy.along_episodes if policy.has_memory else predict,
        settings=settings,
        trained=policy.columns,
        notes=notes,
        recall=recall,
    )
    for warning in notes.warnings:
        Console().warn(printable(warning))
    print(printable(f"Wrote {rows:,} rows to {out}."))
