"""`hvd-rl doctor`"""

import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.cli.options import Json

if TYPE_CHECKING:
    from hvd_rl.ops.doctor import Checkup


def command(
    run: Annotated[Path, typer.Option(help="Where runs will be written.")] = Path("runs"),
    replicas: Annotated[
        int, typer.Option(min=1, max=256, help="Train on this many devices, as cluster.replicas would.")
    ] = 1,
    as_json: Json = False,
) -> None:
    """Check this host, or under a launcher every rank, and say how to cure what is wrong."""
    from hvd_rl.ops.doctor import check_job

    checkup = check_job(run.expanduser(), replicas)
    if checkup.rank != 0:
        return  # if it failed too, the launcher might end rank 0 before the report is out
    print(_json(checkup) if as_json else _table(checkup), flush=True)
    if not checkup.passed:
        raise typer.Exit(1)


def _json(checkup: "Checkup") -> str:
    findings = [finding._asdict() | {"ranks": ranks} for finding, ranks in checkup.findings.items()]
    allreduce = checkup.allreduce and checkup.allreduce._asdict()
    return json.dumps(
        {"passed": checkup.passed, "hosts": checkup.hosts, "findings": findings, "allreduce": allreduce}
    )


def _table(checkup: "Checkup") -> str:
    size = len(checkup.hosts)
    lines = [f"{size} rank{'s' * (size > 1)} on {', '.join(dict.fromkeys(checkup.hosts))}"]
    for finding, ranks in checkup.findings.items():
        hosts = ", ".join(dict.fromkeys(checkup.hosts[rank] for rank in ranks))
        where = "" if len(ranks) == size else f" (rank {', '.join(map(str, ranks))} on {hosts})"
        lines.append(f"{finding.verdict:<8} {finding.check:<11} {finding.text}{where}")
        if finding.cure:
            lines.append(textwrap.indent(finding.cure, " " * 21))
    return "\n".join(lines)
