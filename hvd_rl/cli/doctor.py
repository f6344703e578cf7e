"""The `hvd-rl doctor` command, which prints the findings of `ops/doctor.py`."""

import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.cli.options import Json

if TYPE_CHECKING:
    from hvd_rl.ops.doctor import Checkup

_CURE_INDENT = 21  # under a finding's text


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
    allreduce = checkup.allreduce._asdict() if checkup.allreduce else None
    return json.dumps(
        {"passed": checkup.passed, "hosts": checkup.hosts, "findings": findings, "allreduce": allreduce}
    )


def _table(checkup: "Checkup") -> str:
    size = len(checkup.hosts)
    noun = "ranks" if size > 1 else "rank"
    lines = [f"{size} {noun} on {_list_each_once(checkup.hosts)}"]
    for finding, ranks in checkup.findings.items():
        line = f"{finding.verdict:<8} {finding.check:<11} {finding.text}"
        if len(ranks) != size:
            hosts = [checkup.hosts[rank] for rank in ranks]
            line += f" (rank {_list_each_once(ranks)} on {_list_each_once(hosts)})"
        lines.append(line)
        if finding.cure:
            lines.append(textwrap.indent(finding.cure, " " * _CURE_INDENT))
    return "\n".join(lines)


def _list_each_once(items: list[str] | list[int]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))
