"""Measures the speeds that docs/benchmarks.md reports. Run it on an idle machine.

    python benchmarks/speed.py [NAME ...] [--repeats 3]

Each peer is installed into a virtualenv of its own. The sides take turns, and each ratio is within one turn.
Sides that differ in their weights, batch or updates end the benchmark.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import machine, spread
from sides import Result, Side, at_once, by_rank, ours, peer, peer_python, work_differences

from hvd_rl.config.cache_folder import cache_folder

NO_EVALUATION = "evaluation.episodes=0"
ATARI = [NO_EVALUATION, "replay.capacity=10_000", "train.warmup_env_steps=256"]
WHOLE = "the whole process"
STEADY = "steady state"


@dataclasses.dataclass
class Options:
    """What the command line says about every comparison."""

    peers: Path
    sync_period: int
    smoke: bool

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    def peer(
        self, name: str, *arguments: object, steps: int, trial_steps: int = 0, torch: bool = False
    ) -> Side:
        """Returns a peer's side. PyTorch gets the better of one and two threads, and JAX chooses its own."""
        threads = (1, 2) if torch else (2,)
        python = peer_python(self.peers, name)
        trial_steps = self.size(trial_steps, 0)
        return peer(python, *arguments, steps=steps, trial_steps=trial_steps, threads=threads)

    def baselines(self, work: str, **sizes: int) -> dict[str, Side]:
        return {
            "Stable-Baselines3": self.peer("sb3", "sb3.py", "stable_baselines3", work, torch=True, **sizes),
            "SBX": self.peer("sb3", "sb3.py", "sbx", work, **sizes),
        }


@dataclasses.dataclass
class Comparison:
    """Sides that do the same work, and the stretches of it over which they are timed."""

    sides: dict[str, Side]  # the first is compared with each of the others
    spans: tuple[str, ...] = (STEADY,)
    further_pairs: tuple[tuple[str, str], ...] = ()


def cartpole(options: Options) -> Comparison:
    steps = options.size(50_000, 2536)
    job = "cartpole-zoo", NO_EVALUATION, f"train.env_steps={steps}"
    # The peers do a whole round's updates as soon as their warm-up ends, and finish their last round.
    peers = options.baselines("cartpole", steps=steps - 256, trial_steps=2048)
    return Comparison({"hvd_rl": ours(*job), **peers}, (WHOLE,))


def ppo(options: Options) -> Comparison:
    steps = options.size(102_400, 4096)
    job = "cartpole-ppo", NO_EVALUATION, f"train.env_steps={steps}"
    peers = options.baselines("ppo", steps=steps, trial_steps=4096)
    return Comparison({"hvd_rl": ours(*job), **peers}, (STEADY, WHOLE))


def _recurrent_ppo(options: Options, units: int, steps: int) -> Comparison:
    # The weight counts agree, since our cell's flag for a first step matches PyTorch's second bias.
    job = ["cartpole-ppo", NO_EVALUATION, "agent.memory=lstm", f"agent.memory_units={units}"]
    job += ["agent.memory_inputs=[]", "agent.sequence_steps=32", f"train.env_steps={steps}"]
    work = "sb3.py", "sb3_contrib", f"recurrent-ppo-{units}"
    contrib = options.peer("sb3", *work, steps=options.size(3072, 1024), trial_steps=1024, torch=True)
    return Comparison({"hvd_rl": ours(*job), "sb3-contrib": contrib})


def recurrent_ppo(options: Options) -> Comparison:
    return _recurrent_ppo(options, 64, options.size(30_720, 4096))


def recurrent_ppo_wide(options: Options) -> Comparison:
    return _recurrent_ppo(options, 256, options.size(8192, 3072))


def atari(options: Options) -> Comparison:
    steps = options.size(640, 32)
    sb3 = options.peer("sb3", "sb3.py", "stable_baselines3", "atari", steps=steps, trial_steps=64, torch=True)
    return Comparison(
        {
            "hvd_rl": ours("atari", *ATARI, f"train.env_steps={options.size(1408, 768)}"),
            "Stable-Baselines3": sb3,
            "Dopamine": options.peer("dopamine", "dopamine_dqn.py", steps=steps),
        }
    )


