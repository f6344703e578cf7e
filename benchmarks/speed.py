"""Measures what docs/performance.md reports. Run it on an idle machine.

    python benchmarks/speed.py [NAME ...] [--repeats 3] [--peers DIR]

Each peer is installed into a virtualenv of its own. The sides take turns, and each ratio is within one turn.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import call, spread, steady_rate, train, train_command

from hvd_rl.cluster.host import cache_folder

HERE = Path(__file__).parent
TORCH = "torch==2.13.0"
PEERS = {
    "sb3": [[TORCH, "stable-baselines3", "sbx-rl", "ale-py", "opencv-python-headless"]],
    "d3rlpy": [[TORCH, "d3rlpy"]],
    "dopamine": [
        ["jax==0.5.3", "flax", "optax", "gin-config", "tensorflow-cpu", "tensorboard", "tf-keras", "tf-slim"],
        [
            "gym",
            "gymnasium",
            "ale-py",
            "opencv-python-headless",
            "python-snappy",
            "tqdm",
            "tensorflow-probability",
        ],
        ["--no-deps", "dopamine-rl==4.1.2", "baselines"],
    ],
}
NO_EVALUATION = "evaluation.episodes=0"
ATARI = [NO_EVALUATION, "replay.capacity=10_000", "train.warmup_env_steps=256", "train.env_steps=1408"]
Side = Callable[[Path], float]  # given a scratch folder, returns work per second


def peer_python(root: Path, name: str) -> Path:
    python, done = root / name / "bin/python", root / name / "installed"
    if not done.exists():
        call([sys.executable, "-m", "venv", root / name])
        for packages in PEERS[name]:
            call([python, "-m", "pip", "install", "--no-compile", *packages])
        done.touch()
    return python


def peer(root: Path, name: str, script: str, *arguments: object, steps: int, whole: bool = False) -> Side:
    """A script that takes its threads and its steps last, and prints its rate."""
    command = [peer_python(root, name), HERE / "peers" / script, *arguments]

    def rate(threads: int, steps: int) -> float:
        # An empty value lets Python cache what it compiles, as an installation would have.
        return float(call([*command, threads, steps], PYTHONDONTWRITEBYTECODE="").split()[-1])

    @functools.cache
    def best_threads() -> int:
        """By a short trial of each. JAX chooses its own, so there the trial only warms the caches."""
        uses_jax = name == "dopamine" or "sbx" in arguments
        return max((2,) if uses_jax else (1, 2), key=lambda threads: rate(threads, steps // 16))

    def side(scratch: Path) -> float:
        threads, began = best_threads(), time.perf_counter()
        steady = rate(threads, steps)
        return 1 / (time.perf_counter() - began) if whole else steady

    return side


def ours(preset: str, *overrides: str, unit: str = "env_steps", ranks: int = 1) -> Side:
    def side(scratch: Path) -> float:
        began = time.perf_counter()
        train(preset, overrides, scratch, ranks)
        return 1 / (time.perf_counter() - began) if unit == "runs" else steady_rate(scratch, unit)

    return side


def uncoupled(*overrides: str) -> Side:
    """Two one-rank jobs at once, each on a core of its own."""

    def side(scratch: Path) -> float:
        cores = sorted(os.sched_getaffinity(0))[:2]
        commands = [
            ["taskset", "-c", str(core), *train_command("atari", overrides, scratch / str(core))]
            for core in cores
        ]
        for job in [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]:
            job.wait()
        return sum(steady_rate(scratch / str(core), "env_steps") for core in cores)

    return side


def cartpole(peers: Path) -> dict[str, Side]:
    return {
        "hvd_rl": ours("cartpole-zoo", NO_EVALUATION, unit="runs"),
        "SB3": peer(peers, "sb3", "sb3.py", "stable_baselines3", "cartpole", steps=50_000, whole=True),
        "SBX": peer(peers, "sb3", "sb3.py", "sbx", "cartpole", steps=50_000, whole=True),
    }


def atari(peers: Path) -> dict[str, Side]:
    return {
        "hvd_rl": ours("atari", *ATARI),
        "SB3": peer(peers, "sb3", "sb3.py", "stable_baselines3", "atari", steps=512),
        "Dopamine": peer(peers, "dopamine", "dopamine_dqn.py", steps=512),
    }


def cql(peers: Path) -> dict[str, Side]:
    generator, steps, log = np.random.default_rng(0), 50_000, peers / "log.npz"
    peers.mkdir(parents=True, exist_ok=True)
    columns = {
        "observations": generator.random((steps, 4), np.float32),
        "actions": generator.integers(0, 2, steps),
    }
    np.savez(log, **columns, rewards=np.ones(steps, np.float32), terminals=np.arange(steps) % 200 == 199)
    return {
        "hvd_rl": ours(
            "offline",
            f"dataset.path={log}",
            "train.batch_size=64",
            "train.updates=6000",
            "evaluation.every_updates=null",
            unit="updates",
        ),
        "d3rlpy": peer(peers, "d3rlpy", "d3rlpy_cql.py", log, steps=1000),
    }


def ranks(peers: Path) -> dict[str, Side]:
    doubled = [
        "train.batch_size=64",
        "train.updates_per_env_step=0.125",
        "actors.envs=16",
        "train.round_env_steps=256",
    ]
    doubled += ["train.warmup_env_steps=512", "train.env_steps=2816", "cluster.threads=1"]
    return {"two ranks": ours("atari", *ATARI, *doubled, ranks=2), "two uncoupled runs": uncoupled(*ATARI)}


def priorities(peers: Path) -> dict[str, Side]:
    brief = NO_EVALUATION, "train.warmup_env_steps=1000", "train.env_steps=6000"
    return {
        "prioritised": ours("minatar", *brief, "replay.prioritized=true"),
        "uniform": ours("minatar", *brief),
    }


COMPARISONS = {function.__name__: function for function in (cartpole, atari, cql, ranks, priorities)}


def compare(name: str, sides: dict[str, Side], repeats: int) -> None:
    rates: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side, measure in sides.items():
            with tempfile.TemporaryDirectory() as scratch:
                rates[side].append(measure(Path(scratch)))
    first, *others = sides
    print(name)
    for side, values in rates.items():
        figure = (
            f"{spread([1 / value for value in values])} s"
            if values[0] < 1
            else f"{spread(values, '.0f')} a second"
        )
        ratio = f"; {first} is {spread(np.divide(rates[first], values).tolist())} times as fast" * (
            side in others
        )
        print(f"  {side}: {figure}{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--repeats", type=int, default=3, help="0 only installs the peers")
    parser.add_argument("--peers", type=Path, default=cache_folder() / "peers")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"unknown: {', '.join(unknown)}")
    for name in arguments.names or COMPARISONS:
        sides = COMPARISONS[name](arguments.peers)
        if arguments.repeats:
            compare(name, sides, arguments.repeats)


if __name__ == "__main__":
    main()
