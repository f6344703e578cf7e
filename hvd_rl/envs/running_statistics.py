"""Finds wrappers that scale observations or rewards by statistics which they gather as they go.

Such statistics are in no checkpoint and in no saved policy, so each new env starts them afresh. Every library has its
own class for them. Names therefore only make a wrapper a suspect, and what it does in a short trial decides.
"""

import inspect
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from hvd_rl.envs.objections import Objection
from hvd_rl.envs.wrappers import Layer, is_wrapper, layers, normalises_rewards

_SPREADS = frozenset(["var", "variance", "std", "stddev", "sigma", "m2", "sumsq", "sq", "scale", "scaler"])
_CENTRES = frozenset(["mean", "mu", "avg", "average", "ema"])
_EXTREMES = frozenset(["min", "max", "lo", "hi", "low", "high", "lowest", "highest"])
_STATISTICS = _SPREADS | _CENTRES | _EXTREMES
_GYMNASIUM_NORMALISERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


def known_normalisers(env: Layer) -> Iterator[Objection]:
    """Yields an objection to each of Gymnasium's own normalisers that is not frozen. These need no trial."""
    stack = layers(env)
    for layer in _with_inner_layers(stack):
        if vars(layer).get("_update_running_mean"):
            yield _objection(layer, stack, of_rewards=normalises_rewards(layer))
    innermost = stack[-1]
    if isinstance(innermost, AsyncVectorEnv):  # whose envs are in other processes
        for attribute, name in _GYMNASIUM_NORMALISERS.items():
            has_one = all(innermost.call("has_wrapper_attr", attribute))
            if has_one and any(innermost.call("_update_running_mean")):
                yield Objection(_advice(name, of_rewards=attribute == "return_rms"))


def suspects(env: Layer) -> list["Suspect"]:
    """Begins to watch each other layer that holds numbers which are named like statistics."""
    stack = layers(env)
    return [
        Suspect(layer, stack)
        for layer in _with_inner_layers(stack)
        if "_update_running_mean" not in vars(layer) and _statistics_of(layer)
    ]


class _Outputs(NamedTuple):
    """What a call of `step` returned, as bytes."""

    observation: bytes
    reward: bytes

    @classmethod
    def of(cls, result: Any) -> "_Outputs":
        return cls(pickle.dumps(result[0]), np.asarray(result[1], float).tobytes())


class Suspect:
    """Watches one layer during a trial of several plays, whose first and last have the same seed and actions."""

    def __init__(self, layer: Any, stack: list[Layer]) -> None:
        self._layer = layer
        self._stack = stack
        self._at_starts: list[dict[str, bytes]] = []  # the statistics after each play's reset
        self._plays: list[list[_Outputs]] = []
        self._changes_in_steps = False
        # Of the env itself, we cannot see what it would have given.
        self._alters_observations = self._alters_rewards = not is_wrapper(layer)
        self._inner_outputs: _Outputs | None = None
        self._step = layer.step
        layer.step = self._watched_step
        if is_wrapper(layer):
            self._inner_step = layer.env.step
            layer.env.step = self._watched_inner_step

    def _watched_inner_step(self, action: Any) -> Any:
        result = self._inner_step(action)
        self._inner_outputs = _Outputs.of(result)
        return result

    def _watched_step(self, action: Any) -> Any:
        before = _statistics_of(self._layer)
        result = self._step(action)
        self._changes_in_steps |= before != _statistics_of(self._layer)
        outputs = _Outputs.of(result)
        if self._plays:
            self._plays[-1].append(outputs)
        if inner := self._inner_outputs:
            self._alters_observations |= inner.observation != outputs.observation
            self._alters_rewards |= inner.reward != outputs.reward
        return result

    def begin_play(self) -> None:
        """Is called after the play's reset."""
        self._at_starts.append(_statistics_of(self._layer))
        self._plays.append([])

    def conclude(self) -> Objection | None:
        """Stops watching, and returns an objection if earlier episodes change what the layer gives.

        Suspects have to conclude in the reverse of the order in which they began.
        """
        self._layer.step = self._step
        if is_wrapper(self._layer):
            self._layer.env.step = self._inner_step
        if not self._changes_in_steps or self._at_starts[0] == self._at_starts[-1]:
            return None  # they are constants, or each episode has its own
        pairs = list(zip(self._plays[0], self._plays[-1], strict=False))
        if self._alters_observations and any(first.observation != last.observation for first, last in pairs):
            return _objection(self._layer, self._stack, of_rewards=False)
        rewards_differ = self._alters_rewards and any(first.reward != last.reward for first, last in pairs)
        if rewards_differ or normalises_rewards(self._layer):  # a short trial may see no reward
            return _objection(self._layer, self._stack, of_rewards=True)
        return None


def _with_inner_layers(stack: list[Layer]) -> list[Layer]:
    """Returns the layers, and those of a SyncVectorEnv's first env."""
    innermost = stack[-1]
    return stack + layers(innermost.envs[0]) if isinstance(innermost, SyncVectorEnv) else stack


def _statistics_of(layer: Layer) -> dict[str, bytes]:
    """Returns the numbers with a statistic's name that the layer holds, itself or in one of its attributes."""
    statistics = {}
    for holder_name, holder in _holders(layer).items():
        attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for name, value in attributes.items():
            is_named_so = not _STATISTICS.isdisjoint(str(name).lower().split("_"))
            if is_named_so and isinstance(value, int | float | np.number | np.ndarray):
                statistics[f"{holder_name}.{name}"] = np.asarray(value).tobytes()
    return statistics


def _holders(layer: Layer) -> dict[str, Any]:
    """Returns, by name, the objects in which the layer may keep statistics."""
    attributes = vars(layer)
    if not is_wrapper(layer):  # a simulator has many other uses for a mean
        return {name: value for name, value in attributes.items() if name.endswith("rms")}
    if not type(layer).__module__.startswith(("gymnasium.", "hvd_rl.")):
        return {name: value for name, value in attributes.items() if name != "env"} | {"": layer}
    function = attributes.get("func")  # the user's, in TransformObservation and its like
    if inspect.isfunction(function) and not function.__module__.startswith("gymnasium."):
        enclosed = dict(inspect.getclosurevars(function).nonlocals)
        return enclosed | {"": enclosed}
    return {"func": getattr(function, "__self__", function)}


def _objection(layer: Layer, stack: list[Layer], *, of_rewards: bool) -> Objection:
    """A rollout is learned from at once, so it does no harm that the rewards' scale drifts, if scores do not."""
    is_counted_beneath = (
        of_rewards and normalises_rewards(layer) and any(layer is each for each in stack[:-1])
    )
    return Objection(
        _advice(type(layer).__name__, of_rewards=of_rewards), only_with_replay=is_counted_beneath
    )


def _advice(name: str, *, of_rewards: bool) -> str:
    if of_rewards:
        return (
            f"{name} scales rewards by running statistics, which differ from env to env and start afresh in a "
            "resumed run, so equal rewards are learned from as different ones. Take that scaling out, and set "
            "agent.normalize_rewards=true, as the presets for an env of your own do."
        )
    return (
        f"{name} scales observations by running statistics, which are not saved, so the policy would be of no use "
        "outside this job. Take that scaling out, and set agent.standardize=true, as the presets for an env of "
        "your own do: it keeps the statistics inside the model."
    )
