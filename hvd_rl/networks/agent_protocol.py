"""What can be asked of the agent that a network belongs to.

Agents are built on networks, so this package cannot import `agents.agent.Agent`, which documents each member.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

    from hvd_rl.cluster.collectives import Ranks
    from hvd_rl.config.agent_settings import AgentSettings
    from hvd_rl.config.settings import Config
    from hvd_rl.networks.network import Network
    from hvd_rl.networks.outputs import ActingKey, Decision, Values
    from hvd_rl.networks.random_key import Key
    from hvd_rl.networks.weights import Weights
    from hvd_rl.replay.buffer import ReplayBuffer
    from hvd_rl.replay.sampler import Sampler
    from hvd_rl.replay.value_offset import Shrinking
    from hvd_rl.specs.rows import Column
    from hvd_rl.specs.spaces import ActionSpec


class NetworkAgent(Protocol):
    """The type of `Network.agent`."""

    settings: AgentSettings
    sampler: type[Sampler]
    has_target: bool
    epsilon_greedy: bool
    learns_in_return_deviations: bool
    offset_shrinking: Shrinking
    cuts_returns: bool
    max_kl: float | None
    columns: Mapping[str, Column]
    state_size: int
    future_steps: int
    needs_next_action: bool
    round_metrics: Mapping[str, float]

    def shared_layers(self, torso: str, hidden: int) -> int: ...

    def heads_apart(self, images: bool) -> Sequence[str]: ...

    def grid_heads(
        self, grid: tuple[int, int, int], widths: list[int], action: ActionSpec
    ) -> dict[str, Any]: ...

    def defines(self, method: str) -> bool: ...

    def q_values(self, network: Network, features: tf.Tensor, key: Key | None) -> tf.Tensor | Values: ...

    def fit_to_data(self, networks: Sequence[Network], buffer: ReplayBuffer, ranks: Ranks) -> None: ...

    def rescale_values(self, network: Network, factor: float) -> None: ...

    def warm_start(self, network: Network, weights: Weights, place: str) -> None: ...

    def act(
        self, network: Network, observation: Any, mask: tf.Tensor, state: tf.Tensor, key: ActingKey | None
    ) -> Decision: ...

    @property
    def can_sample(self) -> bool: ...

    def epsilon(self, config: Config, steps: np.ndarray) -> np.ndarray: ...


def named_batch(agent: NetworkAgent, columns: Mapping[str, Any]) -> Any:
    """Returns the named tuple that the agent's losses get: its sampler's fields, and then any further columns."""
    sampler_fields = agent.sampler.batch._fields
    further_columns = sorted(columns.keys() - {*sampler_fields, "weight"})
    names = [*sampler_fields, *further_columns]
    return collections.namedtuple("Batch", names)(*[columns[name] for name in names])
