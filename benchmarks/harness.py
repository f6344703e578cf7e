"""What the benchmarks share: running a job, and printing ratios."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

BIN = Path(sys.executable).parent


def train_command(preset: str, overrides: Sequence[str], run: Path, ranks: int = 1) -> list[str]:
    launcher = [str(BIN / "horovodrun"), "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, str(BIN / "hvd-rl"), "train", preset, *overrides, "--run", str(run)]


def call(command: Sequence[Any], **environment: str) -> str:
    """Its standard output. If it fails, so does the benchmark, with what it said."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def train(preset: str, overrides: Sequence[str], run: Path, ranks: int = 1) -> dict[str, Any]:
    call(train_command(preset, overrides, run, ranks))
    return json.loads((run / "summary.json").read_text())


def metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def steady_rate(run: Path, unit: str = "updates") -> float:
    """Per second, over the last three quarters of the updates, by when compiling is over."""
    lines = [line for line in metrics(run) if "train/loss" in line]
    # The last round has no acting to overlap with.
    last = lines[-2]
    first = next(line for line in lines if line["updates"] >= last["updates"] / 4)
    return (last[unit] - first[unit]) / (last["seconds"] - first["seconds"])


def spread(values: Sequence[float], form: str = ".3g") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
