"""Measures one learner with acting ranks, each on a test host of its own.

    python benchmarks/acting_ranks.py [PART]...

speed      steps a second and score with 1, 3 and 7 acting ranks of 16 envs that sleep 20 ms a step
slow-host  the time of an update when one acting rank is slow in its arithmetic
exchange   the bytes and the time of a round's exchange, for `cartpole` and `atari`

The hosts are network namespaces of this machine, so it needs root, iproute2 and sshd, and an idle machine. It fails
if a target is missed.
"""

import itertools
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness import machine, metrics, steady_rate, train
from slow_env import STEP_SECONDS

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.cluster.hosts import Host, some_hosts

_ENVS_PER_RANK = 16
_STEPS_PER_ENV_IN_A_ROUND = 64
_LEAST_SHARE = 0.8
_ENV_FILE = Path(__file__).resolve().with_name("slow_env.py")
_SLOW_ENVS = {"a process for each env": "SlowCartPole", "a vector env": "slow_cartpoles"}
# Rank 0 gets the first core and the others the second, since real hosts take no arithmetic from each other.
_APART = ["sh", "-c", 'exec taskset -c $((HOROVOD_RANK > 0)) "$@"', "sh"]
_SLOW_NETWORK = """
import os
import keras
import tensorflow as tf

def torso(observation):
    hidden = keras.layers.Dense(256, activation="relu")(observation)
    if os.uname().nodename == os.environ["SLOW_HOST"]:  # it does some 50 times the arithmetic, to no effect
        wasted = keras.layers.Lambda(lambda x: x @ tf.ones((256, 2048)) @ tf.tile(x[:1, :1], (2048, 2048)))(hidden)
        hidden = keras.layers.Lambda(lambda pair: pair[0] + 0 * pair[1][:, :256])([hidden, wasted])
    return keras.layers.Dense(256, activation="relu")(hidden)
"""


def train_on(
    hosts: Sequence[Host],
    preset: str,
    settings: Sequence[str],
    name: str,
    pinning: Sequence[str] = (),
    **environment: str,
) -> tuple[Path, dict[str, Any]]:
    """Trains with a rank on each host. Returns the run's folder and its summary."""
    run = hosts[0].folder / name
    names = ",".join(f"{host.name}:1" for host in hosts)
    launcher = ["horovodrun", "--start-timeout", 600, "-np", len(hosts), "-H", names]
    command = [
        "hvd-rl",
        "train",
        preset,
        "evaluation.episodes=0",
        "cluster.threads=1",
        *settings,
        "--run",
        run,
    ]
    with hosts[0].start(*launcher, *pinning, *command, env=environment) as job:
        if job.finish(1800).status:
            sys.exit(job.err)
    return run, json.loads((run / "summary.json").read_text())


def speed(hosts: Sequence[Host]) -> bool:
    all_are_met = True
    for (kind, factory), count in itertools.product(_SLOW_ENVS.items(), (1, 3, 7)):
        envs = _ENVS_PER_RANK * count
        experiment = [f"env.factory={_ENV_FILE}:{factory}", f"actors.envs={envs}", "evaluation.episodes=0"]
        experiment += [
            f"train.round_env_steps={_STEPS_PER_ENV_IN_A_ROUND * envs}",
            f"train.env_steps={16_384 * count}",
        ]
        run, summary = train_on(
            hosts[: 1 + count], "cartpole", [*experiment, "cluster.learners=1"], f"{factory}-{count}"
        )
        quickly = ["env.kwargs.seconds=0", f"actors.processes={count}", "cluster.threads=1"]
        alone = train("cartpole", [*experiment, *quickly], run.with_suffix(".alone"))
        rate = steady_rate(run, "env_steps")
        share = rate * STEP_SECONDS / envs
        same = "the same" if summary["weights_sha256"] == alone["weights_sha256"] else "other"
        print(
            f"{kind}, {count} acting: {rate:,.0f} steps/s, {share:.0%} of the ideal; "
            f"return {summary['train_return']:.1f} at {summary['env_steps']:,} steps, "
            f"where one rank has {alone['train_return']:.1f} and {same} weights",
            flush=True,
        )
        all_are_met &= share >= _LEAST_SHARE and summary["train_return"] >= 0.8 * alone["train_return"]
    return all_are_met


def slow_host(hosts: Sequence[Host]) -> bool:
    network = hosts[0].folder / "network.py"
    network.write_text(_SLOW_NETWORK)
    settings = [
        f"env.factory={_ENV_FILE}:slow_cartpoles",
        f"agent.network={network}:torso",
        "actors.envs=32",
        "train.round_env_steps=512",
    ]
    settings += ["train.env_steps=10_240"]
    milliseconds = {}
    for learners in (1, 3):
        for slow in ("none", hosts[2].name):
            layout = [*settings, f"cluster.learners={learners}"]
            run, _ = train_on(
                hosts[:3], "cartpole", layout, f"slow-{learners}-{slow}", _APART, SLOW_HOST=slow
            )
            milliseconds[learners, slow != "none"] = 1e3 * _steady(run, "time/learning_seconds", "updates")
        usual, slowed = milliseconds[learners, False], milliseconds[learners, True]
        print(
            f"{learners} of 3 ranks learn: {usual:.2f} ms an update, and {slowed:.2f} with a slow host",
            flush=True,
        )
    return milliseconds[1, True] < 1.2 * milliseconds[1, False]


def exchange(hosts: Sequence[Host]) -> bool:
    for preset, round_steps, rounds in (("cartpole", 256, 100), ("atari", 256, 30)):
        for count in (1, 3, 7):
            steps = round_steps * rounds
            settings = [f"train.round_env_steps={round_steps}", f"train.env_steps={steps}", "actors.envs=8"]
            settings += [f"train.warmup_env_steps={steps}", "replay.capacity=30_000", "cluster.learners=1"]
            run, summary = train_on(hosts[: 1 + count], preset, settings, f"exchange-{preset}-{count}")
            weights, rows = (summary["exchanged_bytes"][part] / rounds for part in ("weights", "rows"))
            seconds = round_steps * _steady(run, "time/exchanging_seconds", "env_steps")
            print(
                f"{preset}, {count} acting, {round_steps} steps a round: {weights:,.0f} bytes of weights to each, "
                f"{rows:,.0f} bytes of rows from all, {1e3 * seconds:.1f} ms",
                flush=True,
            )
    return True


def _steady(run: Path, seconds: str, count: str) -> float:
    """Returns the seconds for each update or step, over the last three quarters of a run."""
    lines = [line for line in metrics(run) if seconds in line]
    first, last = lines[len(lines) // 4], lines[-2]
    return (last[seconds] - first[seconds]) / (last[count] - first[count])


PARTS = {"speed": speed, "slow-host": slow_host, "exchange": exchange}


def main() -> None:
    names = sys.argv[1:] or list(PARTS)
    if not PARTS.keys() >= set(names):
        sys.exit(__doc__)
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory(prefix="hvd-rl-") as folder, some_hosts(Path(folder), 8) as hosts:
        results = [PARTS[name](hosts) for name in names]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
