"""Trains what docs/benchmarks.md reports, and keeps the curves in benchmarks/curves/.

    python benchmarks/scores.py [NAME ...] [--runs DIR] [--seeds N]

Runs that are finished are not repeated, and interrupted ones resume.
"""

import argparse
import csv
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from harness import BIN, call, metrics, train


class Experiment(NamedTuple):
    preset: str
    overrides: tuple[str, ...] = ()
    ranks: int = 2
    seeds: int = 3
    log: tuple[str, int, float] | None = None  # an experiment to record from: its name, steps and epsilon


_AT_THE_END = ("evaluation.every_env_steps=null",)  # which changes nothing that is learned
_MILLION = ("train.env_steps=1_000_000", *_AT_THE_END)
_CARTPOLE_LOG = ("cartpole", 50_000, 0.3)
_ON_CARTPOLE = ("env.id=CartPole-v1",)
_PONG_BY_PQN = (
    *("agent.name=pqn", "agent.dueling=true", "agent.trace_lambda=0.8", "optimizer.learning_rate=1e-3"),
    *("train.epochs=3", "train.batch_size=64"),
)
_FEW_STEPS = "train.env_steps=50_000"
# `atari-bbf` with the network of `pong-cpu`, half as many updates a step, and resets after 12,000 updates.
_PONG_BY_BBF = (
    *("agent.name=bbf", "agent.gamma=0.99", "agent.n_step=3", "agent.reset_period_updates=12_000"),
    *("agent.target_period_updates=1", "agent.value_min=-3", "agent.value_max=3", "actors.envs=4"),
    *("exploration.initial_epsilon=0", "exploration.final_epsilon=0", "optimizer.schedule=constant"),
    *("train.updates_per_env_step=1", "train.warmup_env_steps=2000", "train.round_env_steps=64"),
    *("agent.network=small_cnn", "agent.hidden_units=[128]"),
)
_CUE = ("env.id=hvd_rl/Cue-v0", "evaluation.episodes=200", *_AT_THE_END)
_CUE_STEPS = {"r2d2": 61_440, "pqn-memory": 409_600, "ppo-memory": 51_200}
_FOUR_FRAMES = ("agent.memory=none", "env.frame_stack=4")
_POPGYM = ("env.id=popgym:popgym-RepeatPreviousEasy-v0", "actors.processes=1", "evaluation.episodes=100")
_POPGYM += ("agent.gamma=0.5", *_AT_THE_END)
_CQL_ON_CUE = (*_CUE[:2], "agent.hidden_units=[32,64]", "train.updates=2000", "evaluation.every_updates=null")
_CQL_ON_CUE += (
    "optimizer.learning_rate=2e-3",
    "agent.target_period_updates=25",
    "dataset.validation_fraction=0.05",
)
EXPERIMENTS = {
    "cartpole": Experiment("cartpole", seeds=5),
    "cartpole-one-rank": Experiment("cartpole", ranks=1, seeds=5),
    "cartpole-offline": Experiment("offline", _ON_CARTPOLE, seeds=1, log=_CARTPOLE_LOG),
    **{
        name: Experiment(name, _AT_THE_END)
        for name in ("acrobot", "mountaincar", "lunarlander", "pendulum-ppo", "pendulum-sac", "pendulum-td3")
    },
    **{
        f"cartpole-{name}": Experiment(f"cartpole-{name}", _AT_THE_END, seeds=5)
        for name in ("pqn", "one-step-q", "ppo", "impala")
    },
    **{
        f"{name}-averaged-{ranks}": Experiment(name, (*_AT_THE_END, "train.sync_period_updates=32"), ranks)
        for name in ("cartpole", "acrobot", "lunarlander")
        for ranks in (2, 4)
    },
    **{name: Experiment(name, _AT_THE_END) for name in _CUE_STEPS},
    **{
        f"cue-{name}{suffix}": Experiment(name, (*_CUE, f"train.env_steps={steps}", *more))
        for name, steps in _CUE_STEPS.items()
        for suffix, more in [("", ()), ("-stacked", _FOUR_FRAMES)]
    },
    "cue-cql": Experiment(
        "offline-cql", (*_CQL_ON_CUE, "agent.memory=gru"), ranks=1, log=("cue-r2d2", 20_000, 1)
    ),
    "popgym": Experiment("ppo-memory", _POPGYM, ranks=1),
    "breakout": Experiment("minatar", _MILLION, 1, 1),
    "freeway": Experiment("minatar", (*_MILLION, "env.id=MinAtar/Freeway-v0"), 1, 1),
    **{
        f"{game}-{agent}": Experiment(f"minatar-{agent}", (*_MILLION, f"env.id=MinAtar/{name}-v0"), 1, 1)
        for game, name in [("breakout", "Breakout"), ("invaders", "SpaceInvaders"), ("asterix", "Asterix")]
        for agent in ("rainbow", "btr")
    },
    # The first 2 million of the preset's 10 million steps, with their schedules: 64 updates for each 4,096 steps.
    "asterix-pqn": Experiment(
        "minatar-pqn", ("train.env_steps=2_000_000", "optimizer.decay_updates=156_250", *_AT_THE_END), 1, 2
    ),
    "pong-cpu": Experiment("pong-cpu", ranks=1, seeds=2),
    "pong-quick": Experiment("pong-quick"),
    "pong-pqn": Experiment("pong-cpu", _PONG_BY_PQN, ranks=1, seeds=1),
    "pong-short": Experiment("pong-cpu", (_FEW_STEPS,), ranks=1, seeds=1),
    "pong-bbf": Experiment("pong-cpu", (_FEW_STEPS, *_PONG_BY_BBF), ranks=1, seeds=1),
    "pong-offline": Experiment("offline-pong-cpu", seeds=1, log=("pong-cpu", 100_000, 0.2)),
}
_COLUMNS = ("env_steps", "updates", "seconds", "train/return", "eval/return")


