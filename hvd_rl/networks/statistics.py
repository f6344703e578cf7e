"""The job's statistics of the observations that a network standardises."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.layers import MAX_DEVIATIONS, is_picture, is_wide, varies
from hvd_rl.networks.network import Network
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import Rows

_BLOCK_BYTES = 16 << 20
_MAX_CLIPPED_SHARE = 0.05  # of the values of one element in a round
_APPLIED = "applied: "


class ObservationStatistics:
    """The running mean and deviation of each standardised field. They are equal on all ranks."""

    def __init__(self, network: Network, ranks: Ranks) -> None:
        self._ranks = ranks
        self._fields = {layer.field.name: layer.field for layer in network.standardizers}
        self._moments = {name: Moments() for name in self._fields}
        self._applied = dict(self._moments)  # what the weights hold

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

    def follow_where_clipped(self, rows: Rows, *networks: Network) -> None:
        """Takes in the rows, and applies the statistics of only those elements that have outgrown the weights'.

        Values that are learned from a replay buffer need a steady scale. But a policy that has improved may reach
        states far from those of the warm-up, which clipping would make all alike. All ranks call this together.
        """
        applied_before = self._applied
        for name, field in self._fields.items():
            if not is_picture(field):
                self._follow(name, rows.get(name, np.zeros((0, *field.shape))))
        if self._applied is not applied_before:
            self._write(networks)

    def _follow(self, name: str, column: np.ndarray) -> None:
        in_float64 = is_wide(self._fields[name])
        applied = self._applied[name]
        is_clipped = np.abs(column - applied.mean) > MAX_DEVIATIONS * applied.deviation
        report = [_moments_of(column, np.arange(len(column))).to_json(), Moments.of(is_clipped).to_json()]
        new, clipped = map(Moments.of_parts, zip(*self._ranks.gather(report), strict=True))
        self._moments[name] = moments = self._moments[name].merged(new)
        was_constant = ~varies(applied.mean, applied.deviation, in_float64=in_float64)
        has_outgrown = varies(moments.mean, moments.deviation, in_float64=in_float64) & (
            was_constant | (clipped.mean > _MAX_CLIPPED_SHARE)
        )
        if np.any(has_outgrown):
            followed = (np.where(has_outgrown, now, then) for now, then in zip(moments, applied, strict=True))
            self._applied = self._applied | {name: Moments(*followed)}

    def _write(self, networks: Sequence[Network]) -> None:
        for network in networks:
            for layer in network.standardizers:
                moments = self._applied[layer.field.name]
                if np.any(moments.size):
                    layer.set_statistics(moments.mean, moments.deviation)

    def state_dict(self) -> dict[str, Any]:
        """Returns each field's moments under its name, and those that the weights hold, where they are other ones."""
        state = {name: moments.to_json() for name, moments in self._moments.items()}
        for name, applied in self._applied.items():
            if applied is not self._moments[name]:
                state[_APPLIED + name] = applied.to_json()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._fields:
            self._moments[name] = self._applied[name] = Moments.from_json(state[name])
            if _APPLIED + name in state:
                self._applied[name] = Moments.from_json(state[_APPLIED + name])


def _moments_of(column: np.ndarray, indices: np.ndarray) -> Moments:
    """Returns the moments of these rows. It works in blocks, since it needs a float64 copy of each."""
    row_bytes = max(column[:1].nbytes, 1)
    block_rows = max(1, _BLOCK_BYTES // row_bytes)
    moments = Moments()
    for start in range(0, len(indices), block_rows):
        block = column[indices[start : start + block_rows]].astype(np.float64)
        moments = moments.merged(Moments.of_present(block))
    return moments