def _small_btr(options: Options) -> tuple[str, ...]:
    """A batch of 32, with 8 env steps for each update, as the preset has for each 32 samples."""
    job = "atari-btr", *ATARI, "train.batch_size=32", "train.updates_per_env_step=0.125", "actors.envs=8"
    return *job, "train.round_env_steps=32", f"train.env_steps={options.size(640, 416)}"


def btr(options: Options) -> Comparison:
    torch = options.peer("torch", "torch_btr.py", steps=options.size(256, 16), trial_steps=32, torch=True)
    return Comparison({"hvd_rl": ours(*_small_btr(options)), "PyTorch": torch})


def scaling_btr(options: Options) -> Comparison:
    return _scaling(*_small_btr(options))


def cql(options: Options) -> Comparison:
    generator = np.random.default_rng(0)
    steps = 50_000
    log = options.peers / "log.npz"
    options.peers.mkdir(parents=True, exist_ok=True)
    columns = {
        "observations": generator.random((steps, 4), np.float32),
        "actions": generator.integers(0, 2, steps),
    }
    np.savez(log, **columns, rewards=np.ones(steps, np.float32), terminals=np.arange(steps) % 200 == 199)
    job = "offline-cql", f"dataset.path={log}", "train.batch_size=64", "evaluation.every_updates=null"
    job += "train.pick_policy=false", "dataset.validation_fraction=0.05", "dataset.verdict_fraction=0"
    job += ("agent.fit_units=false", "dataset.episode_end=terminated")  # as d3rlpy takes the log
    d3rlpy = options.peer(
        "d3rlpy", "d3rlpy_cql.py", log, steps=options.size(1000, 20), trial_steps=100, torch=True
    )
    return Comparison({"hvd_rl": ours(*job, f"train.updates={options.size(6000, 400)}"), "d3rlpy": d3rlpy})


def vector(options: Options) -> Comparison:
    job = ["cartpole-pqn", NO_EVALUATION, "actors.envs=256", "train.round_env_steps=16384", "train.epochs=1"]
    job += ["train.batch_size=4096", f"train.env_steps={16384 * options.size(40, 5)}"]
    return Comparison({"vector envs": ours(*job, "env.vectorized=true"), "single envs": ours(*job)})


def _scaling(*job: str) -> Comparison:
    sides = {
        "two ranks": ours(*job, NO_EVALUATION, ranks=2),
        "one rank on one core": ours(*job, NO_EVALUATION, core=0),
        "one rank": ours(*job, NO_EVALUATION),
    }
    return Comparison(sides, further_pairs=(("one rank", "one rank on one core"),))


def scaling_cartpole(options: Options) -> Comparison:
    return _scaling("cartpole-zoo", f"train.env_steps={options.size(15_360, 2560)}")


def scaling_pong(options: Options) -> Comparison:
    return _scaling("pong-cpu", "train.warmup_env_steps=512", f"train.env_steps={options.size(4608, 1536)}")


def scaling_atari(options: Options) -> Comparison:
    return _scaling("atari", *ATARI, f"train.env_steps={options.size(1408, 768)}")


def _averaging(options: Options, *job: str) -> Comparison:
    return Comparison(
        {
            "two ranks": ours(
                *job, NO_EVALUATION, f"train.sync_period_updates={options.sync_period}", ranks=2
            ),
            "one rank on one core": ours(*job, NO_EVALUATION, core=0),
            "one rank": ours(*job, NO_EVALUATION),
        }
    )


def averaging_cartpole(options: Options) -> Comparison:
    return _averaging(options, "cartpole-zoo", f"train.env_steps={options.size(25_600, 2560)}")


def averaging_pong(options: Options) -> Comparison:
    steps = options.size(8192, 1536)
    return _averaging(options, "pong-cpu", "train.warmup_env_steps=512", f"train.env_steps={steps}")


