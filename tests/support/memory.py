"""Settings for agents with memory, and made-up sequences for them."""

import numpy as np

from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.rows import NO_STEP, RECURRENT_STATE, STEP, TERMINAL, Column, row_columns
from tests.support.jobs import SUPPORT

# The cue is 3 steps old. With a gamma of 0.8, the first step's Q is 0.8 ** 3 for both actions.
SHORT_CUE = [
    *("env.id=hvd_rl/Cue-v0", "env.kwargs.delay=3", "actors.processes=1", "actors.envs=8", "agent.gamma=0.8"),
    *("agent.memory_units=16", "agent.sequence_steps=8", "agent.hidden_units=[16,16]", "train.batch_size=64"),
    *("optimizer.learning_rate=0.01", "optimizer.schedule=linear", "evaluation.episodes=20"),
]
QUICK_REPLAY = [
    *("train.env_steps=1024", "train.warmup_env_steps=256", "train.round_env_steps=256", "agent.n_step=1"),
    *("train.updates_per_env_step=0.5", "agent.target_period_updates=20", "agent.burn_in_steps=2"),
]


def memory_env(name, **kwargs):
    arguments = (f"env.kwargs.{key}={value}" for key, value in kwargs.items())
    return [f"env.factory={SUPPORT / 'recurrent_envs.py'}:{name}", *arguments, "actors.processes=1"]


def buffer_of(task, lengths, state_size, capacity=None):
    """One stream of random episodes that terminate. A negative length is one that is held out."""
    generator, counts = np.random.default_rng(0), np.abs(lengths) + 1
    columns = row_columns(task) | {RECURRENT_STATE: Column((state_size,), "float32")}
    rows = {
        name: generator.uniform(0, 2, (counts.sum(), *column.shape)).astype(column.dtype)
        for name, column in columns.items()
    }
    rows["depth"] = np.concatenate([np.arange(count) for count in counts])
    kinds = ([NO_STEP, *[STEP] * (n - 1), TERMINAL] if n > 0 else [NO_STEP] * (1 - n) for n in lengths)
    rows["kind"] = np.concatenate(list(kinds))
    rows[RECURRENT_STATE] *= (rows["kind"] != NO_STEP)[:, None] / np.float32(2)
    buffer = ReplayBuffer.empty(columns, [capacity or counts.sum()], 1, task.action.count)
    buffer.append(np.zeros(counts.sum(), int), rows)
    return buffer
