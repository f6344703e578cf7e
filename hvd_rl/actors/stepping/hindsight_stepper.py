"""Steps envs that have goals, and fills in each row's hindsight columns. `specs/hindsight.py` says what those hold."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from hvd_rl.actors.stepping.single_stepper import SingleStepper
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.envs.wrappers import layers
from hvd_rl.specs import hindsight
from hvd_rl.specs.hindsight import ACHIEVED_GOAL, DESIRED_GOAL
from hvd_rl.specs.rows import FLOAT32_MAX, NO_STEP, TERMINAL

_LONGEST_SPAN = 1000


class _PastStep(NamedTuple):
    achieved: Any
    info: Any
    failed: bool  # it terminated, and not by reaching its goal
    best_reward: float  # if its goal had been the one that it achieved


class _GoalRules(NamedTuple):
    """An env's methods. Each takes the achieved goal, the desired goal and the info."""

    reward: Callable[[Any, Any, Any], Any]
    terminated: Callable[[Any, Any, Any], Any] | None


class HindsightStepper(SingleStepper):
    def __init__(
        self,
        recipe: EnvRecipe,
        env_ids: Sequence[int],
        seed: int,
        heartbeat: Callable[[], None],
        envs: list[gym.Env],
    ) -> None:
        super().__init__(recipe, env_ids, seed, heartbeat, envs)
        self._require_goal_fields()
        self._rules = list(map(self._rules_of, envs))
        self._generators = [np.random.default_rng(0) for _ in envs]  # until their envs are seeded
        self._goals: list[Any] = [None] * len(envs)  # the desired one in each env's latest observation
        self._episodes: list[deque[_PastStep]] = [deque(maxlen=_LONGEST_SPAN) for _ in envs]

    def _require_goal_fields(self) -> None:
        achieved, desired = (
            [
                (field.path[1:], field.shape, field.dtype)
                for field in self.task.observation.fields
                if field.path[:1] == (key,)
            ]
            for key in (ACHIEVED_GOAL, DESIRED_GOAL)
        )
        if not desired or achieved != desired:
            raise self._refusal(
                f"replay.hindsight_goals needs a Dict observation whose keys {ACHIEVED_GOAL} and {DESIRED_GOAL} have "
                f"one shape and dtype, and the policy sees {self.task.observation.describe()}."
            )

    def _rules_of(self, env: gym.Env) -> _GoalRules:
        reward, terminated = (
            next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)
            for name in ("compute_reward", "compute_terminated")
        )
        if reward is None:
            raise self._refusal(
                "replay.hindsight_goals needs a method compute_reward(achieved_goal, desired_goal, info)."
            )
        return _GoalRules(reward, terminated)

    def _reset(self, env: int, seed: int | None, *, may_go_on: bool) -> tuple[Any, Any, bool]:
        if seed is not None:
            self._generators[env] = np.random.default_rng([seed, 1])  # apart from the env's own stream
        return super()._reset(env, seed, may_go_on=may_go_on)

    def _write_row(
        self, env: int, observation: Any, info: Any, reward: float, kind: int, ended: bool
    ) -> None:
        row = self._row_count
        super()._write_row(env, observation, info, reward, kind, ended)
        if kind == NO_STEP:
            self._episodes[env].clear()
            for name in hindsight.hindsight_columns(1):
                self._columns[name][row] = 0
        else:
            self._remember(env, row, observation, info, reward, terminated=kind == TERMINAL)
            self._write_goals(env, row)
        self._goals[env] = _copied(observation[DESIRED_GOAL])

    def _remember(
        self, env: int, row: int, observation: Any, info: Any, reward: float, *, terminated: bool
    ) -> None:
        """Adds the step to its episode, and notes whether it was at its real goal."""
        achieved = _copied(observation[ACHIEVED_GOAL])
        goal = self._goals[env]  # that the step was taken for. The env may have moved on to another.
        info = _copied(info)
        stated = self._reward(env, achieved, goal, info)
        if not math.isclose(stated, reward, rel_tol=1e-4, abs_tol=1e-6):
            goal = observation[DESIRED_GOAL]
            if not math.isclose(self._reward(env, achieved, goal, info), reward, rel_tol=1e-4, abs_tol=1e-6):
                raise self._refusal(
                    f"step gave a reward of {reward:g}, and compute_reward gives {stated:g} for the same step, so "
                    "relabelled rewards would be on another scale. Make them agree, also in any wrapper."
                )
        best_reward = self._reward(env, achieved, achieved, info)
        if ends_at := self._rules[env].terminated:
            is_at_goal = bool(ends_at(achieved, goal, info))
        else:
            is_at_goal = bool(info.get("is_success", stated == best_reward))
        if is_at_goal:
            self._columns[hindsight.AT_GOAL][row] = hindsight.TERMINATED if terminated else hindsight.WENT_ON
        else:
            self._columns[hindsight.AT_GOAL][row] = hindsight.NOT_THERE
        self._episodes[env].append(_PastStep(achieved, info, terminated and not is_at_goal, best_reward))

    def _write_goals(self, env: int, row: int) -> None:
        step_count = len(self._episodes[env])
        draws = self._generators[env].random(self._recipe.hindsight_goals).tolist()
        spans = [int(1 + draw * step_count) for draw in draws]
        outcomes = {span: self._outcome(env, span) for span in dict.fromkeys(spans)}
        rewards, ends = zip(*(outcomes[span] for span in spans), strict=True)
        self._columns[hindsight.SPAN][row] = spans
        self._columns[hindsight.REWARD][row] = rewards
        self._columns[hindsight.END][row] = ends

    def _outcome(self, env: int, span: int) -> tuple[float, int]:
        """Returns the reward and the end of an earlier step, had its goal been what the latest one achieved."""
        episode = self._episodes[env]
        step = episode[-span]
        goal = episode[-1].achieved
        reward = step.best_reward if span == 1 else self._reward(env, step.achieved, goal, step.info)
        ends_at = self._rules[env].terminated
        if step.failed or (ends_at and ends_at(step.achieved, goal, step.info)):
            return reward, hindsight.TERMINATES
        if not ends_at and reward == step.best_reward:
            return reward, hindsight.REACHES_GOAL
        return reward, hindsight.GOES_ON

    def _reward(self, env: int, achieved: Any, goal: Any, info: Any) -> float:
        result = self._rules[env].reward(achieved, goal, info)
        if isinstance(result, (float, np.floating)):
            reward = float(result)
        else:
            result = np.asarray(result)
            reward = float(result.item()) if result.size == 1 and result.dtype.kind in "biuf" else math.nan
        if not abs(reward) <= FLOAT32_MAX:
            raise self._env_error(
                env, f"compute_reward gave {result} for one pair of goals, and not a finite number"
            )
        return reward


def _copied(value: Any) -> Any:
    """Copies dicts and arrays, which an env may reuse, and nothing else that an info may hold."""
    if isinstance(value, (np.ndarray, list)):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _copied(inner) for key, inner in value.items()}
    return value
