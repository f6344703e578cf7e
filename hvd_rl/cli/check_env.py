"""`hvd-rl check-env`"""

import json
import textwrap
from typing import Annotated, Any

import typer

from hvd_rl.cli.options import Json, Overrides, require_one_process
from hvd_rl.errors import InputError

_SEEDING = {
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
    print(json.dumps(report) if as_json else _text(report))


def _text(report: dict[str, Any]) -> str:
    episodes, cores = "none ended", report["cores"]
    if report["episodes"]:
        episodes = (
            f"{report['episodes']:,} of mean length {report['episode_length']:.4g}: {report['terminated']:,} "
            f"terminated, {report['episodes'] - report['terminated']:,} truncated"
        )
    versions = "Python {python}, NumPy {numpy}, Gymnasium {gymnasium}".format(**report["versions"])
    rows = {
        "env": report["env"],
        "actor": f"{versions}; {report['actor_memory_mb']:,.0f} MB, started in {report['start_seconds']:.1f} s",
        "observations": report["observation_space"],
        "actions": report["action_space"] + ", with a mask" * report["masked"],
        "step": f"{_times(report['step_seconds'])}, over {report['steps']:,} steps",
        "reset": _times(report["reset_seconds"]),
        "computing": f"{report['cpu_share']:.0%} of that time",
        "episodes": episodes,
        "rewards": "from {min:.4g} to {max:.4g}".format(**report["reward"]),
        "info numbers": ", ".join(report["info_keys"]) or "none",
        "seed": _SEEDING[report["seeding"]],
    }
    if vector := report["vector"]:
        rows["vector env"] = f"{vector['envs']:,} envs take {vector['steps_per_second']:,.0f} steps a second"
        rows["vector env"] += "; some run ahead while others reset" * vector["runs_ahead"]
    lines = [f"{name:<14}{value}" for name, value in rows.items()]
    lines += [
        textwrap.fill(f"warning: {text}", 110, subsequent_indent=" " * 9) for text in report["warnings"]
    ]
    settings = " ".join(f"{key}={value}" for key, value in report["suggested"].items())
    return "\n".join([*lines, f"suggested for {cores} core{'s' * (cores > 1)}: {settings}"])


def _times(seconds: dict[str, float]) -> str:
    mean, most = (float(f"{1000 * seconds[name]:.3g}") for name in ("mean", "max"))
    return f"mean {mean:g} ms, longest {most:g} ms"
