"""Registers two small tasks that need a recurrent policy: `hvd_rl/Cue-v0` and `hvd_rl/CartPoleNoVelocity-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows one of two cues, and `delay` steps later asks which it was: 1 for the right action, -1 for the other.

    An observation is the cue as -1 or 1, or else 0, and whether this step asks. Earlier actions do nothing.
    """

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, delay: int = 20) -> None:
        self._delay = delay
        self._cue = 0
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(2))
        self._steps = 0
        return np.array([2 * self._cue - 1, self._delay == 0], np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        was_asked = self._steps == self._delay
        self._steps += 1
        reward = 0.0
        if was_asked:
            reward = 1.0 if action == self._cue else -1.0
        asks_now = self._steps == self._delay
        return np.array([0, asks_now], np.float32), reward, was_asked, False, {}


def cartpole_without_velocities(render_mode: str | None = None) -> gym.Env:
    """Returns CartPole with only the position and the angle, each as a share of the value that ends the episode."""
    env: Any = gym.make("CartPole-v1", render_mode=render_mode).unwrapped
    limits = np.array([env.x_threshold, env.theta_threshold_radians], np.float32)
    return gym.wrappers.TransformObservation(
        env, lambda observation: observation[::2] / limits, spaces.Box(-2, 2, (2,), np.float32)
    )


gym.register("hvd_rl/Cue-v0", f"{__name__}:Cue")
gym.register("hvd_rl/CartPoleNoVelocity-v0", f"{__name__}:cartpole_without_velocities", max_episode_steps=500)
