"""The job's statistics of the observations that a network standardises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.layers import MAX_DEVIATIONS, is_picture, is_wide, varies
from hvd_rl.networks.narrowing import (
    Narrowing,
    can_be_narrowed,
    narrow_keeping_outputs,
    set_narrow_statistics,
)
from hvd_rl.networks.network import Network
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import Rows

_BLOCK_BYTES = 16 << 20
_MAX_CLIPPED_SHARE = 0.05  # of the values of one element in a round
_APPLIED = "applied: "
_NARROWING = "narrowing: "


class ObservationStatistics:
    """The running mean and deviation of each standardised field. They are equal on all ranks."""

    def __init__(self, network: Network, ranks: Ranks, env_count: int) -> None:
        self._ranks = ranks
        self._fields = {layer.field.name: layer.field for layer in network.standardizers}
        self._moments = {name: Moments() for name in self._fields}
        self._applied = dict(self._moments)  # what the weights hold, unless a `Narrowing` has other ones
        self._narrowings: dict[str, Narrowing] = {}
        if can_be_narrowed(network):
            player_count = env_count * (len(network.task.seats) or 1)
            self._narrowings = {name: Narrowing(player_count) for name in self._fields}

    @property
    def has_seen_any(self) -> bool:
        return any(np.any(moments.size) for moments in self._applied.values())

    def observe(self, rows: Rows, chosen: np.ndarray | None = None) -> None:
        """Takes in the rows with the `chosen` indices, by default all. All ranks call this together."""
        for name, earlier in self._moments.items():
            column = rows.get(name, np.zeros(0))
            indices = np.arange(len(column)) if chosen is None else chosen
            self._moments[name] = earlier.merged(_moments_of(column, indices).over_ranks(self._ranks))

    def apply(self, *networks: Network) -> None:
        """Writes the statistics into the networks' weights, for each field that has been seen."""
        self._applied = dict(self._moments)
        self._write(networks)

    def follow(self, rows: Rows, *networks: Network) -> None:
        """Takes in the rows, and applies the statistics of only those elements that have outgrown the weights'.

        Values that are learned from a replay buffer need a steady scale. But a policy that has improved may reach
        states far from those of the warm-up, which clipping would make all alike. Or it may keep to a small part of
        them; see `narrowing.py`. All ranks call this together.
        """
        episodes = int(np.count_nonzero(rows["depth"] == 0)) if rows else 0
        for name, field in self._fields.items():
            if not is_picture(field):
                self._follow(name, rows.get(name, np.zeros((0, *field.shape))), episodes, networks)

    def _follow(self, name: str, column: np.ndarray, episodes: int, networks: Sequence[Network]) -> None:
        in_float64 = is_wide(self._fields[name])
        applied = self._applied[name]
        narrowing = self._narrowings.get(name)
        is_clipped = np.abs(column - applied.mean) > MAX_DEVIATIONS * applied.deviation
        report = [_moments_of(column, np.arange(len(column))).to_json(), Moments.of(is_clipped).to_json()]
        *parts, episodes_by_rank = zip(*self._ranks.gather([*report, episodes]), strict=True)
        new, clipped = map(Moments.of_parts, parts)
        self._moments[name] = moments = self._moments[name].merged(new)
        was_constant = ~varies(applied.mean, applied.deviation, in_float64=in_float64)
        has_outgrown = varies(moments.mean, moments.deviation, in_float64=in_float64) & (
            was_constant | (clipped.mean > _MAX_CLIPPED_SHARE)
        )
        if np.any(has_outgrown):
            self._applied[name] = applied = moments.where(has_outgrown, applied)
            if narrowing and narrowing.narrow:
                narrowing.narrow = moments.where(has_outgrown, narrowing.narrow)
            self._write(networks)
        if narrowing and (narrow := narrowing.observe(new, sum(episodes_by_rank), applied)):
            narrow_keeping_outputs(networks, name, narrow, applied)

    def _write(self, networks: Sequence[Network]) -> None:
        for network in networks:
            for layer in network.standardizers:
                moments = self._applied[layer.field.name]
                narrowing = self._narrowings.get(layer.field.name)
                if narrowing and narrowing.narrow:
                    set_narrow_statistics(layer, narrowing.narrow, moments)
                elif np.any(moments.size):
                    layer.set_statistics(moments.mean, moments.deviation)

    def state_dict(self) -> dict[str, Any]:
        """Returns each field's moments under its name, and those that the weights hold, where they are other ones."""
        state: dict[str, Any] = {name: moments.to_json() for name, moments in self._moments.items()}
        for name, applied in self._applied.items():
            if applied is not self._moments[name]:
                state[_APPLIED + name] = applied.to_json()
        return state | {_NARROWING + name: each.state_dict() for name, each in self._narrowings.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._fields:
            self._moments[name] = self._applied[name] = Moments.from_json(state[name])
            if _APPLIED + name in state:
                self._applied[name] = Moments.from_json(state[_APPLIED + name])
            if _NARROWING + name in state:
                self._narrowings[name].load_state_dict(state[_NARROWING + name])


def _moments_of(column: np.ndarray, indices: np.ndarray) -> Moments:
    """Returns the moments of these rows. It works in blocks, since it needs a float64 copy of each."""
    row_bytes = max(column[:1].nbytes, 1)
    block_rows = max(1, _BLOCK_BYTES // row_bytes)
    moments = Moments()
    for start in range(0, len(indices), block_rows):
        block = column[indices[start : start + block_rows]].astype(np.float64)
        moments = moments.merged(Moments.of_present(block))
    return moments
