"""`hvd-rl evaluate` scores a policy in its env, or judges policies on a log."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hvd_rl.cli.options import Best, Json, Run, TrustCode, require_one_process
from hvd_rl.errors import InputError

if TYPE_CHECKING:
    from hvd_rl.serving.saved_run import SavedRun

_DEFAULT_EPISODES = 10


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
    updates: Annotated[
        int | None, typer.Option(min=1, help="Length of each fit to that log. Default: by its horizon.")
    ] = None,
    best: Best = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a run's policy in its env, or judge it from a log."""
    from hvd_rl.runs.config_file import read_config
    from hvd_rl.serving.saved_run import local_run, open_run

    require_one_process("evaluate")
    if video and dataset:
        raise InputError("--video films the env, and --dataset plays no episode. Give one of the two.")
    more_runs, overrides = _runs_and_overrides(words or [])
    if more_runs and not dataset:
        raise InputError(
            f"{more_runs[0]}: expected KEY=VALUE. Several runs are ranked only on a log, with --dataset."
        )

    saved_runs = []
    for given in (run, *map(Path, more_runs)):
        folder = local_run(given, best=best)
        episode_count = episodes or read_config(folder).evaluation.episodes or _DEFAULT_EPISODES
        from_flags = [f"evaluation.episodes={episode_count}"]
        if dataset:
            # The share of one log that training used says nothing about another log.
            from_flags += [f"dataset.path={json.dumps(dataset)}", "dataset.fraction=1"]
        saved_runs.append(open_run(folder, [*from_flags, *overrides], best=best, trust_code=trust_code))
    if dataset:
        _judge_on_log(saved_runs, updates, as_json=as_json)
    else:
        _score_in_env(saved_runs[0], video, as_json=as_json)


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


def _score_in_env(run: "SavedRun", video: Path | None, *, as_json: bool) -> None:
    from hvd_rl.console import escaped, number_text, spread_text
    from hvd_rl.serving.playing import score
    from hvd_rl.serving.video import film

    filmed = film(run, video.expanduser()) if video else None  # first, so that a bad path costs no waiting
    result = score(run)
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
    if filmed:
        print(
            f"{video}: {filmed['frames']:,} frames of an episode with return {number_text(filmed['return'])}"
        )


def _judge_on_log(runs: list["SavedRun"], updates: int | None, *, as_json: bool) -> None:
    from hvd_rl.console import Console

    runs[0].claim_device()  # before the next imports, which load TensorFlow
    from hvd_rl.ope.evaluation import evaluate_on_log
    from hvd_rl.ope.verdict_text import ranking_text, verdict_text

    results = evaluate_on_log(runs, updates, Console())
    if len(results) > 1:
        print(json.dumps(results) if as_json else ranking_text(results))
    else:
        print(json.dumps(results[0]) if as_json else verdict_text(results[0]))
