import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, STEP


def buffer_of_rewards(episodes):
    """Returns a buffer of episodes that are given as lists of rewards."""
    rewards = [0]  # each column begins with the zero row
    kinds = [NO_STEP]
    depths = [0]
    for episode in episodes:
        rewards += [0, *episode]
        kinds += [NO_STEP] + [STEP] * len(episode)
        depths += range(len(episode) + 1)
    arrays = {"reward": np.float32(rewards), "kind": np.uint8(kinds), "depth": np.uint8(depths)}
    return ReplayBuffer.over(arrays, frame_stack=1, action_count=1)
