"""Works out what the wrappers around a user's env mean for its time limit, its reported return and the policy."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper

from hvd_rl.envs.info_metrics import look_up
from hvd_rl.envs.vectors import VectorAsSingleEnv

Layer = gym.Env | VectorEnv  # a wrapper, or the env itself

_EPISODE_RECORDERS = ("RecordEpisodeStatistics", "Monitor")  # Gymnasium's and Stable-Baselines3's
_NAMES_REWARDS = re.compile("reward|return|^re[tw]_", re.IGNORECASE)


def layers(env: Layer) -> list[Layer]:
    """Returns the wrappers, outermost first, and then the env itself."""
    if isinstance(env, VectorAsSingleEnv):
        return layers(env.vector)
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [env, *layers(env.env)]
    return [env]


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
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step = step
        self.total = 0.0  # NaN unless each reward is a single number
        self.last_reward = np.zeros(0)

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        try:
            self.last_reward = np.array(
                result[1]
            )  # a copy, since a wrapper may scale a vector env's in place
            self.total += float(self.last_reward.item())
        except (TypeError, ValueError):
            self.total = math.nan
        return result


def attach_reward_recorder(env: Layer) -> RewardRecorder | None:
    """Attaches a recorder where returns should be counted. Returns None if the env's outermost rewards will do.

    That place is just inside the user's outermost episode recorder, but beneath every running reward normaliser.
    """
    stack = layers(env)
    wrappers = stack[:-1]
    depths = [depth for depth, wrapper in enumerate(wrappers) if _normalises(wrapper) == "rewards"]
    recorder_depths = [depth for depth, wrapper in enumerate(wrappers) if _records_episodes(wrapper)]
    if recorder_depths and recorder_depths[0] > 0:
        depths.append(recorder_depths[0])
    if not depths:
        return None
    deepest: Any = wrappers[max(depths)]
    recorder = RewardRecorder(deepest.env.step)
    deepest.env.step = recorder
    return recorder


def wrapper_warnings(env: Layer) -> Iterator[str]:
    """Yields a warning for each layer that keeps running statistics, or silently changes the reported returns."""
    stack = layers(env)
    has_episode_recorder = any(map(_records_episodes, stack))
    for layer in stack:
        name = type(layer).__name__
        normalised = _normalises(layer)
        changes_rewards = isinstance(layer, gym.RewardWrapper | VectorRewardWrapper)
        if normalised == "observations":
            yield (
                f"{name} keeps running statistics of the observations, which are not saved with the policy: "
                "evaluation, a resumed run and an export all see other values than training did. Remove it, and "
                "set agent.standardize=true, which keeps the statistics inside the model."
            )
        elif normalised == "rewards":
            is_the_env_itself = layer is stack[-1]
            returns = "are of the scaled rewards too" if is_the_env_itself else "are counted before it"
            yield (
                f"{name} scales rewards by running statistics, which are not saved: each env has its own, and a "
                f"resumed run starts them afresh. Reported returns {returns}. A constant scale has no such fault."
            )
        elif changes_rewards and not has_episode_recorder and not _wraps_reward_normaliser(layer):
            yield (
                f"Reported returns are sums of the rewards that {name} has changed. Returns are counted where a "
                "RecordEpisodeStatistics wrapper is: put one inside it for the env's own, or outside to keep these."
            )


def stated_return_warning(last_info: object, *counted_returns: float) -> str | None:
    """Returns a warning if an episode's last info states a return that is none of those that we counted."""
    try:
        stated_return = float(np.asarray(look_up(last_info, "episode/r")).item())
    except (TypeError, ValueError):
        return None
    if any(math.isclose(stated_return, counted, rel_tol=1e-3, abs_tol=1e-3) for counted in counted_returns):
        return None
    return (
        'The env states a return in info["episode"]["r"] that is not the sum of the episode\'s rewards, which is '
        "what is reported. To log the env's own too, set env.info_metrics=[episode/r]."
    )


def _records_episodes(layer: Layer) -> bool:
    return any(base.__name__ in _EPISODE_RECORDERS for base in type(layer).__mro__)


def _wraps_reward_normaliser(layer: Layer) -> bool:
    inner_wrappers = layers(layer)[1:-1]
    return any(_normalises(wrapper) == "rewards" for wrapper in inner_wrappers)


def _normalises(layer: Layer) -> Literal["rewards", "observations"] | None:
    """Returns what the layer normalises by running statistics, if anything.

    Each library has its own class for those, so they are recognised by their attributes.
    """
    attributes = vars(layer)
    if not attributes.get("_update_running_mean", True):  # Gymnasium's normalisers can be frozen
        return None
    if isinstance(layer, gym.Wrapper | VectorWrapper):
        candidates = {name: value for name, value in attributes.items() if name != "env"}
        candidates[type(layer).__name__] = layer  # it may keep the statistics itself
    else:  # a simulator has many other uses for a mean
        candidates = {name: value for name, value in attributes.items() if name.endswith("rms")}
    for name, candidate in candidates.items():
        if _holds_running_statistics(candidate):
            is_of_rewards = isinstance(layer, gym.RewardWrapper) or _NAMES_REWARDS.search(name)
            return "rewards" if is_of_rewards else "observations"
    return None


def _holds_running_statistics(candidate: object) -> bool:
    """Returns whether the object has attributes for a mean, a spread and a count, such as `running_mean`."""
    last_words = {str(name).lower().rpartition("_")[2] for name in getattr(candidate, "__dict__", ())}
    has_spread = not last_words.isdisjoint({"var", "variance", "std", "m2"})
    has_count = not last_words.isdisjoint({"count", "n"})
    return "mean" in last_words and has_spread and has_count
