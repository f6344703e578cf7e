"""Stable-Baselines3 on the tasks of `games.py`. Prints JSON: its mean return, and its seconds of training.

sb3_games.py WORK SEED STEPS EPISODES
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import supersuit
import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed

work = sys.argv[1]
seed, steps, episodes = map(int, sys.argv[2:])
BitFlipping = runpy.run_path(str(Path(__file__).parents[2] / "tests/support/goal_envs.py"))["BitFlipping"]
torch.set_num_threads(1)  # which is quicker than two for these networks
set_random_seed(seed)


def spread() -> Any:
    """The settings of the preset `ppo`, as nearly as 24 agents divide a round, or else the library's own."""
    games = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    agents = supersuit.concat_vec_envs_v1(games, 8, base_class="stable_baselines3")
    if work == "spread-defaults":
        return PPO("MlpPolicy", agents)
    settings = {"n_steps": 43, "batch_size": 129, "ent_coef": 0.01, "learning_rate": lambda left: 1e-3 * left}
    return PPO("MlpPolicy", agents, policy_kwargs={"activation_fn": torch.nn.ReLU}, **settings)


def bits() -> Any:
    """The sizes and the replay ratio of the preset `dqn`."""
    settings = {"batch_size": 128, "train_freq": 32, "gradient_steps": 32, "learning_starts": 2000}
    settings |= {"learning_rate": lambda left: 2.5e-3 * left, "target_update_interval": 800}
    settings |= {
        "exploration_fraction": 0.2,
        "buffer_size": 50_000,
        "policy_kwargs": {"net_arch": [128, 128]},
    }
    return DQN(
        "MultiInputPolicy", make_vec_env(BitFlipping, 8), replay_buffer_class=HerReplayBuffer, **settings
    )


def spread_return(episode: int) -> float:
    env, total = simple_spread_v4.parallel_env(), 0.0
    observations, _ = env.reset(seed=episode)
    while env.agents:
        actions, _ = model.predict(np.stack(list(observations.values())), deterministic=True)
        observations, rewards, *_ = env.step(dict(zip(observations, actions, strict=True)))
        total += np.mean(list(rewards.values()))
    return total


def is_solved(episode: int) -> float:
    env, terminated, truncated = BitFlipping(), False, False
    observation, _ = env.reset(seed=episode)
    while not (terminated or truncated):
        observation, _, terminated, truncated, _ = env.step(
            int(model.predict(observation, deterministic=True)[0])
        )
    return float(terminated)


model = bits() if work == "bits" else spread()
began = time.perf_counter()
model.learn(steps)
seconds = time.perf_counter() - began
scores = list(map(is_solved if work == "bits" else spread_return, range(episodes)))
print(json.dumps({"score": float(np.mean(scores)), "seconds": seconds, "steps": model.num_timesteps}))