def run_seed(name: str, seed: int, runs: Path) -> Path:
    experiment, run = EXPERIMENTS[name], runs / name / f"seed-{seed}"
    overrides = [*experiment.overrides, f"seed={seed}"]
    if experiment.log:
        source, steps, epsilon = experiment.log
        log = runs / name / "log"
        if not log.exists():
            record = [
                BIN / "hvd-rl",
                "record",
                run_seed(source, 0, runs),
                log,
                "--steps",
                steps,
                "--epsilon",
                epsilon,
            ]
            print(call(record), end="")
        overrides.append(f"dataset.path={log}")
    began = time.monotonic()
    summary = train(experiment.preset, overrides, run, experiment.ranks)
    if len(set(summary["weights_sha256"])) != 1:
        raise SystemExit(f"{run}: the ranks' weights differ")
    print(
        f"{name} seed {seed}: evaluation {summary['eval_return']}, "
        f"training {summary['train_return']}, {summary['seconds']:.0f} s; "
        f"the command took {time.monotonic() - began:.0f} s",
        flush=True,
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"))
    parser.add_argument("--seeds", type=int, help="default: as many as docs/benchmarks.md has")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(EXPERIMENTS):
        parser.error(f"unknown: {', '.join(unknown)}")
    for name in arguments.names or EXPERIMENTS:
        seeds = range(arguments.seeds or EXPERIMENTS[name].seeds)
        curves = [metrics(run_seed(name, seed, arguments.runs)) for seed in seeds]
        with (Path(__file__).parent / "curves" / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["seed", *_COLUMNS])
            for seed, lines in enumerate(curves):
                scored = (line for line in lines if "train/return" in line or "eval/return" in line)
                writer.writerows(
                    [seed, *(round(line[key], 2) if key in line else "" for key in _COLUMNS)]
                    for line in scored
                )
        print(
            f"{name}: median {statistics.median(lines[-1]['eval/return'] for lines in curves):.5g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
