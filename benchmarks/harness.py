"""What the benchmarks share: running a job, and printing ratios."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

BIN = Path(sys.executable).parent


class Span(NamedTuple):
    """A stretch of training."""

    env_steps: float
    updates: float
    seconds: float


def train_command(preset: str, overrides: Sequence[str], run: Path, ranks: int = 1) -> list[str]:
    launcher = [str(BIN / "horovodrun"), "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, str(BIN / "hvd-rl"), "train", preset, *overrides, "--run", str(run)]


def call(command: Sequence[Any], **environment: str) -> str:
    """Runs a command, and returns its standard output."""
    return completed(command, **environment).stdout


def completed(command: Sequence[Any], **environment: str) -> subprocess.CompletedProcess[str]:
    """Runs a command to its end. If it fails, the benchmark exits with the command's output."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | environment
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done


def train(preset: str, overrides: Sequence[str], run: Path, ranks: int = 1) -> dict[str, Any]:
    """Trains a preset, and returns the run's summary."""
    call(train_command(preset, overrides, run, ranks))
    return json.loads((run / "summary.json").read_text())


def metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def steady_span(run: Path) -> Span:
    """Returns the last three quarters of the updates, by when compiling is over."""
    lines = [line for line in metrics(run) if "train/loss" in line]
    if len(lines) < 3:
        sys.exit(f"{run}: the run is too short to have a steady state. Give it more rounds of updates.")
    # The last round has no acting to overlap with.
    last = lines[-2]
    first = next(line for line in lines if line["updates"] >= last["updates"] / 4)
    return Span(*(last[name] - first[name] for name in Span._fields))


def steady_rate(run: Path, unit: str = "updates") -> float:
    span = steady_span(run)
    return getattr(span, unit) / span.seconds


def machine() -> str:
    """Describes the cores, with their widest vector instructions, on which the ratios depend most."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu_info = {key.strip(): value.strip() for key, _, value in lines}
    cores = f"{len(os.sched_getaffinity(0))} cores of {cpu_info.get('model name', platform.machine())}"
    flags = cpu_info.get("flags", "").split()
    if "avx512f" in flags:
        return f"{cores}, with AVX-512"
    if "avx2" in flags:
        return f"{cores}, with AVX2"
    return cores


def spread(values: Sequence[float], form: str = ".3g") -> str:
    """Formats the median of the values, followed by their range if there are several."""
    median = f"{statistics.median(values):{form}}"
    if len(values) == 1:
        return median
    return f"{median} ({min(values):{form}} to {max(values):{form}})"
