"""Stable-Baselines3 or SBX on the work of `cartpole-zoo` or `atari`. Prints env steps per second.

sb3.py LIBRARY WORK THREADS STEPS
"""

import importlib
import sys
import time

import torch
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

library, work, threads, steps = sys.argv[1:]
DQN = importlib.import_module(library).DQN
torch.set_num_threads(int(threads))
if work == "cartpole":
    zoo = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
    zoo |= {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}
    zoo |= {
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
        "policy_kwargs": {"net_arch": [256, 256]},
    }
    model = DQN("MlpPolicy", "CartPole-v1", seed=0, **zoo)
else:
    import ale_py  # noqa: F401 (registers the games)

    wrappers = {"terminal_on_life_loss": False, "noop_max": 0, "action_repeat_probability": 0.25}
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, wrapper_kwargs=wrappers), 4)
    # Two updates for every step of 8 envs, and a low epsilon, so that the policy runs as in steady state.
    steady = {
        "train_freq": 1,
        "gradient_steps": 2,
        "exploration_initial_eps": 0.01,
        "exploration_final_eps": 0.01,
    }
    model = DQN("CnnPolicy", env, buffer_size=10_000, learning_starts=256, batch_size=32, **steady)
    model.learn(288)
began = time.perf_counter()
model.learn(int(steps), reset_num_timesteps=False)
print(int(steps) / (time.perf_counter() - began))
