"""Works out what the wrappers around a user's env mean for its time limit, its reported return and the policy."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from hvd_rl.envs.info_metrics import look_up
from hvd_rl.envs.vectors import VectorAsSingleEnv, is_from

Layer = gym.Env | VectorEnv  # a wrapper, or the env itself

_EPISODE_RECORDERS = ("RecordEpisodeStatistics", "Monitor")  # Gymnasium's and Stable-Baselines3's
_REWARD_CLIPPERS = ("ClipReward", "ClipRewardEnv")  # likewise
_NAMES_REWARDS = re.compile("reward|return|^re[tw]_", re.IGNORECASE)


def layers(env: Layer) -> list[Layer]:
    """Returns the wrappers, outermost first, and then the env itself."""
    if isinstance(env, VectorAsSingleEnv):
        return layers(env.vector)
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [env, *layers(env.env)]
    return [env]


def is_wrapper(layer: Layer) -> bool:
    return isinstance(layer, gym.Wrapper | VectorWrapper)


def methods_of(env: Layer) -> dict[str, Callable[..., Any]]:
    """Returns the methods of the env and its wrappers, by name."""
    methods: dict[str, Callable[..., Any]] = {}
    for layer in layers(env):
        methods.update(inspect.getmembers(type(layer), inspect.isfunction))
    return methods


def lift_time_limits(env: Layer) -> None:
    """Disables every TimeLimit wrapper, so that `env.max_episode_steps` can take their place.

    They are not simply set to it, because beneath a frame skip they count other steps. Gymnasium has no public way
    to change a limit.
    """
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer._max_episode_steps = sys.maxsize
        elif isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            layer.set_attr("_max_episode_steps", sys.maxsize)


class RewardRecorder:
    """Stands in for one layer's `step`, and records its rewards before the wrappers above it change them.

    It is no wrapper itself, because one more would hide that layer's attributes from the wrapper above it.
    With `info_key`, the rewards are those that the info has under that key.
    """

    def __init__(self, step: Callable[[Any], Any], info_key: str | None = None) -> None:
        self._step = step
        self._info_key = info_key
        self.total = 0.0  # NaN unless each reward is a single number
        self.last_reward = np.zeros(0)

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        try:
            reward = result[4][self._info_key] if self._info_key else result[1]
            self.last_reward = np.array(reward)  # a copy, since a wrapper may scale a vector env's in place
            self.total += float(self.last_reward.item())
        except (TypeError, ValueError):
            self.total = math.nan
        return result


def attach_reward_recorder(env: Layer) -> RewardRecorder | None:
    """Attaches a recorder where returns should be counted. Returns None if the env's outermost rewards will do.

    That place is just inside the user's outermost episode recorder, but beneath every running reward normaliser.
    Without such a recorder it is beneath clipping too, which is an aid to learning and no part of a task.
    """
    stack = layers(env)
    innermost: Any = stack[-1]
    if _is_clipping_pool(innermost):
        innermost.step = RewardRecorder(innermost.step, info_key="reward")  # the game's own points
        return innermost.step
    wrappers = stack[:-1]
    depths = [depth for depth, wrapper in enumerate(wrappers) if normalises_rewards(wrapper)]
    recorder_depths = [depth for depth, wrapper in enumerate(wrappers) if _records_episodes(wrapper)]
    if recorder_depths and recorder_depths[0] > 0:
        depths.append(recorder_depths[0])
    if not recorder_depths:
        depths += [depth for depth, wrapper in enumerate(wrappers) if _clips_rewards(wrapper)]
    if not depths:
        return None
    deepest: Any = wrappers[max(depths)]
    recorder = RewardRecorder(deepest.env.step)
    deepest.env.step = recorder
    return recorder


def trusts_stated_returns(env: Layer) -> bool:
    """Returns whether a return that the info states is the score. Beneath these layers we count for ourselves."""
    *wrappers, innermost = layers(env)
    return not (
        _has_episode_recorder(env) or _is_clipping_pool(innermost) or any(map(normalises_rewards, wrappers))
    )


def _is_clipping_pool(innermost: Any) -> bool:
    return is_from("envpool", innermost) and bool(innermost.config.get("reward_clip"))


def _has_episode_recorder(env: Layer) -> bool:
    return any(map(_records_episodes, layers(env)))


def changed_reward_warnings(env: Layer) -> Iterator[str]:
    """Yields a warning for each wrapper whose changed rewards are the ones that are reported."""
    if _has_episode_recorder(env):
        return
    for layer in layers(env):
        changes_rewards = isinstance(layer, gym.RewardWrapper | VectorRewardWrapper)
        is_counted_beneath = any(
            normalises_rewards(each) or _clips_rewards(each) for each in layers(layer)[:-1]
        )
        if changes_rewards and not is_counted_beneath:
            yield (
                f"Reported returns are sums of the rewards that {type(layer).__name__} has changed. Returns are "
                "counted where a RecordEpisodeStatistics wrapper is: put one inside it for the env's own, or "
                "outside to keep these."
            )


def stated_total(last_info: object, key: str) -> float | None:
    """Returns the return ("r") or the length ("l") that an episode's last info states, as episode recorders do."""
    try:
        total = float(np.asarray(look_up(last_info, f"episode/{key}")).item())
    except (TypeError, ValueError):
        return None
    return total if math.isfinite(total) else None


def _records_episodes(layer: Layer) -> bool:
    return any(base.__name__ in _EPISODE_RECORDERS for base in type(layer).__mro__)


def _clips_rewards(layer: Layer) -> bool:
    return any(base.__name__ in _REWARD_CLIPPERS for base in type(layer).__mro__)


def normalises_rewards(layer: Layer) -> bool:
    """Returns whether the layer holds a mean, a spread and a count of rewards, as every library's normaliser does."""
    attributes = vars(layer)
    if not attributes.get("_update_running_mean", True):  # Gymnasium's normalisers can be frozen
        return False
    if is_wrapper(layer):
        candidates = {name: value for name, value in attributes.items() if name != "env"}
        candidates[type(layer).__name__] = layer  # it may keep the statistics itself
    else:  # a simulator has many other uses for a mean
        candidates = {name: value for name, value in attributes.items() if name.endswith("rms")}
    return any(
        _holds_running_statistics(candidate)
        and (isinstance(layer, gym.RewardWrapper) or _NAMES_REWARDS.search(name))
        for name, candidate in candidates.items()
    )


def _holds_running_statistics(candidate: object) -> bool:
    """Returns whether the object has attributes for a mean, a spread and a count, such as `running_mean`."""
    last_words = {str(name).lower().rpartition("_")[2] for name in getattr(candidate, "__dict__", ())}
    has_spread = not last_words.isdisjoint({"var", "variance", "std", "m2"})
    has_count = not last_words.isdisjoint({"count", "n"})
    return "mean" in last_words and has_spread and has_count
