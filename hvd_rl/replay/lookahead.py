"""Adds to each sampled transition the steps that follow it, for losses that predict ahead without recurrence."""

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer, Transitions

FUTURE_OBSERVATION = "future_observation"
FUTURE_ACTION = "future_action"
FUTURE_VALID = "future_valid"


def with_future(
    drawn: Transitions, buffer: ReplayBuffer, streams: np.ndarray, positions: np.ndarray, steps: int
) -> Transitions:
    """Returns the transitions with [..., steps] actions, beginning with their own, and the observation after each.

    Beyond the end of the episode or of the data, the last real step repeats and is marked as not valid.
    """
    streams = streams[..., None]
    ahead = positions[..., None] + np.arange(steps)
    is_valid = np.logical_and.accumulate(buffer.holds_step(streams, ahead), axis=-1)
    ahead = positions[..., None] + is_valid.cumsum(axis=-1) - 1
    frames = buffer.frame_slots(np.broadcast_to(streams, ahead.shape), ahead)
    return _joined(drawn, buffer, frames, is_valid)


def with_blank_future(blank: Transitions, buffer: ReplayBuffer, steps: int) -> Transitions:
    shape = (*blank.columns["reward"].shape, steps)
    return _joined(blank, buffer, np.zeros((*shape, buffer.frame_stack), np.int64), np.zeros(shape, bool))


def _joined(
    drawn: Transitions, buffer: ReplayBuffer, frames: np.ndarray, is_valid: np.ndarray
) -> Transitions:
    columns = {FUTURE_ACTION: buffer.arrays["action"][frames[..., -1]], FUTURE_VALID: is_valid}
    return Transitions(drawn.columns | columns, drawn.frames | {FUTURE_OBSERVATION: frames})
