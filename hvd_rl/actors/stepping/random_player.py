"""Plays a stepper's envs at random, within the actor."""

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.actors.stepping.stepper import Stepper
from hvd_rl.specs.spaces import ActionSpec


class RandomPlayer:
    """Commands a stepper's envs to take random legal actions. `reset` and `step` return the rows."""

    def __init__(self, stepper: Stepper, seed: int, env_count: int = 1) -> None:
        self._stepper = stepper
        self._random = np.random.default_rng(seed)
        self._commands = np.zeros(env_count, channel.command_dtype(stepper.task))
        self._masks = np.ones((env_count, stepper.task.action.count), bool)

    def reset(self, seed: int) -> np.ndarray:
        self._commands["op"] = channel.RESET
        self._commands["seed"] = seed + np.arange(len(self._commands))
        return self._execute()

    def step(self) -> np.ndarray:
        self._commands["op"] = channel.STEP
        self._commands["action"] = self._random_actions(self._stepper.task.action)
        return self._execute()

    def _execute(self) -> np.ndarray:
        rows = self._stepper.execute(self._commands)
        if self._stepper.task.masked:
            self._masks[rows["env"]] = rows["mask"]  # where an env has two rows, the later one counts
        return rows

    def _random_actions(self, spec: ActionSpec) -> np.ndarray:
        draws = self._random.random(self._masks.shape)
        if spec.low:  # a Box
            low, high = spec.finite_bounds
            return low + draws * (high - low)
        # The legal choice with the highest draw wins.
        legal_draws = np.where(self._masks, draws, -1)
        if spec.discrete:
            return legal_draws.argmax(axis=1)
        per_element = np.split(legal_draws, np.cumsum(spec.counts[:-1], dtype=int), axis=1)
        return np.stack([element.argmax(axis=1) for element in per_element], axis=1)
