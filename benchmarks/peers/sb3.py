"""Stable-Baselines3, sb3-contrib or SBX on the work of `cartpole-zoo`, `cartpole-ppo` or `atari`. Prints JSON.

sb3.py LIBRARY WORK THREADS STEPS
"""

import importlib
import json
import sys
import time
from typing import Any

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

name, work, threads, steps = sys.argv[1:]
work, _, lstm_units = work.removeprefix("recurrent-").partition("-")
library: Any = importlib.import_module(name)
torch.set_num_threads(int(threads))


def cartpole() -> Any:
    zoo = {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
    zoo |= {"train_freq": 256, "gradient_steps": 128, "target_update_interval": 10}
    zoo |= {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
    return library.DQN("MlpPolicy", "CartPole-v1", seed=0, policy_kwargs={"net_arch": [256, 256]}, **zoo)


def ppo() -> Any:
    relu = importlib.import_module("jax").nn.relu if name == "sbx" else torch.nn.ReLU
    settings = {
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 10,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "ent_coef": 0,
    }
    settings |= {
        "learning_rate": lambda left: 1e-3 * left,
        "policy_kwargs": {"net_arch": [64, 64], "activation_fn": relu},
    }
    if lstm_units:
        settings["policy_kwargs"]["lstm_hidden_size"] = int(lstm_units)
        return library.RecurrentPPO("MlpLstmPolicy", make_vec_env("CartPole-v1", 16), seed=0, **settings)
    return library.PPO("MlpPolicy", make_vec_env("CartPole-v1", 16), seed=0, **settings)


def atari() -> Any:
    import ale_py  # noqa: F401 (registers the games)

    wrappers = {"terminal_on_life_loss": False, "noop_max": 0, "action_repeat_probability": 0.25}
    env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, wrapper_kwargs=wrappers), 4)
    rmsprop = {"alpha": 0.95, "eps": 1e-5, "centered": True}
    settings = {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": rmsprop}}
    settings |= {"learning_rate": 2.5e-4, "target_update_interval": 8000, "batch_size": 32}
    # Two updates for every step of 8 envs, and a low epsilon, so that the policy runs as in steady state.
    settings |= {
        "train_freq": 1,
        "gradient_steps": 2,
        "exploration_initial_eps": 0.01,
        "exploration_final_eps": 0.01,
    }
    return library.DQN("CnnPolicy", env, buffer_size=10_000, learning_starts=0, **settings)


def weights() -> int:
    if name != "sbx":
        return sum(part.numel() for part in (model.policy if work == "ppo" else model.q_net).parameters())
    states = [model.policy.actor_state, model.policy.vf_state] if work == "ppo" else [model.policy.qf_state]
    return sum(part.size for part in importlib.import_module("jax").tree.leaves([s.params for s in states]))


def now() -> tuple[int, int, float]:
    """PPO counts epochs."""
    batches = model.n_steps * model.n_envs // model.batch_size if work == "ppo" else 1
    return model.num_timesteps, model._n_updates * batches, time.perf_counter()


class Marks(BaseCallback):
    def _on_rollout_start(self) -> None:
        marks.append(now())

    def _on_step(self) -> bool:
        return True


model, marks = {"cartpole": cartpole, "ppo": ppo, "atari": atari}[work](), []
model.learn(int(steps), Marks())
last = now()
first = next(mark for mark in marks if mark[1] >= last[1] / 4)
steady = [end - start for start, end in zip(first, last, strict=True)]
print(json.dumps({"weights": weights(), "batch": model.batch_size, "whole": last[:2], "steady": steady}))
