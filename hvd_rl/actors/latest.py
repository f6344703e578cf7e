"""What the policy acts on: the latest frames and legal actions of all the envs of a pool."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.specs.rows import NO_STEP, Rows
from hvd_rl.specs.spaces import TaskSpec


class Latest:
    """The policy always runs on all envs, busy and idle ones included, because batch size changes its bits."""

    def __init__(self, envs: int, task: TaskSpec, frame_stack: int, state_size: int = 0) -> None:
        self._fields, self._masked = task.observation.fields, task.masked
        self.frames = tuple(np.zeros((envs, frame_stack, *f.shape), f.dtype) for f in self._fields)
        self.mask = np.ones((envs, task.action.count), bool)
        self.state = np.zeros((envs, state_size), np.float32)  # the agent's own; zero when an episode starts
        self.fresh = np.ones(envs, bool)  # its actor has just started, so it needs a reset
        self.restarts = np.zeros(envs, np.int64)  # of its actor

    def observe(self, envs: np.ndarray, rows: np.ndarray) -> None:
        starts = rows["kind"] == NO_STEP
        if starts.any():
            # An env whose episode ended has two rows, and the new episode's has to come last.
            self._push(envs[~starts], rows[~starts])
            envs, rows = envs[starts], rows[starts]
            for array in (*self.frames, self.state, self.fresh):
                array[envs] = 0
        self._push(envs, rows)

    def _push(self, envs: np.ndarray, rows: np.ndarray) -> None:
        for field, frames in zip(self._fields, self.frames, strict=True):
            if frames.shape[1] > 1:
                frames[envs, :-1] = frames[envs, 1:]
            frames[envs, -1] = rows[field.name]
        if self._masked:
            self.mask[envs] = rows["mask"]


class Decisions(NamedTuple):
    """One row for each env."""

    action: np.ndarray
    columns: Rows  # stored with the step, such as the action's log-probability
    state: np.ndarray


# (what the envs show, uniform draws, epsilon, the step that keys each env's noise)
ActFunction = Callable[[Latest, np.ndarray, np.ndarray, np.ndarray], Decisions]


def draw_count(task: TaskSpec) -> int:
    """Uniform draws per action: one decides whether to explore, and one per element picks the action."""
    return 1 + int(np.prod(task.action.field.shape))
