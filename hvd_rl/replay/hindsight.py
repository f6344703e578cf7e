"""Hindsight replay: gives most samples a goal that was achieved later in their episode. See `specs/hindsight.py`."""

import numpy as np

from hvd_rl.replay.buffer import Transitions
from hvd_rl.replay.input_pipeline import replacement_column
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs import hindsight
from hvd_rl.specs.hindsight import DESIRED_GOAL, achieved_twin, is_goal_field
from hvd_rl.specs.randomness import uniform
from hvd_rl.specs.rows import Rows


class HindsightSampler(ReplaySampler):
    """A drawn step stands for itself or, equally likely, for each of the steps that its row names.

    A relabelled transition has a single step. The actions after it were not chosen for its goal.
    """

    def draw(self, updates: range) -> Transitions | None:
        at_goal = self.buffer.arrays[hindsight.AT_GOAL]
        seen_here = [
            bool((at_goal == outcome).any()) for outcome in (hindsight.TERMINATED, hindsight.WENT_ON)
        ]
        terminated, went_on = np.any(self._ranks.gather(seen_here), axis=0)
        self._goals_terminate = bool(terminated and not went_on)
        return super().draw(updates)

    def _cut(self, streams: np.ndarray, positions: np.ndarray, updates: range) -> Transitions:
        buffer = self.buffer
        goal_count = self._config.replay.hindsight_goals
        goal_slots = buffer.slots(streams, positions)
        draws = uniform(self._config.seed, "hindsight", np.array(updates)[:, None], np.array(self.samples))
        choices = (draws * (goal_count + 1)).astype(int)  # the last is the step itself
        entries = goal_slots, np.minimum(choices, goal_count - 1)
        spans = buffer.arrays[hindsight.SPAN][entries].astype(np.int64)
        earlier = positions + 1 - spans
        is_relabelled = (choices < goal_count) & (spans > 0) & buffer.usable(streams, earlier)

        positions = np.where(is_relabelled, earlier, positions)
        drawn = super()._cut(streams, positions, updates)
        gammas = np.array([self._gamma(update) for update in updates])[:, None]
        ends = buffer.arrays[hindsight.END][entries]
        terminal = (ends == hindsight.TERMINATES) | ((ends == hindsight.REACHES_GOAL) & self._goals_terminate)
        rewards = buffer.arrays[hindsight.REWARD][entries]
        next_frames = buffer.frame_slots(streams, positions)
        relabelled = {
            "reward": buffer.as_learned(rewards, terminal, gammas, self._config.agent.reward_clip),
            "discount": np.where(terminal, 0, gammas),
            "next_mask": buffer.masks(next_frames[..., -1]),
        }
        for name, values in relabelled.items():
            drawn.columns[name] = _either(is_relabelled, values, drawn.columns[name])
        drawn.frames["next_observation"] = _either(
            is_relabelled, next_frames, drawn.frames["next_observation"]
        )
        return self._with_goals(drawn, np.where(is_relabelled, goal_slots, 0))

    def _gamma(self, update: int) -> float:
        return self._gamma_and_n_step(update)[0] if self._return_schedule else self._config.agent.gamma

    def _blank(self, shape: tuple[int, ...]) -> Transitions:
        return self._with_goals(super()._blank(shape), np.zeros(shape, np.int64))

    def _with_goals(self, drawn: Transitions, goal_slots: np.ndarray) -> Transitions:
        """Gives every frame of a sample the goal that was achieved in its slot, unless that is 0."""
        arrays = self.buffer.arrays
        for field in (name for name in arrays if is_goal_field(name, DESIRED_GOAL)):
            for name, frame_slots in drawn.frames.items():
                slots = np.broadcast_to(_widened(goal_slots, frame_slots), frame_slots.shape)
                is_replaced = (slots > 0) & (frame_slots > 0)  # the zeros before an episode's start stay
                goals = _either(is_replaced, arrays[achieved_twin(field)][slots], arrays[field][frame_slots])
                drawn.columns[replacement_column(name, field)] = goals
        return drawn


def as_sampled(rows: Rows) -> Rows:
    """Returns rows whose goals and rewards are mixed about as the samples' are, for the statistics that scale them.

    The real goal may be constant, and the reward for reaching it may never have been seen.
    """
    if not rows:
        return rows
    spans = rows[hindsight.SPAN]
    is_relabelled = (spans[:, 0] > 0) & (rows["length"] % (spans.shape[1] + 1) != 0)
    goals = {name: rows[achieved_twin(name)] for name in rows if is_goal_field(name, DESIRED_GOAL)}
    replacements = goals | {"reward": rows[hindsight.REWARD][:, 0]}
    return rows | {name: _either(is_relabelled, values, rows[name]) for name, values in replacements.items()}


def _widened(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _either(condition: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Returns `np.where` for a condition on the first axes, in the dtype of `otherwise`."""
    return np.where(_widened(condition, otherwise), chosen, otherwise).astype(otherwise.dtype)
