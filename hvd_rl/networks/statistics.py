"""The job's statistics of the observations that a network standardises."""

from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.network import Network
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import Rows

_BLOCK_BYTES = 16 << 20


class ObservationStatistics:
    """The running mean and deviation of each standardised field. They are equal on all ranks."""

    def __init__(self, network: Network, ranks: Ranks) -> None:
        self._ranks = ranks
        self._moments = {layer.field.name: Moments() for layer in network.standardizers}

    def observe(self, rows: Rows, chosen: np.ndarray | None = None) -> None:
        """Takes in the rows with the `chosen` indices, by default all. All ranks call this together."""
        for name, earlier in self._moments.items():
            column = rows.get(name, np.zeros(0))
            indices = np.arange(len(column)) if chosen is None else chosen
            self._moments[name] = earlier.merged(_moments_of(column, indices).over_ranks(self._ranks))

    def apply(self, *networks: Network) -> None:
        """Writes the statistics into the networks' weights, for each field that has been seen."""
        for network in networks:
            for layer in network.standardizers:
                moments = self._moments[layer.field.name]
                if np.any(moments.size):
                    layer.set_statistics(moments.mean, moments.deviation)

    def state_dict(self) -> dict[str, Any]:
        return {name: moments.to_json() for name, moments in self._moments.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments = {name: Moments.from_json(moments) for name, moments in state.items()}


def _moments_of(column: np.ndarray, indices: np.ndarray) -> Moments:
    """Returns the moments of these rows. It works in blocks, since it needs a float64 copy of each."""
    row_bytes = max(column[:1].nbytes, 1)
    block_rows = max(1, _BLOCK_BYTES // row_bytes)
    moments = Moments()
    for start in range(0, len(indices), block_rows):
        block = column[indices[start : start + block_rows]].astype(np.float64)
        moments = moments.merged(Moments.of_present(block))
    return moments
