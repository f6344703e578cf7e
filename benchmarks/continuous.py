"""SAC and IQL on HalfCheetah beside their peers. It needs the extra `mujoco`, and for speeds an idle machine.

    python benchmarks/continuous.py [NAME ...] [--repeats 3] [--runs DIR]

`sac` and `iql` compare speed, and end the benchmark unless weights, batches and updates are equal. `sac-score` and
`iql-score` compare returns over --repeats seeds; the second learns from a recording of a small SAC's sampled actions.
`rebrac-score` compares our ReBRAC and IQL on that log. Runs that are finished are not repeated, and ours resume.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from harness import BIN, call, machine, train
from sides import HERE, ours, peer_python
from speed import NO_EVALUATION, Comparison, Options, compare

import hvd_rl
from hvd_rl.config.cache_folder import cache_folder

ENV, STEPS, OBSERVED, ACTED, EPISODES = "HalfCheetah-v5", 100_000, 17, 6, 10
OFFLINE_EPISODES = 100  # a policy from a short log falls over in some episodes, so ten would say little
AT_THE_END = (
    f"env.id={ENV}",
    "evaluation.every_env_steps=null",
    f"evaluation.episodes={EPISODES}",
    "cluster.threads=1",
)
LOGGER = f"train.env_steps={STEPS}", f"replay.capacity={STEPS}", "agent.standardize=true"
# As d3rlpy runs it: one actor, and no choice among checkpoints.
PAPERS_IQL = (
    "agent.advantage_weight=3",
    "train.pick_policy=false",
    "dataset.validation_fraction=0.05",
    "dataset.verdict_fraction=0",
)


def sac(options: Options) -> Comparison:
    job = f"env.id={ENV}", NO_EVALUATION, "train.warmup_env_steps=256", "agent.standardize=false"
    job += ("agent.fit_units=false",)  # as the peers run
    peer = functools.partial(options.peer, "sb3", "sb3_sac.py")
    sb3 = peer("stable_baselines3", "speed", steps=options.size(512, 64), trial_steps=128, torch=True)
    return Comparison(
        {
            "hvd_rl": ours("sac", *job, f"train.env_steps={options.size(1920, 640)}"),
            "Stable-Baselines3": sb3,
            "SBX": peer("sbx", "speed", steps=options.size(1024, 64)),
        }
    )


def iql(options: Options) -> Comparison:
    generator, log = np.random.default_rng(0), options.peers / "continuous.npz"
    options.peers.mkdir(parents=True, exist_ok=True)
    observations, actions = generator.normal(size=(STEPS, OBSERVED)), generator.uniform(-1, 1, (STEPS, ACTED))
    save_flat(log, observations, actions, generator.random(STEPS), np.arange(STEPS) % 1000 == 999)
    job = f"dataset.path={log}", "evaluation.every_updates=null", f"train.updates={options.size(1600, 400)}"
    d3rlpy = options.peer(
        "d3rlpy", "d3rlpy_iql.py", log, "speed", steps=options.size(400, 20), trial_steps=100, torch=True
    )
    return Comparison({"hvd_rl": ours("offline-continuous", *job, *PAPERS_IQL), "d3rlpy": d3rlpy})


def save_flat(
    file: Path, observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, ends: np.ndarray
) -> None:
    """As both sides read it. Episodes end by a time limit."""
    floats = {"observations": observations, "actions": actions, "rewards": rewards}
    floats = {name: array.astype(np.float32) for name, array in floats.items()}
    np.savez(file, **floats, terminals=np.zeros_like(ends), timeouts=ends)


def sac_score(arguments: argparse.Namespace, seed: int) -> dict[str, float]:
    job = [*AT_THE_END, "train.warmup_env_steps=10_000", f"seed={seed}"]
    our_score = train("sac", job, arguments.runs / f"sac-{seed}")["eval_return"]
    peer_log = arguments.runs / f"sb3-{seed}.log"
    if not peer_log.exists():
        script = peer_python(arguments.peers, "sb3"), HERE / "peers/sb3_sac.py"
        peer_log.write_text(call([*script, "stable_baselines3", seed, 1, STEPS], PYTHONPATH=""))
    return {"hvd_rl": our_score, "Stable-Baselines3": float(peer_log.read_text().split()[-1])}


def recorded(runs: Path) -> Path:
    log, flat = runs / "log", runs / "log.npz"
    if not log.exists():
        train("pendulum-sac", [*AT_THE_END, *LOGGER], runs / "logger")
        print(call([BIN / "hvd-rl", "record", runs / "logger", log, "--steps", STEPS]), end="")
    if not flat.exists():
        columns = [
            (
                episode.observations[0][:-1],
                episode.actions,
                episode.rewards,
                np.arange(len(episode.rewards))[::-1] == 0,
            )
            for episode in hvd_rl.open_dataset(log).episodes()
        ]
        save_flat(flat, *map(np.concatenate, zip(*columns, strict=True)))
    return flat


def played(act: Callable[[np.ndarray], np.ndarray]) -> float:
    """The mean return from the same starts, whoever acts. HalfCheetah's episodes are all equally long."""
    envs = gym.make_vec(ENV, OFFLINE_EPISODES, vectorization_mode="sync")
    observations, returns, ended = (
        envs.reset(seed=0)[0],
        np.zeros(envs.num_envs),
        np.zeros(envs.num_envs, bool),
    )
    while not ended.any():
        observations, rewards, _, ended, _ = envs.step(act(observations))
        returns += rewards
    return float(returns.mean())


