"""What a recurrent network needs of a replay buffer's rows, besides their observations."""

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, RECURRENT_STATE, last_steps


def stored_states(buffer: ReplayBuffer, slots: np.ndarray, size: int) -> np.ndarray:
    """Returns the recurrent states with which these rows' observations were met, as [..., size].

    They are zeros at the start of an episode, and throughout a dataset, which stores none.
    """
    if RECURRENT_STATE not in buffer.arrays:
        return np.zeros((*slots.shape, size), np.float32)
    mid_episode = buffer.arrays["depth"][slots, None] > 0
    return np.where(mid_episode, buffer.arrays[RECURRENT_STATE][slots], np.float32(0))


def follows_gap(buffer: ReplayBuffer, slots: np.ndarray) -> np.ndarray:
    """Returns which rows lie in the middle of an episode that an env played, but had their step dropped or lost.

    A dataset's episodes have rows without a step too. Those differ in that they have no recurrent state.
    """
    candidates = (buffer.arrays["kind"][slots] == NO_STEP) & (buffer.arrays["depth"][slots] > 0)
    after_gap = candidates.copy()
    after_gap[candidates] = stored_states(buffer, slots[candidates], size=1).any(-1)
    return after_gap


def stored_last_steps(buffer: ReplayBuffer, slots: np.ndarray) -> np.ndarray:
    """Returns the action and reward that led to each row, as `last_steps` packs them: [..., width]."""
    stepped = (buffer.arrays["kind"][slots] != NO_STEP) | follows_gap(buffer, slots)
    return last_steps(buffer.arrays["action"][slots], buffer.arrays["reward"][slots], stepped)