def ranks(options: Options) -> Comparison:
    steps = options.size(1408, 768)
    doubled = [
        "train.batch_size=64",
        "train.updates_per_env_step=0.125",
        "actors.envs=16",
    ]
    doubled += ["train.round_env_steps=256", "train.warmup_env_steps=512", f"train.env_steps={2 * steps}"]
    alone = (ours("atari", *ATARI, f"train.env_steps={steps}", core=core) for core in (0, 1))
    together = by_rank(ours("atari", *ATARI, *doubled, ranks=2), 2)
    return Comparison({"two ranks": together, "two uncoupled runs": at_once(*alone)})


def priorities(options: Options) -> Comparison:
    job = (
        "minatar",
        NO_EVALUATION,
        "train.warmup_env_steps=1000",
        f"train.env_steps={options.size(6000, 1800)}",
    )
    return Comparison({"prioritised": ours(*job, "replay.prioritized=true"), "uniform": ours(*job)})


COMPARISONS = {
    function.__name__.replace("_", "-"): function
    for function in (
        cartpole,
        ppo,
        recurrent_ppo,
        recurrent_ppo_wide,
        atari,
        btr,
        cql,
        vector,
        scaling_cartpole,
        scaling_pong,
        scaling_atari,
        scaling_btr,
        averaging_cartpole,
        averaging_pong,
        ranks,
        priorities,
    )
}


def compare(name: str, comparison: Comparison, repeats: int) -> None:
    """Measures the sides of a comparison, and prints their speeds and ratios."""
    results = _measure(name, comparison, repeats)
    for span in comparison.spans:
        _print_speeds(name, comparison, results, span)


def _measure(name: str, comparison: Comparison, repeats: int) -> dict[str, list[Result]]:
    """Runs the sides in turn. Exits if one does other work than the first."""
    results: dict[str, list[Result]] = {side: [] for side in comparison.sides}
    first = next(iter(results))
    for _ in range(repeats):
        for side, run in comparison.sides.items():
            with tempfile.TemporaryDirectory() as scratch:
                result = run(Path(scratch))
            results[side].append(result)
            differences = work_differences(results[first][-1], result, whole=WHOLE in comparison.spans)
            if differences:
                sys.exit(f"{name}: {first} and {side} did not do the same work: {'; '.join(differences)}.")
    return results


def _print_speeds(name: str, comparison: Comparison, results: dict[str, list[Result]], span: str) -> None:
    first = next(iter(results))
    work = results[first][-1]
    unit = "env steps" if work.steady.env_steps else "updates"
    print(f"{name}, {span}: {work.weights:,} weights, batch {work.batch:,}")
    speeds = {
        side: np.array([1 / result.whole.seconds if span == WHOLE else result.rate for result in repeats])
        for side, repeats in results.items()
    }
    for side, speed in speeds.items():
        figure = f"{spread(1 / speed)} s" if span == WHOLE else f"{spread(speed, ',.0f')} {unit} a second"
        if side != first:
            figure += f"; {first}: {spread(speeds[first] / speed)} times as fast"
        print(f"  {side}: {figure}", flush=True)
    for one, other in comparison.further_pairs:
        print(f"  {one} against {other}: {spread(speeds[one] / speeds[other])} times as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMPARISONS))
    parser.add_argument("--repeats", type=int, default=3, help="0 only installs the peers")
    parser.add_argument(
        "--peers", type=Path, default=cache_folder() / "peers", help="holds their virtualenvs"
    )
    parser.add_argument("--sync-period", type=int, default=64, help="updates between two ranks' averagings")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, which only show that all sides run")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(COMPARISONS)
    if unknown:
        parser.error(f"unknown: {', '.join(unknown)}")
    options = Options(arguments.peers, arguments.sync_period, arguments.smoke)
    print(machine(), flush=True)
    for name in arguments.names or COMPARISONS:
        comparison = COMPARISONS[name](options)
        if arguments.repeats:
            compare(name, comparison, arguments.repeats)


if __name__ == "__main__":
    main()
