"""What a network computes, and what an agent decides from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hvd_rl.cluster.tensorflow_import import tf
from hvd_rl.networks.random_key import Key


class Values(NamedTuple):
    """A network's outputs. Those that its agent lacks are None."""

    q: tf.Tensor = None  # [batch, actions]: expected returns
    atoms: tf.Tensor = None  # [batch, actions, atoms]: logits, quantiles, or just q
    fractions: tf.Tensor = None  # [batch or 1, atoms]: where the quantiles lie
    policy: tf.Tensor = None  # [batch, width]: logits, or means and log deviations of continuous actions
    state_value: tf.Tensor = None  # [batch]
    features: tf.Tensor = None  # [batch, width]: what the heads start from
    extras: Mapping[str, tf.Tensor] | None = None  # the further outputs of a network of the user's
    support: tf.Tensor = None  # [atoms]: the returns that a categorical head's logits are of


@dataclass(frozen=True)
class Recalled:
    """Stands for an observation that a recurrent network has taken in: its cells' states, [batch, size].

    It is no tuple, so that a loss which takes it for the observation itself fails.
    """

    online: tf.Tensor
    target: tf.Tensor

    def __tf_flatten__(self) -> tuple[None, tuple[tf.Tensor, tf.Tensor]]:
        return None, (self.online, self.target)

    @classmethod
    def __tf_unflatten__(cls, _: None, parts: tuple[tf.Tensor, tf.Tensor]) -> Recalled:
        return cls(*parts)


class ActingKey(NamedTuple):
    """The randomness of one step of each env."""

    draws: tf.Tensor  # [envs, elements of an action], uniform
    noise: Key | None = None  # for noisy layers


class Decision(NamedTuple):
    """What an agent's `act` returns."""

    action: tf.Tensor
    values: Values
    columns: Mapping[str, tf.Tensor] = {}  # [envs, ...], stored with the step at float32's precision
    state: tf.Tensor = None  # float32 [envs, Network.state_size], handed to the env's next step
