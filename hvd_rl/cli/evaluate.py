"""`hvd-rl evaluate`"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
    from hvd_rl.runs.config_file import is_run, read_config
    from hvd_rl.serving.saved_run import local_run, open_run

    require_one_process("evaluate")
    if video and dataset:
        raise InputError("--video films the env, and --dataset plays no episode. Give one of the two.")
    # The folder of a sweep's run has an equals sign in its name.
    more = [word for word in words or [] if "=" not in word or is_run(Path(word).expanduser())]
    overrides = [word for word in words or [] if word not in more]
    if more and not dataset:
        raise InputError(
            f"{more[0]}: expected KEY=VALUE. Several runs are ranked only on a log, with --dataset."
        )

    def opened(folder: Path) -> "SavedRun":
        folder = local_run(folder, best=best)
        count = episodes or read_config(folder).evaluation.episodes or _DEFAULT_EPISODES
        changes = [f"evaluation.episodes={count}"]
        if dataset:
            # The share of one log that training used says nothing about another log.
            changes += [f"dataset.path={json.dumps(dataset)}", "dataset.fraction=1"]
        return open_run(folder, [*changes, *overrides], best=best, trust_code=trust_code)

    saved = [opened(folder) for folder in (run, *map(Path, more))]
    result, text = _estimate(saved, updates) if dataset else _play(saved[0], video)
    print(json.dumps(result) if as_json else text)


def _play(run: "SavedRun", video: Path | None) -> tuple[dict[str, Any], str]:
    from hvd_rl.serving.playing import score
    from hvd_rl.serving.video import film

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


def _estimate(runs: list["SavedRun"], updates: int | None) -> tuple[Any, str]:
    from hvd_rl.console import Console

    runs[0].claim_device()
    from hvd_rl.ope.from_log import estimate_values
    from hvd_rl.ope.verdict_text import ranking_text, verdict_text

    results = estimate_values(runs, updates, Console())
    return (results, ranking_text(results)) if runs[1:] else (results[0], verdict_text(results[0]))
