"""One small game as single envs, and as vector envs of every kind."""

import functools
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics


class Corridor(gym.Env):
    """Shows (env, episode, step, place). It ends at place `4 + env`, and is truncated after 7 steps."""

    observation_space = spaces.Dict({"where": spaces.Box(0, 1e6, (4,)), "odd": spaces.Discrete(2)})
    action_space = spaces.Discrete(3, start=1)

    def __init__(self, env_index, crash=None):
        self.index = env_index
        self.crash = crash  # a file; unless it exists, env 1 creates it and exits in its fourth episode

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1 if seed is None else 1
        self.steps = 0
        self.place = 0
        return self._observation_and_info()

    def step(self, action):
        assert action - 1 != self.steps % 3, "an illegal action"
        if self.crash and (self.index, self.episode) == (1, 4) and not Path(self.crash).exists():
            Path(self.crash).touch()
            os._exit(1)
        self.steps += 1
        self.place += int(action) - 1
        observation, info = self._observation_and_info()
        terminated = self.place >= 4 + self.index
        truncated = self.steps == 7 and not terminated
        return observation, action / 4, terminated, truncated, info | {"cost": {"fuel": self.place}}

    def _observation_and_info(self):
        where = np.array([self.index, self.episode, self.steps, self.place], np.float32)
        return {"where": where, "odd": self.steps % 2}, {"action_mask": np.arange(3) != self.steps % 3}


class Foreign(VectorEnv):
    """A vector env of no class that hvd_rl knows. Like Gymnasium's own vector CartPole, it may ignore `reset_mask`."""

    def __init__(self, makers, mode, *, obeys_mask):
        self._inner = SyncVectorEnv(makers, autoreset_mode=mode)
        self._obeys_mask = obeys_mask
        self.num_envs = len(makers)
        self.metadata = {"autoreset_mode": self._inner.autoreset_mode}
        for name in ("single_observation_space", "single_action_space", "observation_space", "action_space"):
            setattr(self, name, getattr(self._inner, name))

    def reset(self, *, seed=None, options=None):
        return self._inner.reset(seed=seed, options=options if self._obeys_mask else None)

    def step(self, actions):
        return self._inner.step(actions)


def corridors(num_envs, env_index, kind="foreign", mode="NextStep", crash=None):
    """Returns a vector env of a `kind`: "foreign", "stubborn" (it ignores the mask), "sync", "async" or "wrapped"."""
    makers = [functools.partial(Corridor, env_index + offset, crash) for offset in range(num_envs)]
    if kind in ("foreign", "stubborn"):
        return Foreign(makers, mode, obeys_mask=kind == "foreign")
    vector_class = AsyncVectorEnv if kind == "async" else SyncVectorEnv
    env = vector_class(makers, autoreset_mode=mode)
    return RecordEpisodeStatistics(env) if kind == "wrapped" else env


def unstated(num_envs, mode):
    """Returns a vector env that does not state its autoreset mode."""
    env = corridors(num_envs, 0, mode=mode)
    env.metadata = {}
    return env


class Doors(VectorEnv):
    """Picking the shown door at the first step pays 1 at the third. It resets in that step, and does not say so."""

    single_observation_space = spaces.Box(-1, 3, (3,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, final_key=None, truncates=False):
        self.num_envs = num_envs
        self.metadata = {}
        self.final_key = final_key
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.right = np.zeros(self.num_envs)
        self.door = self.np_random.integers(2, size=self.num_envs)
        return self._seen(), {}

    def _seen(self):
        return np.stack([np.full(self.num_envs, self.time), 2 * self.door - 1, self.right], 1).astype("f")

    def step(self, actions):
        if self.time == 0:
            self.right = 1.0 * (actions == self.door)
        self.time += 1
        ended = np.full(self.num_envs, self.time == 3)
        rewards = self.right * ended
        info = {}
        if self.time == 3:
            info = {self.final_key: self._seen()} if self.final_key else {}
            self.reset()
        return self._seen(), rewards, ended & (not self.truncates), ended & self.truncates, info


def one_of_many(env_index, num_envs=3):
    """Returns a single env: its `num_envs` means something else."""
    return Corridor(env_index + num_envs)


def too_many(num_envs):
    return corridors(num_envs + 1, 0)


def pooled(num_envs, seed, name="CartPole-v1", **options):
    import envpool

    return envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, num_threads=1, **options)
