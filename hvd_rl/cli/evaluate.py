"""`hvd-rl evaluate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hvd_rl.cli.options import Best, Json, Overrides, Run, TrustCode, require_one_process
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    from hvd_rl.serving.saved_run import SavedRun

_DEFAULT_EPISODES = 10


def command(
    run: Run,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Default: the run's evaluation.episodes.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(help="Film the first episode into this new .mp4, .webm or .gif file.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(help="Estimate the return from this log, by fitted Q evaluation.")
    ] = None,
    updates: Annotated[
        int | None, typer.Option(min=1, help="Length of that fit. Default: by agent.gamma.")
    ] = None,
    best: Best = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a run's policy in its env, or estimate its return from a log."""
    from hvd_rl.runs.run_files import read_config
    from hvd_rl.serving.saved_run import open_run

    require_one_process("evaluate")
    if video and dataset:
        raise InputError("--video films the env, and --dataset plays no episode. Give one of the two.")
    episodes = episodes or read_config(run.expanduser()).evaluation.episodes or _DEFAULT_EPISODES
    changes = [f"evaluation.episodes={episodes}"]
    if dataset:
        # The share of one log that training used says nothing about another log.
        changes += [f"dataset.path={json.dumps(dataset)}", "dataset.fraction=1"]
    saved = open_run(run, [*changes, *(overrides or [])], best=best, trust_code=trust_code)
    result, text = _estimate(saved, updates) if dataset else _play(saved, video)
    print(json.dumps(result) if as_json else text)


def _play(run: "SavedRun", video: Path | None) -> tuple[dict[str, Any], str]:
    from hvd_rl.evaluation.playing import score
    from hvd_rl.evaluation.video import film

    filmed = film(run, video.expanduser()) if video else None  # first, so that a bad path costs no waiting
    result = score(run)
    lines = [
        f"return {result['eval_return']:.5g} ± {result['return_std']:.3g} over {result['episodes']} episodes "
        f"(from {min(result['returns']):.5g} to {max(result['returns']):.5g}), mean length {result['length']:.5g}"
    ]
    if result["capped"]:
        lines.append(f"{result['capped']} were cut at evaluation.max_episode_steps")
    lines += [f"{name} {value:.5g}" for name, value in result.items() if name.startswith("info/")]
    if filmed:
        result["video"] = filmed
        lines.append(f"{video}: {filmed['frames']:,} frames of an episode with return {filmed['return']:.5g}")
    return result, "\n".join(lines)


def _estimate(run: "SavedRun", updates: int | None) -> tuple[dict[str, Any], str]:
    from hvd_rl.console import Console

    run.claim_device()
    from hvd_rl.evaluation.fitted_q import estimate_value

    result = estimate_value(run, updates, Console())
    lines = [
        f"discounted return (gamma {result['gamma']:g}) from the starts of {result['episodes']:,} episodes",
        f"  this policy, estimated  {result['estimated_return']:.5g}",
        f"  the logging policy      {result['logged_return']:.5g}",
        *(f"caveat: {caveat}" for caveat in result["caveats"]),
    ]
    return result, "\n".join(lines)
