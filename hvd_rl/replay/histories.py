"""What a network with memory needs of stored rows, beyond their observations."""

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import MEMORY, NO_STEP, last_steps


def stored_states(buffer: ReplayBuffer, slots: np.ndarray, size: int) -> np.ndarray:
    """[..., size]: the cells' states when these rows' observations came. A dataset has none, and gives zeros."""
    if MEMORY not in buffer.arrays:
        return np.zeros((*slots.shape, size), np.float32)
    return np.where(buffer.arrays["depth"][slots, None] > 0, buffer.arrays[MEMORY][slots], np.float32(0))


def follow_gaps(buffer: ReplayBuffer, slots: np.ndarray) -> np.ndarray:
    """The rows in the middle of an episode that an env played, whose own step was dropped or lost."""
    after_gap = (buffer.arrays["kind"][slots] == NO_STEP) & (buffer.arrays["depth"][slots] > 0)
    after_gap[after_gap.copy()] = stored_states(buffer, slots[after_gap], 1).any(-1)
    return after_gap


def stored_last_steps(buffer: ReplayBuffer, slots: np.ndarray) -> np.ndarray:
    """[..., width]: the steps that led to these rows."""
    stepped = (buffer.arrays["kind"][slots] != NO_STEP) | follow_gaps(buffer, slots)
    return last_steps(buffer.arrays["action"][slots], buffer.arrays["reward"][slots], stepped)
