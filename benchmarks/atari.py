"""Trains an Atari preset on some games, and draws its curves beside the published ones.

    python benchmarks/atari.py PRESET GAME... [--set KEY=VALUE]... [--seeds 1] [--ranks 1] [--runs DIR]
    python benchmarks/atari.py atari-btr Pong Breakout Boxing --set train.max_seconds=3600

It is a sweep, so the runs share the host's GPUs, and the same command resumes them. Whatever stops it, it draws what
there is into curves.png among the runs. published_atari.csv has the published scores and their sources.
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path

from harness import BIN, metrics
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hvd_rl.runs.config_file import read_config

FRAMES_PER_STEP = 4
OUR_CURVES = {"train/return": ("hvd_rl, training", "C0-"), "eval/return": ("hvd_rl, evaluation", "C1o-")}


def env_id(game: str) -> str:
    return f"ALE/{game}-v5"


def published(preset: str, game: str) -> list[dict[str, str]]:
    with Path(__file__).with_name("published_atari.csv").open() as file:
        return [row for row in csv.DictReader(file) if (row["preset"], row["game"]) == (preset, game)]


def draw_game(axes: Axes, preset: str, game: str, runs: list[Path]) -> None:
    """Draws a line for each seed."""
    for metric, (label, style) in OUR_CURVES.items():
        for run in runs:
            lines = [line for line in metrics(run) if metric in line]
            frames = [line["env_steps"] * FRAMES_PER_STEP for line in lines]
            axes.plot(
                frames, [line[metric] for line in lines], style, label=label if run == runs[0] else None
            )
    rows = published(preset, game)
    if rows:
        frames, scores = ([float(row[name]) for row in rows] for name in ("frames", "score"))
        axes.plot(frames, scores, "ks--", label=f"published: {rows[0]['source']}")
    axes.set(
        xscale="log",
        xlabel="frames",
        ylabel="score",
        title=game if rows else f"{game}: no published score here",
    )
    axes.legend(fontsize="small")


def draw(preset: str, games: list[str], folder: Path) -> Path:
    runs = sorted(file.parent for file in folder.rglob("metrics.jsonl"))
    figure = Figure(figsize=(8, 3.5 * len(games)), layout="constrained")
    for axes, game in zip(figure.subplots(len(games), squeeze=False).flat, games, strict=True):
        draw_game(axes, preset, game, [run for run in runs if read_config(run).env.id == env_id(game)])
    figure.suptitle(preset)
    figure.savefig(folder / "curves.png")
    return folder / "curves.png"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("games", nargs="+", metavar="GAME")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", default="1")
    parser.add_argument("--ranks", default="1")
    parser.add_argument("--runs", type=Path, help="default: runs/PRESET")
    arguments = parser.parse_args()
    folder = arguments.runs or Path("runs", arguments.preset)
    games = f"env.id={','.join(map(env_id, arguments.games))}"
    options = ["--seeds", arguments.seeds, "--ranks", arguments.ranks, "--run", folder]
    with subprocess.Popen(
        [BIN / "hvd-rl", "sweep", arguments.preset, games, *arguments.set, *options]
    ) as sweep:
        try:
            sweep.wait()
        except KeyboardInterrupt:  # the sweep has it too, and saves its runs
            sweep.wait()
    if any(folder.rglob("metrics.jsonl")):
        print(f"drew {draw(arguments.preset, arguments.games, folder)}")
    sys.exit(sweep.returncode)


if __name__ == "__main__":
    main()
