"""The policy's inputs and outputs for all the envs of a pool."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hvd_rl.specs.rows import NO_STEP, Rows, last_steps
from hvd_rl.specs.spaces import TaskSpec

_ALL = slice(None)


class PolicyInputs:
    """Each env's latest frames, legal actions and agent state: what the policy acts on.

    The policy always runs on all envs, busy and idle ones included, because the batch size changes its bits.
    """

    def __init__(self, envs: int, task: TaskSpec, frame_stack: int, state_size: int = 0) -> None:
        fields = task.observation.fields
        self.frames = tuple(np.zeros((envs, frame_stack, *field.shape), field.dtype) for field in fields)
        self.mask = np.ones((envs, task.action.count), bool)
        self.state = np.zeros((envs, state_size), np.float32)  # the agent's; zero when an episode starts
        self.needs_reset = np.ones(envs, bool)  # true while the env's actor has only just started
        self.is_stepping = np.ones(
            envs, bool
        )  # in evaluation, whether the env will take the action that it gets
        self.restarts = np.zeros(envs, np.int64)  # of the env's actor
        self._field_names = [field.name for field in fields]
        self._masked = task.masked
        self._recurrent = False

    def use_recurrent_state(self, state_size: int) -> None:
        """Switches to a recurrent network's state, which ends with the env's last action and reward."""
        self.state = np.zeros((len(self.state), state_size), np.float32)
        self._recurrent = True

    def observe(self, envs: np.ndarray, rows: np.ndarray) -> None:
        """Takes one actor's rows. `envs` has the index in the pool of each row's env."""
        kinds = rows["kind"]
        if np.count_nonzero(kinds) == len(kinds):  # no row is NO_STEP, so no episode starts
            first = int(envs[0])
            last = int(envs[-1])
            consecutive = last - first == len(envs) - 1
            self._push(slice(first, last + 1) if consecutive else envs, rows, _ALL)  # a slice is much quicker
            return
        # An env whose episode ended has two rows, and the new episode's has to be pushed last.
        step_rows = kinds.nonzero()[0]
        self._push(envs[step_rows], rows, step_rows)
        start_rows = (kinds == NO_STEP).nonzero()[0]
        starting_envs = envs[start_rows]
        for array in (*self.frames, self.state, self.needs_reset):
            array[starting_envs] = 0
        self._push(starting_envs, rows, start_rows)

    def _push(self, envs: np.ndarray | slice, rows: np.ndarray, selected: np.ndarray | slice) -> None:
        """Makes `rows[selected]` the newest frames of `envs`."""
        for name, frames in zip(self._field_names, self.frames, strict=True):
            if frames.shape[1] > 1:
                frames[envs, :-1] = frames[envs, 1:]
            frames[envs, -1] = rows[name][selected]
        if self._masked:
            self.mask[envs] = rows["mask"][selected]
        if self._recurrent:
            stepped = rows["kind"][selected] != NO_STEP
            last_step = last_steps(rows["action"][selected], rows["reward"][selected], stepped)
            self.state[envs, -last_step.shape[1] :] = last_step


class Decisions(NamedTuple):
    """What the policy returns, with one row for each env."""

    action: np.ndarray
    columns: Rows  # stored with the step, such as the action's log-probability
    state: np.ndarray


# The policy. After the `PolicyInputs` it takes, for each env: uniform draws, epsilon, and the step that keys its noise.
ActFunction = Callable[[PolicyInputs, np.ndarray, np.ndarray, np.ndarray], Decisions]


def draw_count(task: TaskSpec) -> int:
    """Returns the uniform draws that an action needs: one for whether to explore, and one for each element."""
    return 1 + int(np.prod(task.action.field.shape))
