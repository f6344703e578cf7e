"""What the wrappers around a user's env mean for its time limit, its reported return and the saved policy."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorRewardWrapper, VectorWrapper

from hvd_rl.envs.info_metrics import look_up
from hvd_rl.envs.vectors import OneOfVector

_RECORDERS = ("RecordEpisodeStatistics", "Monitor")  # Gymnasium's and Stable-Baselines3's


def layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the env itself."""
    if isinstance(env, OneOfVector):
        return layers(env.vector)
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper | VectorWrapper) else [env]


def methods_of(env: Any) -> dict[str, Any]:
    """Of the env and its wrappers, by name."""
    return dict(pair for layer in layers(env) for pair in inspect.getmembers(type(layer), inspect.isfunction))


def lift_time_limits(env: Any) -> None:
    """For a limit in their place. They may count other steps, beneath a frame skip, so they are not just set."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.TimeLimit):
            layer._max_episode_steps = sys.maxsize
        elif isinstance(layer, SyncVectorEnv | AsyncVectorEnv):
            layer.set_attr("_max_episode_steps", sys.maxsize)


class RewardTally:
    """Stands in for a layer's `step`, and sums its rewards. The total is NaN if they are no numbers.

    One more wrapper would hide that layer's attributes from the wrapper above it.
    """

    def __init__(self, step: Callable[[Any], Any]) -> None:
        self._step, self.total = step, 0.0
        self.last: Any = None

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        try:
            self.last = np.array(result[1])  # a wrapper above may scale a vector env's in place
            self.total += float(self.last.item())
        except (TypeError, ValueError):
            self.total = math.nan
        return result


def tally_rewards(env: Any) -> RewardTally | None:
    """Counts where the user records episodes, but beneath any running normalisation. None if that is the top."""
    wrappers = layers(env)[:-1]
    recorders = [at for at, layer in enumerate(wrappers) if _records(layer)]
    scalers = [at for at, layer in enumerate(wrappers) if _running_statistics(layer) == "rewards"]
    if not (places := scalers + [at for at in recorders[:1] if at > 0]):
        return None
    inner = wrappers[max(places)].env
    inner.step = tally = RewardTally(inner.step)
    return tally


def wrapper_warnings(env: Any) -> Iterator[str]:
    stack = layers(env)
    recorded = any(map(_records, stack))
    for layer in stack:
        name, kind = type(layer).__name__, _running_statistics(layer)
        if kind == "observations":
            yield (
                f"{name} keeps running statistics of the observations, which are not saved with the policy: "
                "evaluation, a resumed run and an export all see other values than training did. Remove it, and "
                "set agent.standardize=true, which keeps the statistics inside the model."
            )
        elif kind == "rewards":
            returns = "are of the scaled rewards too" if layer is stack[-1] else "are counted before it"
            yield (
                f"{name} scales rewards by running statistics, which are not saved: each env has its own, and a "
                f"resumed run starts them afresh. Reported returns {returns}. A constant scale has no such fault."
            )
        elif (
            isinstance(layer, gym.RewardWrapper | VectorRewardWrapper)
            and not recorded
            and not _above_scaler(layer)
        ):
            yield (
                f"Reported returns are sums of the rewards that {name} has changed. Returns are counted where a "
                "RecordEpisodeStatistics wrapper is: put one inside it for the env's own, or outside to keep these."
            )


def other_return(info: Any, *counted: float) -> str | None:
    """A warning, if an episode's last info states a return that is none of those counted."""
    try:
        stated = float(np.asarray(look_up(info, "episode/r")).item())
    except (TypeError, ValueError):
        return None
    if any(math.isclose(stated, total, rel_tol=1e-3, abs_tol=1e-3) for total in counted):
        return None
    return (
        'The env states a return in info["episode"]["r"] that is not the sum of the episode\'s rewards, which is '
        "what is reported. To log the env's own too, set env.info_metrics=[episode/r]."
    )


def _records(layer: Any) -> bool:
    return any(kind.__name__ in _RECORDERS for kind in type(layer).__mro__)


def _above_scaler(layer: Any) -> bool:
    return any(_running_statistics(inner) == "rewards" for inner in layers(layer)[1:-1])


def _running_statistics(layer: Any) -> str | None:
    """What a layer normalises. Each library has a class of its own, and all keep a mean, a spread and a count."""
    parts = vars(layer)
    if not parts.get("_update_running_mean", True):
        return None
    if isinstance(layer, gym.Wrapper | VectorWrapper):
        parts = parts | {"env": None, type(layer).__name__: layer}
    else:  # a simulator has many uses for a mean
        parts = {name: part for name, part in parts.items() if name.endswith("rms")}
    for name, part in parts.items():
        kept = {str(key).lower().rpartition("_")[2] for key in getattr(part, "__dict__", ())}
        if "mean" in kept and kept & {"var", "variance", "std", "m2"} and kept & {"count", "n"}:
            of_rewards = isinstance(layer, gym.RewardWrapper) or re.search("(?i)reward|return|^re[tw]_", name)
            return "rewards" if of_rewards else "observations"
    return None