def actor_of(file: Path) -> Callable[[np.ndarray], np.ndarray]:
    """d3rlpy's, which is played here because it pins another version of Gymnasium."""
    saved = dict(np.load(file))

    def act(observations: np.ndarray) -> np.ndarray:
        values = (observations - saved["mean"]) / saved["deviation"]
        for layer in range(3):
            values = np.maximum(values, 0) if layer else values
            values = values @ saved[f"kernel{layer}"] + saved[f"bias{layer}"]
        return np.tanh(values)

    np.testing.assert_allclose(act(saved["observations"]), saved["actions"], atol=1e-4)
    return act


def iql_score(arguments: argparse.Namespace, seed: int) -> dict[str, float]:
    """d3rlpy gets the preset's rates, since those of the paper are for a million updates."""
    log, updates = recorded(arguments.runs), arguments.updates
    run, actor = (arguments.runs / f"iql-{updates}-{seed}{end}" for end in ("", "-d3rlpy.npz"))
    job = [f"env.id={ENV}", NO_EVALUATION, f"dataset.path={log}", "evaluation.every_updates=null"]
    job += [f"train.updates={updates}", f"seed={seed}", "cluster.threads=1", *PAPERS_IQL]
    train("offline-continuous", job, run)
    if not actor.exists():
        config = hvd_rl.load_config("offline-continuous", job)
        work = {
            "seed": seed,
            "rate": config.optimizer.learning_rate,
            "tau": config.agent.target_step,
            "out": str(actor),
        }
        script = peer_python(arguments.peers, "d3rlpy"), HERE / "peers/d3rlpy_iql.py"
        call([*script, log, json.dumps(work), 1, updates], PYTHONPATH="")
    return {"hvd_rl": played(hvd_rl.load_policy(run).act), "d3rlpy": played(actor_of(actor))}


def rebrac_score(arguments: argparse.Namespace, seed: int) -> dict[str, float]:
    """Both presets run with their defaults, which pick a policy on held-out episodes."""
    job = [f"env.id={ENV}", NO_EVALUATION, f"dataset.path={recorded(arguments.runs)}", f"seed={seed}"]
    scores = {}
    for name, preset in [("ReBRAC", "offline-rebrac"), ("IQL", "offline-continuous")]:
        run = arguments.runs / f"{preset}-{seed}"
        train(preset, [*job, "cluster.threads=1"], run)
        scores[name] = played(hvd_rl.load_policy(run).act)
    return scores


SPEEDS = {"sac": sac, "iql": iql}
SCORES = {"sac-score": sac_score, "iql-score": iql_score, "rebrac-score": rebrac_score}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*SPEEDS, *SCORES]))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--peers", type=Path, default=cache_folder() / "peers", help="holds their virtualenvs"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs/continuous"), help="for the scores")
    parser.add_argument("--updates", type=int, default=10_000, help="of iql-score")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, which only show that all sides run")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*SPEEDS, *SCORES}:
        parser.error(f"unknown: {', '.join(unknown)}")
    print(machine(), flush=True)
    for name in arguments.names or SPEEDS:
        if name in SPEEDS:
            compare(name, SPEEDS[name](Options(arguments.peers, 1, arguments.smoke)), arguments.repeats)
            continue
        for seed in range(arguments.repeats):
            scores = (f"{side} {score:,.0f}" for side, score in SCORES[name](arguments, seed).items())
            print(f"{name}, seed {seed}: {'; '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
