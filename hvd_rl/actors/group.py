"""The envs of one actor as its rank sees them: their latest frames and legal actions."""

from collections.abc import Callable

import numpy as np

from hvd_rl.actors import channel
from hvd_rl.specs.rows import NO_STEP
from hvd_rl.specs.spaces import Leaves, TaskSpec

# (frames, mask, uniform draws, epsilon, seed of the network's noise) -> (actions, their log-probabilities)
ActFunction = Callable[[Leaves, np.ndarray, np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def draw_count(task: TaskSpec) -> int:
    """Uniform draws per action: one decides whether to explore, and one per element picks the action."""
    return 1 + int(np.prod(task.action.field.shape))


class Group:
    """The policy always runs on a whole group, idle envs included, because batch size changes its bits."""

    def __init__(self, ids: range, task: TaskSpec, frame_stack: int) -> None:
        self.ids = np.array(ids)
        self._fields = task.observation.fields
        self._masked, self._frame_stack = task.masked, frame_stack
        self._order_dtype = channel.order_dtype(task)
        self.frames = tuple(np.zeros((len(ids), frame_stack, *f.shape), f.dtype) for f in self._fields)
        self.mask = np.ones((len(ids), task.action.count), bool)
        self.restarts = 0
        self.fresh = True  # its actor has just started, so every env needs a reset

    def blank_orders(self) -> np.ndarray:
        return np.zeros(len(self.ids), self._order_dtype)

    def observe(self, rows: np.ndarray) -> None:
        starts = rows["kind"] == NO_STEP
        self.fresh = False
        if starts.any():
            # An env whose episode ended has two rows, and the new episode's has to come last.
            self._push(rows[~starts])
            rows = rows[starts]
            for frames in self.frames:
                frames[rows["env"]] = 0
        self._push(rows)

    def _push(self, rows: np.ndarray) -> None:
        envs = rows["env"]
        for field, frames in zip(self._fields, self.frames, strict=True):
            if self._frame_stack > 1:
                frames[envs, :-1] = frames[envs, 1:]
            frames[envs, -1] = rows[field.name]
        if self._masked:
            self.mask[envs] = rows["mask"]
