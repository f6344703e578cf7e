"""`hvd-rl predict` adds a policy's actions to a table."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import Accept, Best, MaskOptional, Run, TrustCode
from hvd_rl.errors import InputError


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
    accept: Accept = None,
    mask_optional: MaskOptional = False,
    partial_history: Annotated[
        bool,
        typer.Option(
            "--partial-history", help="Start a recurrent policy afresh where earlier steps are absent."
        ),
    ] = False,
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
    policy = load_policy(
        run, best=best, trust_code=trust_code, accept=accept or (), mask_optional=mask_optional
    )
    if "strict" not in reading_options:  # It decides how the log's categories were decoded.
        settings = settings.model_copy(update={"strict": policy.reading.strict})

    notes = Notes()
    recall = None
    if policy.has_memory:
        recall = partial(
            table_history,
            reader=policy.table_reader,
            given=settings,
            trained=policy.reading,
            inputs=policy.last_step_inputs,
            notes=notes,
            partial=partial_history,
        )
    rows = annotate_table(
        source=table.expanduser(),
        out=out.expanduser(),
        reader=policy.table_reader,
        predict=policy.on_rows,
        settings=settings,
        notes=notes,
        recall=recall,
    )
    for warning in notes.warnings:
        Console().warn(printable(warning))
    print(printable(f"Wrote {rows:,} rows to {out}."))
