"""The sides of a speed comparison. Each does its work, and reports how much that was and how long it took."""

import compileall
import functools
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness import Span, call, completed, steady_span, train_command

HERE = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"
PEERS = {
    "sb3": [
        [TORCH, "stable-baselines3", "sb3-contrib", "sbx-rl"],
        ["ale-py", "opencv-python-headless", "gymnasium[mujoco]"],
    ],
    "sb3-games": [[TORCH, "stable-baselines3", "supersuit", "mpe2"]],
    "torch": [[TORCH, "numpy"]],
    "d3rlpy": [[TORCH, "d3rlpy"]],
    "dopamine": [
        ["jax==0.5.3", "flax", "optax", "gin-config", "tensorflow-cpu", "tensorboard", "tf-keras", "tf-slim"],
        ["gym", "gymnasium", "ale-py", "opencv-python-headless"],
        ["python-snappy", "tqdm", "tensorflow-probability"],
        ["--no-deps", "dopamine-rl==4.1.2", "baselines"],
    ],
}
# An empty value lets Python cache what it compiles, as an installation would have.
_CACHING = {"PYTHONDONTWRITEBYTECODE": ""}
_JOB_HEADER = re.compile(r"updates of batch ([\d,]+), network .* with ([\d,]+) weights")
_TOLERANCE = 0.01  # trainers round their counts to different periods
_ROUND_STEPS = 256  # by which a peer may end early, having done a round's updates ahead of us


class Result(NamedTuple):
    """The work that one side did, and how long it took."""

    weights: int
    batch: int
    whole: Span  # the process
    steady: Span  # once everything is compiled

    @property
    def rate(self) -> float:
        """Returns the steady state's env steps a second, or offline its updates a second."""
        return (self.steady.env_steps or self.steady.updates) / self.steady.seconds


Side = Callable[[Path], Result]  # given a scratch folder


def work_differences(first: Result, second: Result, *, whole: bool) -> list[str]:
    """Returns the ways in which two sides did not do the same work.

    Whole processes have to be equally long. Steady states only need the same replay ratio.
    """
    differences = []

    def check(name: str, one: float, other: float, rel_tol: float = 0, abs_tol: float = 0) -> None:
        if not math.isclose(one, other, rel_tol=rel_tol, abs_tol=abs_tol):
            differences.append(f"{one:,} and {other:,} {name}")

    check("weights", first.weights, second.weights)
    check("samples a batch", first.batch, second.batch)
    if whole:
        check("env steps", first.whole.env_steps, second.whole.env_steps, _TOLERANCE, _ROUND_STEPS)
        check("updates", first.whole.updates, second.whole.updates, _TOLERANCE)
    else:
        check("updates an env step", _replay_ratio(first.steady), _replay_ratio(second.steady), _TOLERANCE)
    return differences


def _replay_ratio(span: Span) -> float:
    return span.updates / span.env_steps if span.env_steps else 0.0


def ours(preset: str, *overrides: str, ranks: int = 1, core: int | None = None) -> Side:
    """Returns a side that trains with this checkout of hvd_rl.

    With `core`, the job and its actors are pinned to that one of this process's cores.
    """
    compileall.compile_dir(HERE.parent / "hvd_rl", quiet=1)
    pinning = [] if core is None else ["taskset", "-c", sorted(os.sched_getaffinity(0))[core]]

    def side(scratch: Path) -> Result:
        command = [*pinning, *train_command(preset, overrides, scratch, ranks)]
        began = time.perf_counter()
        output = completed(command, PYTHONPATH=str(HERE.parent), **_CACHING).stderr
        seconds = time.perf_counter() - began
        summary = json.loads((scratch / "summary.json").read_text())
        batch, weights = (int(number.replace(",", "")) for number in _JOB_HEADER.findall(output)[0])
        whole = Span(summary["env_steps"], summary["updates"], seconds)
        return Result(weights, batch, whole, steady_span(scratch))

    return side


def by_rank(job: Side, ranks: int) -> Side:
    """Returns a side that counts each rank's share of a batch as an update of its own."""

    def side(scratch: Path) -> Result:
        result = job(scratch)
        return result._replace(
            batch=result.batch // ranks,
            whole=result.whole._replace(updates=result.whole.updates * ranks),
            steady=result.steady._replace(updates=result.steady.updates * ranks),
        )

    return side


def at_once(*jobs: Side) -> Side:
    """Returns a side that runs the jobs at the same time, and whose rate is the sum of theirs."""

    def side(scratch: Path) -> Result:
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(job, scratch / str(index)) for index, job in enumerate(jobs)]
        results = [future.result() for future in futures]
        first = results[0]
        share = first.rate / sum(result.rate for result in results)
        return first._replace(steady=first.steady._replace(seconds=first.steady.seconds * share))

    return side


def peer_python(root: Path, name: str) -> Path:
    """Returns the interpreter of a peer's virtualenv, which is installed on first use."""
    python = root / name / "bin/python"
    marker = root / name / "installed"
    if not marker.exists():
        call([sys.executable, "-m", "venv", root / name])
        for packages in PEERS[name]:
            call([python, "-m", "pip", "install", "--no-compile", *packages])
        marker.touch()
    return python


def peer(
    python: Path,
    script: str,
    *arguments: object,
    steps: int,
    trial_steps: int = 0,
    threads: tuple[int, ...] = (2,),
) -> Side:
    """Returns a side that runs a script of `peers/`.

    The script takes its threads and its steps as its last arguments, and prints its result as JSON. A trial with
    each number of `threads` finds the best, and warms the caches.
    """

    def run(threads: int, steps: int) -> Result:
        began = time.perf_counter()
        command = [python, HERE / "peers" / script, *arguments, threads, steps]
        output = call(command, PYTHONPATH="", **_CACHING)
        seconds = time.perf_counter() - began
        report = json.loads(output.splitlines()[-1])
        whole = Span(*report["whole"], seconds)
        return Result(report["weights"], report["batch"], whole, Span(*report["steady"]))

    @functools.cache
    def best_threads() -> int:
        return max(threads, key=lambda count: run(count, trial_steps).rate) if trial_steps else threads[0]

    return lambda scratch: run(best_threads(), steps)
