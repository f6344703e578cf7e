"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.errors import InputError

Run = Annotated[Path, typer.Argument(help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Best = Annotated[bool, typer.Option("--best", help="Use the best policy of the run, not its latest.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import the code that the run's config names.")]
Baseline = Annotated[
    str | None,
    typer.Option(help="Compare with this: action=LABEL, column=NAME, a run folder, or file.py:function."),
]
Since = Annotated[
    str | None, typer.Option(metavar="DATE", help="Use only the log's steps from this date on.")
]
Accept = Annotated[
    list[str] | None,
    typer.Option(metavar="FEATURE", help="Serve this feature even if it is missing, or unlike the log's."),
]
MaskOptional = Annotated[
    bool, typer.Option("--mask-optional", help="A row that does not say which actions it allows, allows all.")
]


def require_one_process(command: str) -> None:
    """Raises InputError if a launcher has started several copies of a command that has no use for ranks."""
    launcher = detect_launcher()
    if launcher and launcher.tasks > 1:
        raise InputError(f"{command} runs as one process. Start it without {launcher.name}.")
