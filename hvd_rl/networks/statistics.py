"""The job's statistics of the observations that a network standardises."""

from typing import Any

import numpy as np

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.networks.network import Network
from hvd_rl.replay.moments import Moments
from hvd_rl.specs.rows import Rows

_BLOCK_BYTES = 16 << 20


class ObservationStatistics:
    def __init__(self, network: Network, ranks: Ranks) -> None:
        self._ranks = ranks
        self._moments = {layer.field.name: Moments() for layer in network.standardizers}

    def observe(self, rows: Rows, chosen: np.ndarray | None = None) -> None:
        """Takes in the chosen rows, by default all, of every rank. A collective."""
        for name, earlier in self._moments.items():
            own, column = Moments(), rows.get(name, np.zeros(0))
            indices = np.arange(len(column)) if chosen is None else chosen
            block = max(1, _BLOCK_BYTES // max(column[:1].nbytes, 1))
            for start in range(0, len(indices), block):
                own = own.merged(
                    Moments.of_present(column[indices[start : start + block]].astype(np.float64))
                )
            self._moments[name] = earlier.merged(own.over_ranks(self._ranks))

    def apply(self, *networks: Network) -> None:
        for network in networks:
            for layer in network.standardizers:
                if np.any((moments := self._moments[layer.field.name]).size):
                    layer.set_statistics(moments.mean, moments.deviation)

    def state_dict(self) -> dict[str, Any]:
        return {name: moments.to_json() for name, moments in self._moments.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._moments = {name: Moments.from_json(moments) for name, moments in state.items()}
