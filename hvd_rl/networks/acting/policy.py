"""Chooses actions for all the envs of a pool, in one compiled call."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from hvd_rl.actors.policy_inputs import Decisions, PolicyInputs
from hvd_rl.cluster.devices import Placement, acting_cpu
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.acting.propensities import propensity
from hvd_rl.networks.acting.quick_call import QuickCall
from hvd_rl.networks.compiling import suits_xla
from hvd_rl.networks.distributions import random_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import ActingKey
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import MEMORY


def acting_device(config: Config, placement: Placement, network_name: str) -> str:
    """Returns where actions are computed. A CPU answers for a small MLP sooner than a GPU can be asked."""
    wanted = config.actors.policy_device
    prefers_gpu = wanted == "gpu" or (wanted == "auto" and network_name != "mlp")
    return placement.device if prefers_gpu and placement.on_gpu else acting_cpu()


def samples_in_evaluation(config: Config, network: Network) -> bool:
    return config.evaluation.sample and network.agent.can_sample


class ActingPolicy:
    """An ActFunction. With `explore`, noisy layers are noisy and a stochastic policy is sampled."""

    def __init__(
        self,
        network: Network,
        device: str,
        *,
        explore: bool,
        seed: int,
        eager: bool = False,
        propensities: bool = False,
        stores: bool = False,
        like: "ActingPolicy | None" = None,
    ) -> None:
        """The network's weights have to be on `device`. Where it acts `like` another, it is not compiled again.

        If it `stores` its steps for training, a memory's states are among their columns.
        """
        self._network, self._explore, self._device, self._eager = network, explore, device, eager
        self._seed = int(seeds(seed, "acting noise")[0])
        self._propensities, self._like = propensities, like
        self._action_dtype = np.dtype(network.task.action.field.dtype)
        self._noisy = explore and getattr(network.settings, "noisy", False)
        self._stored = network.recurrent.size if stores and network.recurrent else 0
        self._layout: list[tuple[str, slice, tuple[int, ...]]] = []  # of the one tensor that a call returns
        self._call: Callable[..., np.ndarray] | None = None

    def __call__(
        self, latest: PolicyInputs, draws: np.ndarray, epsilon: np.ndarray, steps: np.ndarray
    ) -> Decisions:
        # A call costs more than a small network does, and most of that is per argument and per result.
        numbers = np.concatenate(
            [epsilon[:, None], draws, latest.state, latest.mask], axis=1, dtype=np.float32
        )
        inputs = numbers, *latest.frames, *[steps] * self._noisy
        self._call = self._call or (self._eagerly if self._eager else self._compiled(inputs))
        results = self._call(*inputs)
        parts = {name: results[:, place].reshape(shape) for name, place, shape in self._layout}
        if self._stored:
            parts[MEMORY] = parts["state"][:, : self._stored]
        return Decisions(
            parts.pop("action").astype(self._action_dtype), parts, parts.pop("state", latest.state)
        )

    def _eagerly(self, *arrays: np.ndarray) -> np.ndarray:
        with tf.device(self._device):
            return self._choose(*map(tf.constant, arrays)).numpy()

    def _compiled(self, arrays: tuple[np.ndarray, ...]) -> QuickCall:
        with tf.device(self._device):
            inputs = list(map(tf.constant, arrays))
            xla = suits_xla(self._network, self._device, self._choose, inputs)
            call = QuickCall(self._choose, inputs, xla=xla)
        earlier = self._like and self._like._call
        return earlier if isinstance(earlier, QuickCall) and call.computes_as(earlier) else call

    def _choose(self, numbers: tf.Tensor, *frames: tf.Tensor) -> tf.Tensor:
        network, task, noise = self._network, self._network.task, None
        rates, draws, state, mask = tf.split(numbers, [2, -1, network.state_size, task.action.count], axis=1)
        mask = mask > 0
        if self._noisy:
            frames, noise = frames[:-1], Key(tf.constant([self._seed, 0], tf.int64), _env_steps=frames[-1])
        # An env's own spec may differ from a dataset's in dtype, or by axes of length 1.
        frames = tuple(
            tf.reshape(tf.cast(leaf, field.dtype), [*leaf.shape[:2], *field.shape])
            for field, leaf in zip(task.observation.fields, frames, strict=True)
        )
        key = ActingKey(draws, noise) if self._explore else None
        decision = network.act(task.observation.join_frames(frames, tf), mask, state, key)
        # A draw may round up to 1 as a float32, and a rate of 1 has to explore even then.
        explores = (rates[:, 1] < rates[:, 0]) | (rates[:, 0] >= 1)
        explores = explores if task.action.discrete else explores[:, None]
        action = tf.where(
            explores,
            random_action(mask, draws, task.action),
            tf.cast(decision.action, task.action.field.dtype),
        )
        if key and (missing := network.agent.columns.keys() - decision.columns.keys()):
            raise InputError(
                f"agent.name: {network.settings.name}: act does not return its column {min(missing)}."
            )
        parts = {name: value for name, value in decision.columns.items() if name in network.agent.columns}
        parts |= {"action": action} | ({"state": decision.state} if state.shape[1] else {})
        if self._propensities:
            parts["propensity"] = propensity(
                action, decision, mask, rates[:, 0], task.action, sampled=self._explore
            )
        flat = [tf.reshape(tf.cast(part, tf.float32), [mask.shape[0], -1]) for part in parts.values()]
        ends = np.cumsum([0, *(part.shape[1] for part in flat)])
        self._layout = [
            (name, slice(*ends[i : i + 2]), tuple(parts[name].shape)) for i, name in enumerate(parts)
        ]
        return tf.concat(flat, 1)
