"""Writes `tests/data/runs_COMMIT.tar.xz`, with the release that is to be kept readable.

    git archive COMMIT --prefix=release/ | tar -x -C /tmp && ln -s ../configs /tmp/release/hvd_rl/presets
    mkdir /tmp/project && cd /tmp/project && PYTHONPATH=/tmp/release python PATH/TO/write_released_runs.py
    tar cJf runs_COMMIT.tar.xz -C /tmp/project .

It uses only what that release's docs show. `expected.json` has each run's command, what its policy answered, and
what the release itself made of the run when it trained it further.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import hvd_rl

BIN = Path(sys.executable).parent
EXAMPLES = Path(hvd_rl.__file__).parents[1] / "scripts" / "examples"

SMALL = ["agent.hidden_units=[8,8]", "cluster.threads=1", "checkpoint.keep=1", "train.batch_size=16"]
ONLINE = [*SMALL, "actors.envs=2", "actors.processes=1", "train.round_env_steps=64", "train.env_steps=192"]
ONLINE += ["evaluation.episodes=1", "evaluation.max_episode_steps=20"]
REPLAY = [*ONLINE, "train.warmup_env_steps=64", "replay.capacity=1000", "train.updates_per_env_step=0.25"]
Q_LEARNING = [*REPLAY, "agent.target_period_updates=7"]
OFFLINE = [*SMALL, "train.updates=40", "train.round_updates=20"]
CHOICES = [*OFFLINE, "dataset.path=choices.npz"]
AMOUNTS = [*OFFLINE, "dataset.path=amounts.npz"]
RECURRENT = ["agent.memory_units=4", "agent.sequence_steps=4"]
AUXILIARY = ["agent.network=own_auxiliary.py:torso", "agent.loss=own_auxiliary.py:WithModel"]

# The preset and the overrides of each run. Those of one process, first.
RUNS = {
    "dqn": ("cartpole", [*Q_LEARNING, "agent.standardize=true", "agent.normalize_rewards=true"]),
    **{
        name: ("cartpole", [*Q_LEARNING, f"agent.name={name}", "agent.atoms=5"])
        for name in ("c51", "qr_dqn", "iqn", "rem", "rainbow")
    },
    "munchausen": ("cartpole", [*Q_LEARNING, "agent.name=munchausen", "optimizer.name=rmsprop"]),
    "r2d2": ("r2d2", [*Q_LEARNING, *RECURRENT, "env.id=CartPole-v1"]),
    "minatar": ("minatar", [*Q_LEARNING, "agent.hidden_units=[2]", "optimizer.name=adam"]),
    "pqn": ("cartpole-pqn", ONLINE),
    "ppo": ("cartpole-ppo", [*ONLINE, "train.epochs=2", "agent.double=false", "agent.atoms=7"]),
    "ppo-box": ("pendulum-ppo", [*ONLINE, "train.epochs=2", "agent.normalize_rewards=true"]),
    "ppo-gru": ("ppo-memory", [*ONLINE, *RECURRENT, "env.id=CartPole-v1", "agent.memory=gru"]),
    "impala": ("cartpole", [*ONLINE, "agent.name=impala"]),
    "sac": ("pendulum-sac", REPLAY),
    "td3": ("pendulum-td3", REPLAY),
    **{name: ("offline", [*CHOICES, f"agent.name={name}"]) for name in ("brq", "bcq", "bc", "iql")},
    "cql": ("offline-cql", [*CHOICES, "replay.prioritized=true"]),
    "iql-box": ("offline-continuous", AMOUNTS),
    "bc-box": ("offline-continuous", [*AMOUNTS, "agent.name=bc"]),
    "td3_bc": ("offline-td3-bc", AMOUNTS),
    "table": (
        "offline",
        [*SMALL, "dataset.path=log.csv", "train.updates=2000", "dataset.validation_fraction=0.2"],
    ),
    "own-layers": (
        "cartpole",
        [*Q_LEARNING, *AUXILIARY, "agent.network_kwargs.width=4", "optimizer.name=Lion"],
    ),
    "own-loss": ("cartpole", [*Q_LEARNING, "agent.loss=own_loss.py:advantage_learning"]),
    "own-agent": ("cartpole", [*Q_LEARNING, "agent.name=own_agent.py:Mellowmax", "agent.kwargs.sharpness=5"]),
    "mirror": ("cartpole", [*Q_LEARNING, "checkpoint.mirror=mirrored", "replay.prioritized=true"]),
    "replicas": ("cartpole", [*Q_LEARNING, "cluster.replicas=2"]),
    "averaging": ("cartpole", [*Q_LEARNING, "train.sync_period_updates=4", "actors.processes=2"]),
}
RANKS = {"replicas": 1, "averaging": 2}  # these need a process of their own
# A new run from another's policy: the source, the preset and the overrides.
WARM_STARTS = {
    "td3 to sac": ("td3", "pendulum-sac", REPLAY),
    "sac to td3": ("sac", "pendulum-td3", REPLAY),
    "brq to dqn": ("brq", "offline", [*CHOICES, "agent.name=dqn", "agent.scale_rewards=false"]),
    "cql to brq": ("cql", "offline-cql", [*CHOICES, "agent.name=brq"]),
    "bc-box to iql": ("bc-box", "offline-continuous", AMOUNTS),
    "own-layers again": ("own-layers", *RUNS["own-layers"]),
}


def write_logs():
    generator = np.random.default_rng(0)
    observations = generator.normal(size=(400, 3)).astype(np.float32)
    ends = {"terminals": np.arange(400) % 20 == 19, "timeouts": np.zeros(400, bool)}
    choices, amounts = generator.integers(3, size=400), generator.uniform(-2, 2, (400, 1)).astype(np.float32)
    rewards = np.float32(observations[:, 0] * (choices - 1))
    np.savez("choices.npz", observations=observations, actions=choices, rewards=rewards, **ends)
    rewards = -np.square(amounts[:, 0] - observations[:, 0])
    np.savez("amounts.npz", observations=observations, actions=amounts, rewards=rewards, **ends)
    with Path("log.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["episode", "step", "balance", "region", "action", "propensity", "reward", "done"])
        for row in range(400):
            action, balance = generator.choice(["call", "wait"]), round(generator.normal(), 2)
            reward = round(balance * (action == "call") + 0.1 * generator.normal(), 2)
            region = generator.choice(["north", "south", "west"])
            table.writerow([row // 4, row % 4, balance, region, action, 0.5, reward, int(row % 4 == 3)])


def train(name, folder, preset, overrides):
    if name not in RANKS:
        return hvd_rl.train(hvd_rl.load_config(preset, overrides), folder)
    launcher = [BIN / "horovodrun", "-np", str(RANKS[name])] if RANKS[name] > 1 else []
    subprocess.run([*launcher, BIN / "hvd-rl", "train", preset, "--run", folder, *overrides], check=True)
    return json.loads(Path(folder, "summary.json").read_text())


def observations_for(name, overrides):
    width = 4 if name == "table" else 3 if "dataset.path" in " ".join(overrides) else None
    shape = (
        (width,) if width else hvd_rl.load_policy(name, trust_code=True).make_env().observation_space.shape
    )
    observations = np.random.default_rng(1).random((4, *shape)).round(2)
    return (observations > 0.8).tolist() if name == "minatar" else observations.tolist()


def answers(folder, observations):
    """Returns a recurrent policy's next states, another's Q-values, and else its actions."""
    policy, observations = hvd_rl.load_policy(folder, trust_code=True), np.array(observations)
    observations = observations if observations.dtype == bool else observations.astype(np.float32)
    if policy.has_memory:
        state = policy.initial_state(len(observations))
        return policy.step(observations, state, rewards=np.ones(len(state)))[1].tolist()
    return (policy.q_values if policy.has_q_values else policy.act)(observations).tolist()


def write_pickled_agent():
    """Trains an agent that only this program has, as a notebook would. Its copy names our classes by module."""
    from hvd_rl.agents import Agent, Decision, Loss

    class Bandit(Agent):
        def heads(self, widths, action):
            import keras

            return {"q": keras.layers.Dense(action.count)}

        def act(self, network, observation, mask, state, key):
            import tensorflow as tf

            values = network(observation)
            return Decision(tf.argmax(values.q, axis=1, output_type=tf.int32), values)

        def loss(self, networks, batch, key):
            errors = (networks.online(batch.observation).q[:, 0] - batch.reward) ** 2
            return Loss(errors, errors, {})

    settings = {"agent.name": Bandit, "train.env_steps": 128, "train.warmup_env_steps": 64, "actors.envs": 2}
    settings |= {"agent.hidden_units": [8], "train.batch_size": 16, "evaluation.episodes": 0}
    hvd_rl.train(hvd_rl.load_config("cartpole", settings), "pickled")
    observations = [[0.1, 0.2, 0.3, 0.4]]
    python = list(sys.version_info[:2])
    return {"python": python, "observations": observations, "answers": answers("pickled", observations)}


def main():
    write_logs()
    for name in ("own_auxiliary.py", "own_loss.py", "own_agent.py"):
        shutil.copy(EXAMPLES / name, name)
    expected = {"runs": {}, "warm_starts": {}}
    for name, (preset, overrides) in RUNS.items():
        first = train(name, name, preset, overrides)
        observations = observations_for(name, overrides)
        before = answers(name, observations)
        longer = f"train.env_steps={first['env_steps'] + 64}" if first["env_steps"] else None
        longer = longer or f"train.updates={first['updates'] + 20}"
        kept = [name, "mirrored"] if name == "mirror" else [name]
        for folder in kept:
            shutil.copytree(folder, f"{folder}.kept")
        second = train(name, name, preset, [*overrides, longer])
        after = answers(name, observations)
        for folder in kept:
            shutil.rmtree(folder)
            Path(f"{folder}.kept").rename(folder)
        counts = ("env_steps", "updates", "resumed_from_updates", "replay_restored", "target_copies")
        expected["runs"][name] = {
            "preset": preset,
            "overrides": overrides,
            "ranks": RANKS.get(name),
            "weights_sha256": first["weights_sha256"][0],
            "observations": observations,
            "answers": before,
            "longer": longer,
            "summary_after_resuming": {key: second[key] for key in counts},
            "weights_sha256_after_resuming": second["weights_sha256"][0],
            "answers_after_resuming": after,
        }
    for name, (source, preset, overrides) in WARM_STARTS.items():
        overrides = [*overrides, f"agent.initial_weights={source}"]
        summary = train(name, "warm", preset, overrides)
        observations = expected["runs"][source]["observations"]
        expected["warm_starts"][name] = {
            "preset": preset,
            "overrides": overrides,
            "weights_sha256": summary["weights_sha256"][0],
            "observations": observations,
            "answers": answers("warm", observations),
        }
        shutil.rmtree("warm")

    def command(*words):
        return subprocess.run([BIN / "hvd-rl", *words], check=True, stdout=subprocess.PIPE, text=True).stdout

    expected["verdict"] = json.loads(command("evaluate", "table", "--dataset", "log.csv", "--json"))
    command("predict", "table", "log.csv", "predicted.csv")
    command("record", "dqn", "recorded", "--steps", "50")
    expected["sweep"] = ["sweep", "cartpole", "--run", "sweep", "--seeds", "2", *Q_LEARNING]
    command(*expected["sweep"])
    changed = [*Q_LEARNING, "optimizer.learning_rate=0.0005", "train.env_steps=256"]
    hvd_rl.train(hvd_rl.load_config("cartpole", Q_LEARNING), "changed")
    hvd_rl.train(hvd_rl.load_config("cartpole", changed), "changed", allow_changes=True)
    expected["changed"] = changed
    expected["pickled"] = write_pickled_agent()
    shutil.rmtree("mirror")  # as if its machine had been lost
    for folder in [*Path().rglob("tensorboard"), *Path().rglob("__pycache__")]:
        shutil.rmtree(folder)
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()
