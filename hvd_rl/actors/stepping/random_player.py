"""Plays a stepper's envs at random, within the actor."""

import hashlib
from collections.abc import Iterator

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
        self._commands["action"] = random_actions(self._masks, self._stepper.task.action, self._random)
        return self._execute()

    def _execute(self) -> np.ndarray:
        rows = self._stepper.execute(self._commands)
        if self._stepper.task.masked:
            self._masks[rows["env"]] = rows["mask"]  # where an env has two rows, the later one counts
        return rows


class RandomGamePlayer(RandomPlayer):
    """Plays every seat of a stepper's first game, and begins another when that is over."""

    def __init__(self, stepper: Stepper, seed: int) -> None:
        super().__init__(stepper, seed, len(stepper.task.seats))

    def step(self) -> np.ndarray:
        self._commands["op"] = self._has_turn * channel.STEP
        self._commands["action"] = random_actions(self._masks, self._stepper.task.action, self._random)
        rows = self._execute().copy()
        if not self._has_turn.any():
            self.reset(channel.NO_SEED)
        return rows

    def _execute(self) -> np.ndarray:
        rows = super()._execute()
        self._has_turn = np.isin(np.arange(len(self._commands)), rows["env"][~rows["ended"]])
        return rows


def random_player(stepper: Stepper, seed: int, env_count: int = 1) -> RandomPlayer:
    return RandomGamePlayer(stepper, seed) if stepper.task.seats else RandomPlayer(stepper, seed, env_count)


def random_play(stepper: Stepper, seed: int, *, reset_seed: int) -> Iterator[bytes]:
    """Plays the first env without end, and yields a digest of what its reset gave, and then of each step."""
    columns = ["reward", "ended", *(field.name for field in stepper.task.observation.fields)]
    if stepper.task.masked:
        columns.append("mask")
    player = random_player(stepper, seed)
    rows = player.reset(reset_seed)
    while True:
        yield hashlib.sha256(b"".join(rows[name].tobytes() for name in columns)).digest()
        rows = player.step()


def random_actions(masks: np.ndarray, spec: ActionSpec, generator: np.random.Generator) -> np.ndarray:
    """Returns an action for each of the masks, uniform over the legal choices and between a Box's bounds."""
    elements = []
    if not spec.continuous:
        # The legal choice with the highest draw wins.
        legal_draws = np.where(masks, generator.random(masks.shape), -1)
        per_element = np.split(legal_draws, np.cumsum(spec.counts[:-1], dtype=int), axis=1)
        elements += [draws.argmax(axis=1, keepdims=True) for draws in per_element]
    if spec.box:
        low, high = spec.box.finite_bounds
        elements.append(low + generator.random((len(masks), len(low))) * (high - low))
    return np.concatenate(elements, axis=1).reshape(-1, *spec.field.shape)
