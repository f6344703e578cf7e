"""Narrows the input statistics to the states that the policy keeps to, without changing what the network computes.

Random actions may spread a stock over months of demand, where a good policy holds it within a day. On the warm-up's
scale, all states that matter then look alike, and gradient steps hardly tell them apart. The first dense layer makes up
for each change of scale, as Pop-Art's last layer does (van Hasselt et al., 2016).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd_rl.networks.layers import MAX_DEVIATIONS, Standardize, is_wide
from hvd_rl.networks.network import Network
from hvd_rl.replay.moments import Moments

_WINDOW_ROWS = 2000
_WINDOW_EPISODES_PER_PLAYER = 2  # so that a window has all stages of an episode
_EARLIER_WINDOWS_WEIGHT = 0.25
_TOLERANCE = 2.0  # a scale stays until it is this far off
_MOST_NARROWING = 16.0


def can_be_narrowed(network: Network) -> bool:
    """Older states in the replay buffer become large inputs, which only LayerNorm keeps in bounds."""
    is_plain_mlp = network.name == "mlp" and not network.task.observation.features
    return is_plain_mlp and network.settings.layer_norm and network.first_dense is not None


class Narrowing:
    """Follows one field's recent values. `wide` are always the statistics that the field would have without it."""

    def __init__(self, player_count: int) -> None:
        """A player is one of the job's envs, or where those are games, one of their seats."""
        self.narrow: Moments | None = None  # what the weights hold, if it is not `wide`
        self._player_count = player_count
        self._recent = Moments()  # of the finished windows, in which the earlier ones fade
        self._window = Moments()
        self._window_episodes = 0

    def observe(self, new: Moments, episodes: int, wide: Moments) -> Moments | None:
        """Takes in a round, in which this many episodes began. Returns `narrow` if that has changed."""
        self._window = self._window.merged(new)
        self._window_episodes += episodes
        has_episodes = self._window_episodes >= _WINDOW_EPISODES_PER_PLAYER * self._player_count
        if np.max(self._window.size) < _WINDOW_ROWS or not has_episodes:
            return None
        earlier = self._recent if np.any(self._recent.size) else wide
        earlier = _with_size(earlier, _EARLIER_WINDOWS_WEIGHT)
        self._recent = earlier.merged(_with_size(self._window, 1 - _EARLIER_WINDOWS_WEIGHT))
        self._window = Moments()
        self._window_episodes = 0

        wanted = self._wanted(wide)
        present = self.narrow or wide
        reach = np.hypot(wanted.deviation, wanted.mean - present.mean)
        is_too_wide = present.deviation > wanted.deviation * _TOLERANCE
        is_too_narrow = present.deviation * _TOLERANCE < reach
        is_off = is_too_wide | is_too_narrow
        if not np.any(is_off):
            return None
        self.narrow = wanted.where(is_off, present)
        return self.narrow

    def _wanted(self, wide: Moments) -> Moments:
        deviation = np.maximum(self._recent.deviation, wide.deviation / _MOST_NARROWING)
        return Moments(1, self._recent.mean, deviation**2).where(deviation < wide.deviation, wide)

    def state_dict(self) -> dict[str, Any]:
        return {
            "narrow": self.narrow.to_json() if self.narrow else None,
            "recent": self._recent.to_json(),
            "window": self._window.to_json(),
            "window_episodes": self._window_episodes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.narrow = Moments.from_json(state["narrow"]) if state["narrow"] else None
        self._recent = Moments.from_json(state["recent"])
        self._window = Moments.from_json(state["window"])
        self._window_episodes = state["window_episodes"]


def _with_size(moments: Moments, size: float) -> Moments:
    return Moments(size, moments.mean, size * moments.deviation**2)


def set_narrow_statistics(layer: Standardize, narrow: Moments, wide: Moments) -> None:
    """Clips no value that the wide statistics would have let through."""
    layer.set_statistics(narrow.mean, narrow.deviation)
    reach = np.abs(wide.mean - narrow.mean) + MAX_DEVIATIONS * wide.deviation
    limits = reach / np.where(narrow.deviation > 0, narrow.deviation, np.inf)
    layer.limit.assign(np.float32(np.max(limits, initial=MAX_DEVIATIONS)))


def narrow_keeping_outputs(networks: Sequence[Network], name: str, narrow: Moments, wide: Moments) -> None:
    """Gives the field of this name the `narrow` statistics, and changes the first dense layer to match."""
    for network in networks:
        layer = next(layer for layer in network.standardizers if layer.field.name == name)
        old_mean, old_scale = _mean_and_scale(layer)
        set_narrow_statistics(layer, narrow, wide)
        new_mean, new_scale = _mean_and_scale(layer)

        dense = network.first_dense
        assert dense is not None
        start = _first_input(network, name)
        inputs = slice(start, start + len(new_mean))
        kernel = dense.kernel.numpy()
        dense.bias.assign_add((((new_mean - old_mean) * old_scale) @ kernel[inputs]).astype(np.float32))
        kernel[inputs] *= (old_scale / new_scale)[:, None]
        dense.kernel.assign(kernel)


def _mean_and_scale(layer: Standardize) -> tuple[np.ndarray, np.ndarray]:
    mean = layer.shift.numpy().astype(np.float64)
    if layer.remainder is not None and is_wide(layer.field):
        mean += layer.remainder.numpy()
    return mean.ravel(), layer.scale.numpy().ravel()


def _first_input(network: Network, name: str) -> int:
    """Returns where a field begins among the inputs of the first dense layer, which has all fields side by side."""
    fields = network.task.observation.fields
    before = fields[: [field.name for field in fields].index(name)]
    return network.frame_stack * sum(sum(field.counts) or math.prod(field.shape) for field in before)
