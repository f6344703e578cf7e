"""The command `hvd-rl check-env`, and its report as text."""

import json
import textwrap
from typing import Annotated, Any

import typer

from hvd_rl.cli.options import Json, Overrides, require_one_process
from hvd_rl.console import number_text
from hvd_rl.errors import InputError

_SEEDING_TEXTS = {
    "obeyed": "obeyed",
    "global": "ignored, but the global generators repeat an episode",
    "unrepeatable": "ignored, and episodes do not repeat",
    "constant": "makes no difference",
}


def command(
    config: Annotated[str, typer.Argument(help="A preset's name or a YAML file.")],
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="The longest that steps are timed for.")] = 5,
    as_json: Json = False,
) -> None:
    """Try a config's env with random actions, and suggest actor settings."""
    from hvd_rl.loading import load_config
    from hvd_rl.ops.check_env import check_env

    require_one_process("check-env")
    if not seconds > 0:
        raise InputError(f"--seconds: should be more than 0; got {seconds:g}.")
    report = check_env(load_config(config, overrides or []), seconds)
    print(json.dumps(report) if as_json else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    lines = [f"{label:<14}{value}" for label, value in _table_rows(report).items()]
    prefix = "warning: "
    for warning in report["warnings"]:
        lines.append(textwrap.fill(prefix + warning, width=110, subsequent_indent=" " * len(prefix)))
    cores = f"{report['cores']} cores" if report["cores"] > 1 else f"{report['cores']} core"
    settings = " ".join(f"{key}={value}" for key, value in report["suggested"].items())
    lines.append(f"suggested for {cores}: {settings}")
    return "\n".join(lines)


def _table_rows(report: dict[str, Any]) -> dict[str, str]:
    versions = "Python {python}, NumPy {numpy}, Gymnasium {gymnasium}".format(**report["versions"])
    mask_note = ", with a mask" if report["masked"] else ""
    rows = {
        "env": report["env"],
        "actor": f"{versions}; {report['actor_memory_mb']:,.0f} MB, started in {report['start_seconds']:.1f} s",
        "observations": report["observation_space"],
        "actions": report["action_space"] + mask_note,
        "step": f"{_format_times(report['step_seconds'])}, over {report['steps']:,} steps",
        "reset": _format_times(report["reset_seconds"]),
        "computing": f"{report['cpu_share']:.0%} of that time",
        "episodes": _format_episodes(report),
        "rewards": f"from {number_text(report['reward']['min'], 4)} to {number_text(report['reward']['max'], 4)}",
        "info numbers": ", ".join(report["info_keys"]) or "none",
        "seed": _SEEDING_TEXTS[report["seeding"]],
    }
    if report["agents"]:
        rows["agents"] = (
            f"{', '.join(report['agents'])}; steps and episodes are those of single agents, not of games"
        )
    if vector := report["vector"]:
        rows["vector env"] = f"{vector['envs']:,} envs take {vector['steps_per_second']:,.0f} steps a second"
        if vector["runs_ahead"]:
            rows["vector env"] += "; some run ahead while others reset"
    return rows


def _format_episodes(report: dict[str, Any]) -> str:
    if not report["episodes"]:
        return "none ended"
    truncated = report["episodes"] - report["terminated"]
    return (
        f"{report['episodes']:,} of mean length {report['episode_length']:.4g}: "
        f"{report['terminated']:,} terminated, {truncated:,} truncated"
    )


def _format_times(seconds: dict[str, float]) -> str:
    return f"mean {_milliseconds(seconds['mean'])}, longest {_milliseconds(seconds['max'])}"


def _milliseconds(seconds: float) -> str:
    three_digits = float(f"{1000 * seconds:.3g}")  # formatted again, so that 1230 is not written as 1.23e+03
    return f"{three_digits:g} ms"
