"""The `hvd-rl report` command. The work is done in `experiments/report/`."""

from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import require_one_process


def command(
    runs: Annotated[list[Path], typer.Argument(help="Runs, sweeps, or folders that hold some.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")],
    figures: Annotated[
        Path | None, typer.Option(help="Also save every figure in this folder, as SVG, PDF and PNG.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Also save each run's score in this CSV file.")] = None,
    baselines: Annotated[
        Path | None, typer.Option(help="A CSV file of task,low,high: the scores that count as 0 and 1.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="Also plot this logged metric, such as train/kl; * matches anything."),
    ] = None,
    compare_envs: Annotated[
        bool, typer.Option("--compare-envs", help="Put one env's different settings on shared axes.")
    ] = False,
) -> None:
    """Write one self-contained page with learning curves, final scores and their intervals."""
    from hvd_rl.datasets.command_line import printable
    from hvd_rl.experiments.report.files import write_files
    from hvd_rl.experiments.report.page import FIGURE_FORMATS, Report
    from hvd_rl.experiments.report.run_table import as_csv

    require_one_process("report")
    report = Report(
        paths=[run.expanduser() for run in runs],
        baselines=baselines.expanduser() if baselines else None,
        formats=FIGURE_FORMATS if figures else ["svg"],
        metrics=metric or (),
        compare_envs=compare_envs,
    )

    files = [(out, report.page())]
    if csv:
        files.append((csv, as_csv(report.rows)))
    if figures:
        for figure in report.drawn:
            files += [(figures / f"{figure.name}.{suffix}", data) for suffix, data in figure.files.items()]
    replaced = write_files([(file.expanduser(), data) for file, data in files])

    print(printable(f"{out}: {report.tally}"))
    if csv:
        print(printable(f"{csv}: {len(report.rows):,} rows"))
    if figures:
        print(printable(f"{figures}: {len(report.drawn):,} figures"))
    if replaced:
        print(f"Replaced {len(replaced):,} of an earlier report's files.")
