"""The row, which actors produce, the replay buffer keeps and checkpoints save; and the batches made of rows.

A row is an observation together with the action and reward that *led to* it. Rows never change once
written, the final observation of an episode is an ordinary row, and a time limit needs no flag: the next
row just starts another episode.
"""

from typing import Any, NamedTuple

import numpy as np

from hvd_rl.specs.episodes import Episode, EpisodeBlock, index_within_runs
from hvd_rl.specs.spaces import ActionSpec, TaskSpec

# A row's `kind`. Only STEP and TERMINAL rows complete a transition, which starts at the row before.
NO_STEP = 0  # an episode's first observation, or one kept only for frame stacks
STEP = 1
TERMINAL = 2
# A row's `depth` counts the rows before it in its episode, up to this.
MAX_DEPTH = 255
FLOAT32_MAX = float(np.finfo(np.float32).max)  # which no reward or observation of a row may pass
# The column of a recurrent network's state after the row's step, which is the state that meets the row's observation.
RECURRENT_STATE = "cell_states"
# The column that marks the steps whose action was the policy's best, and not an exploratory one.
GREEDY = "was_greedy"

Rows = dict[str, np.ndarray]  # columns of equal length


class Column(NamedTuple):
    """The shape and dtype of one row's value in a column."""

    shape: tuple[int, ...]
    dtype: str


class Batch(NamedTuple):
    """The transitions of one update from replay."""

    observation: Any  # nested as the env nests it, frames stacked, unscaled
    action: Any  # [batch, *field.shape]: indices from 0, or a Box's flat values
    reward: Any  # [batch] float32, the discounted sum over up to n steps
    discount: Any  # [batch] float32: gamma to the power of the steps summed, or 0 if the last was terminal
    next_observation: Any  # up to n steps later
    mask: Any  # [batch, actions] bool: the legal actions; all true if the env has no masks
    next_mask: Any


class RolloutBatch(NamedTuple):
    """The steps of one on-policy update, with the targets that were computed for its round."""

    observation: Any
    action: Any
    mask: Any
    log_prob: Any  # [batch] of the action, under the policy that took it
    target: Any  # [batch] the return that the value is regressed to
    advantage: Any  # [batch]


class History(NamedTuple):
    """What a recurrent network needs to run along a sequence's observations.

    At each time it starts from `state` if `origin` is set, from the previous time's state if `carried` is, and
    otherwise from zeros.
    """

    state: Any  # [batch, size]: the recurrent state that acting had at the origin
    last: (
        Any  # [batch, time, width]: the action and reward before each observation, as `last_steps` packs them
    )
    carried: Any  # [batch, time] bool
    origin: Any  # [batch, time] bool, set at one time of each sequence


class SequenceBatch(NamedTuple):
    """The sequences of one update. The other fields of a `Batch` or a `RolloutBatch` follow, as [batch, steps, ...].

    From replay, `time` spans a burn-in, the steps, and n more. The column `successor` then gives the time of each
    step's next observation, counted from the end of the burn-in.
    """

    frames: Any  # for each field, [batch, time, frame_stack, *shape]
    # These four are a `History`.
    state: Any
    last: Any
    carried: Any
    origin: Any
    share: Any  # [batch, steps]: each step's weight in its sequence's loss; 0 where there is no step


def last_steps(action: np.ndarray, reward: np.ndarray, stepped: np.ndarray) -> np.ndarray:
    """Packs steps as a recurrent network's input, [..., width]: the action's elements, a 1, and the reward.

    All are 0 where `stepped` is false, as it is at the start of an episode.
    """
    action_elements = action if action.ndim > reward.ndim else action[..., None]
    packed = np.concatenate(
        [action_elements, stepped[..., None], reward[..., None]], axis=-1, dtype=np.float32
    )
    return np.where(stepped[..., None], packed, np.float32(0))


def last_step_width(action: ActionSpec) -> int:
    """Returns the length of the last axis of `last_steps`."""
    return int(np.prod(action.field.shape)) + 2


def is_env_column(column: str) -> bool:
    """Returns whether the env fills this column. The agent fills the others: its action, and what it keeps with it."""
    return column in ("mask", "reward", "kind", "depth") or column.partition("/")[0] in (
        "observation",
        "hindsight",
    )


def row_columns(task: TaskSpec) -> dict[str, Column]:
    """Returns the columns that every row of this task has. An agent may add its own."""
    columns = {field.name: Column(field.shape, field.dtype) for field in task.observation.fields}
    if task.masked:
        columns["mask"] = Column((task.action.count,), "bool")
    return columns | {
        "action": Column(task.action.field.shape, task.action.field.dtype),
        "reward": Column((), "float32"),
        "kind": Column((), "uint8"),
        "depth": Column((), "uint8"),
    }


def row_bytes(columns: dict[str, Column]) -> int:
    return sum(np.dtype((column.dtype, column.shape)).itemsize for column in columns.values())


def step_column(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Turns a value for each step into one for each row, by putting a 0 before each episode of these lengths."""
    first_steps = lengths.cumsum() - lengths
    return np.insert(values, first_steps, 0, axis=0)


def episode_rows(episodes: Episode | EpisodeBlock, task: TaskSpec) -> Rows:
    """Returns each episode of T steps as T + 1 rows."""
    block = EpisodeBlock.of(episodes)
    rows_per_episode = block.lengths + 1
    depth = index_within_runs(rows_per_episode)
    row_count = len(depth)
    kind = np.full(row_count, STEP, np.uint8)
    kind[block.final_rows[block.terminated]] = TERMINAL
    kind[depth <= block.leads.repeat(rows_per_episode)] = NO_STEP

    rows = {
        field.name: leaf.reshape(row_count, *field.shape).astype(field.dtype, copy=False)
        for field, leaf in zip(task.observation.fields, block.observations, strict=True)
    }
    if task.masked:
        rows["mask"] = np.ones((row_count, task.action.count), bool) if block.masks is None else block.masks
    rows["action"] = step_column(task.action.stored_values(block.actions), block.lengths)
    rows["reward"] = step_column(block.rewards.astype(np.float32, copy=False), block.lengths)
    rows["kind"] = kind
    rows["depth"] = np.minimum(depth, MAX_DEPTH).astype(np.uint8)
    return rows
