"""`hvd-rl predict` adds a policy's actions to a table."""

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
    explore: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="Take this share of the actions at random, and write their propensities."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Of those draws. Default: new ones each time.")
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
    from hvd_rl.datasets.command_line import printable, split_words
    from hvd_rl.datasets.opening import reading_settings
    from hvd_rl.serving.predict import predict

    paths, reading_options = split_words(options or [])
    if paths:
        raise InputError(f"{paths[0]}: predict takes one table. The words after OUT are KEY=VALUE options.")
    reading_settings(reading_options)  # refuses an unknown one, which might be taken for an argument below
    rows = predict(
        run,
        table,
        out,
        explore=explore,
        seed=seed,
        accept=accept or (),
        mask_optional=mask_optional,
        partial_history=partial_history,
        best=best,
        trust_code=trust_code,
        **reading_options,
    )
    print(printable(f"Wrote {rows:,} rows to {out}."))
