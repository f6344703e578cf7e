"""`hvd-rl evaluate` scores a policy in its env, or judges policies on a log."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.cli.options import Baseline, Best, Json, Run, Since, TrustCode, require_one_process
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    from hvd_rl.ope.evaluation import Request


def command(
    run: Run,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN | KEY=VALUE]...", help="More runs to rank on a log, and settings to change."
        ),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Default: the run's evaluation.episodes.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(help="Film the first episode into this new .mp4, .webm or .gif file.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(help="Judge the policy against the one that wrote this log.")
    ] = None,
    baseline: Baseline = None,
    since: Since = None,
    updates: Annotated[
        int | None, typer.Option(min=1, help="Most updates in the fit of the log's behaviour policy.")
    ] = None,
    best: Best = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a run's policy in its env, or judge it from a log."""
    from hvd_rl.ope.evaluation import Request

    require_one_process("evaluate")
    if video and dataset:
        raise InputError("--video films the env, and --dataset plays no episode. Give one of the two.")
    more_runs, overrides = _runs_and_overrides(words or [])
    if more_runs and not dataset:
        raise InputError(
            f"{more_runs[0]}: expected KEY=VALUE. Several runs are ranked only on a log, with --dataset."
        )
    if since and not dataset:
        raise InputError("--since is a date in a log. Name that with --dataset.")

    request = Request(
        [run, *more_runs], dataset, baseline, episodes, overrides, best=best, trust_code=trust_code
    )
    if dataset:
        _judge_on_log(request, since, updates, as_json=as_json)
    else:
        _score_in_env(request, video, as_json=as_json)


def _runs_and_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    from hvd_rl.runs.config_file import is_run

    runs = []
    overrides = []
    for word in words:
        # The folder of a sweep's run has an equals sign in its name.
        if "=" not in word or is_run(Path(word).expanduser()):
            runs.append(word)
        else:
            overrides.append(word)
    return runs, overrides


def _score_in_env(request: "Request", video: Path | None, *, as_json: bool) -> None:
    from hvd_rl.actors.games.evaluation import match_lines
    from hvd_rl.console import escaped, number_text, spread_text
    from hvd_rl.ope.verdict_text import signed
    from hvd_rl.serving.video import film

    filmed = (
        film(request.runs[0], video.expanduser()) if video else None
    )  # first, so that a bad path costs no waiting
    result = request.in_env()
    if filmed:
        result["video"] = filmed
    if as_json:
        print(json.dumps(result))
        return
    lowest = number_text(min(result["returns"]))
    highest = number_text(max(result["returns"]))
    print(
        f"return {spread_text(result['eval_return'], result['return_std'])} over {result['episodes']:,} episodes "
        f"(from {lowest} to {highest}), mean length {number_text(result['length'])}"
    )
    if result["capped"]:
        print(f"{result['capped']} were cut at evaluation.max_episode_steps")
    for name, value in result.items():
        if name.startswith("info/"):
            print(f"{escaped(name)} {number_text(value)}")
    for line in match_lines(result.get("matches", {})):
        print(escaped(line))
    if "baseline" in result:
        print(
            f"the baseline, {escaped(result['baseline'])}, has {number_text(result['baseline_return'])} on the same "
            f"seeds: lift {signed(result['lift'])} ({signed(result['lift_low'])} to {signed(result['lift_high'])})"
        )
        print(f"verdict: {result['verdict']}. {result['reason']}")
    if filmed:
        print(
            f"{video}: {filmed['frames']:,} frames of an episode with return {number_text(filmed['return'])}"
        )


def _judge_on_log(request: "Request", since: str | None, updates: int | None, *, as_json: bool) -> None:
    from hvd_rl.ope.verdict_text import ranking_text, verdict_text

    results = [judgement.result for judgement in request.on_log(since, updates)]
    if len(results) > 1:
        print(json.dumps(results) if as_json else ranking_text(results))
    else:
        print(json.dumps(results[0]) if as_json else verdict_text(results[0]))
