"""Measures self-play, a shared policy and hindsight replay, with the presets' defaults on two ranks.

    python benchmarks/games.py [NAME ...] [--seeds 3] [--runs DIR]

The seconds are those of training, with compiling and without evaluation. They need an idle machine. Runs that are
finished are not repeated.
"""

import argparse
import functools
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from harness import call, machine, metrics, train
from sides import HERE, peer_python

import hvd_rl
from hvd_rl.config.cache_folder import cache_folder

EPISODES = 1000
AT_THE_END = "evaluation.every_env_steps=null"
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def _value(mine: frozenset[int], theirs: frozenset[int]) -> int:
    """Returns the result of tic-tac-toe under perfect play, for the player who is to move."""
    if any(theirs.issuperset(line) for line in _LINES):
        return -1
    return max((-_value(theirs, mine | {square}) for square in set(range(9)) - mine - theirs), default=0)


def perfect_play(observation: dict[str, np.ndarray]) -> int:
    """Draws among all the best moves, so that the policy meets every line of perfect play."""
    mine, theirs = (
        frozenset(np.flatnonzero(marks).tolist()) for marks in observation["observation"].reshape(9, 2).T
    )
    values = {square: -_value(theirs, mine | {square}) for square in set(range(9)) - mine - theirs}
    return random.choice([square for square, value in values.items() if value == max(values.values())])


def _seconds(summary: dict[str, Any]) -> float:
    return summary["seconds"] - summary["phase_seconds"]["evaluating"]


def _peer(arguments: argparse.Namespace, work: str, seed: int, steps: int) -> str:
    kept = arguments.runs / f"sb3-{work}-{seed}.json"
    if not kept.exists():
        script = peer_python(arguments.peers, "sb3-games"), HERE / "peers/sb3_games.py"
        kept.write_text(call([*script, work, seed, steps, EPISODES], PYTHONPATH="").splitlines()[-1])
    return "{score:.4g} after {steps:,} steps in {seconds:.0f} s".format(**json.loads(kept.read_text()))


def tic_tac_toe(arguments: argparse.Namespace, seed: int) -> str:
    run = arguments.runs / f"tic-tac-toe-{seed}"
    job = ["env.factory=pettingzoo.classic.tictactoe_v3:env", AT_THE_END, f"seed={seed}"]
    summary = train("self-play", job, run, ranks=2)
    random.seed(seed)
    result = hvd_rl.evaluate(run, baseline=perfect_play, episodes=2 * EPISODES, trust_code=True)
    losses = [f"{counts['losses']} as {seat}" for seat, counts in result["matches"]["baseline"].items()]
    return f"{_seconds(summary):.0f} s; of {EPISODES:,} games against perfect play, it loses {' and '.join(losses)}"


def spread(arguments: argparse.Namespace, seed: int) -> str:
    job = ["env.factory=mpe2.simple_spread_v4:parallel_env", AT_THE_END, f"evaluation.episodes={EPISODES}"]
    summary = train("ppo", [*job, f"seed={seed}"], arguments.runs / f"spread-{seed}", ranks=2)
    steps = summary["env_steps"]
    return (
        f"{summary['eval_return']:.4g} after {steps:,} steps in {_seconds(summary):.0f} s; Stable-Baselines3 "
        f"{_peer(arguments, 'spread', seed, steps)}"
    )


def spread_defaults(arguments: argparse.Namespace, seed: int) -> str:
    steps = hvd_rl.load_config("ppo", ["env.id=CartPole-v1"]).train.env_steps
    return f"Stable-Baselines3 with its own settings {_peer(arguments, 'spread-defaults', seed, steps or 0)}"


def bits(arguments: argparse.Namespace, seed: int) -> str:
    job = [
        f"env.factory={HERE.parent / 'tests/support/goal_envs.py'}:BitFlipping",
        "env.info_metrics=[solved]",
    ]
    job += [AT_THE_END, f"evaluation.episodes={EPISODES}", f"seed={seed}"]
    results = []
    for goals in (4, 0):
        run = arguments.runs / f"bits-{goals}-{seed}"
        summary = train("dqn", [*job, f"replay.hindsight_goals={goals}"], run, ranks=2)
        solved = metrics(run)[-1]["eval/info/solved"]
        results.append(f"with {goals} goals {solved:.4g} in {_seconds(summary):.0f} s")
    return f"{'; '.join(results)}; Stable-Baselines3 {_peer(arguments, 'bits', seed, summary['env_steps'])}"


BENCHMARKS = {"tic-tac-toe": tic_tac_toe, "spread": spread, "spread-defaults": spread_defaults, "bits": bits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--peers", type=Path, default=cache_folder() / "peers", help="holds their virtualenvs"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs/games"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown: {', '.join(unknown)}")
    print(machine(), flush=True)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BENCHMARKS:
        for seed in range(arguments.seeds):
            print(f"{name}, seed {seed}: {BENCHMARKS[name](arguments, seed)}", flush=True)


if __name__ == "__main__":
    main()
