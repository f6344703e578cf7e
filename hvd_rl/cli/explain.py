"""The `hvd-rl explain` command. The work is done in `experiments/explanation/`."""

from pathlib import Path
from typing import Annotated

import typer

from hvd_rl.cli.options import Baseline, Best, Overrides, Run, Since, TrustCode, require_one_process


def command(
    run: Run,
    dataset: Annotated[str, typer.Option(help="The log to judge the policy on.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")],
    overrides: Overrides = None,
    baseline: Baseline = None,
    since: Since = None,
    best: Best = False,
    trust_code: TrustCode = False,
) -> None:
    """Write one page for a decision-maker: the verdict, what the policy does differently, where that pays, and why."""
    from hvd_rl.datasets.command_line import printable
    from hvd_rl.experiments.report.files import require_replaceable, write_files
    from hvd_rl.ope.evaluation import Request

    require_one_process("explain")
    require_replaceable(out.expanduser())
    request = Request([run], dataset, baseline, None, overrides or [], best=best, trust_code=trust_code)
    (judgement,) = request.on_log(since)
    from hvd_rl.experiments.explanation.page import explanation_page  # TensorFlow has now been set up

    write_files([(out.expanduser(), explanation_page(judgement, request.baseline))])
    print(printable(f"{out}: verdict: {judgement.result['verdict']}. {judgement.result['reason']}"))
