"""Chooses actions for all the envs of a pool, in one compiled call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvd_rl.actors.policy_inputs import Decisions, PolicyInputs
from hvd_rl.cluster.devices import Placement, acting_cpu
from hvd_rl.config.agent_settings import QHeadSettings
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.acting.propensities import propensity
from hvd_rl.networks.acting.quick_call import QuickCall
from hvd_rl.networks.compiling import suits_xla
from hvd_rl.networks.distributions import random_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import ActingKey, Decision
from hvd_rl.networks.random_key import Key
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import GREEDY, RECURRENT_STATE


def acting_device(config: Config, placement: Placement, network_name: str) -> str:
    """Returns where actions are computed. A CPU answers for a small MLP sooner than a GPU can be asked."""
    wanted = config.actors.policy_device
    prefers_gpu = wanted == "gpu" or (wanted == "auto" and network_name != "mlp")
    return placement.device if prefers_gpu and placement.on_gpu else acting_cpu()


def samples_in_evaluation(config: Config, network: Network) -> bool:
    return config.evaluation.sample and network.agent.can_sample


class _Output(NamedTuple):
    """Where one result lies in the single matrix that the compiled call returns."""

    name: str
    columns: slice
    shape: tuple[int, ...]


class ActingPolicy:
    """An ActFunction. With `explore`, noisy layers are noisy and a stochastic policy is sampled.

    A call into TensorFlow costs more than a small network does, and most of that is per argument and per result. So
    all small inputs go in as one matrix, and all results come back as another.
    """

    def __init__(
        self,
        network: Network,
        device: str,
        *,
        explore: bool,
        seed: int,
        eager: bool = False,
        propensities: bool = False,
        stores_steps: bool = False,
        marks_greedy: bool = False,
        share_program_with: "ActingPolicy | None" = None,
    ) -> None:
        """The network's weights have to be on `device`. `share_program_with` saves compiling a second time.

        If it `stores_steps` for training, a recurrent network's states are among their columns.
        `marks_greedy` adds the column of that name.
        """
        self.network = network
        self._device = device
        self._explore = explore
        self._eager = eager
        self._with_propensities = propensities
        self._marks_greedy = marks_greedy
        self._program_owner = share_program_with
        self._noise_seed = int(seeds(seed, "acting noise")[0])
        self._noisy = explore and network.settings_of(QHeadSettings).noisy
        self._action_dtype = np.dtype(network.task.action.field.dtype)
        self._stored_state_size = network.recurrent.size if stores_steps and network.recurrent else 0
        self._outputs: list[_Output] = []  # known once `_choose` has been traced or run
        self._call: Callable[..., np.ndarray] | None = None

    def __call__(
        self, latest: PolicyInputs, draws: np.ndarray, epsilon: np.ndarray, steps: np.ndarray
    ) -> Decisions:
        """Of each env's uniform `draws`, the first decides whether it explores, and the rest choose the action."""
        packed = np.concatenate(
            [epsilon[:, None], draws, latest.state, latest.mask], axis=1, dtype=np.float32
        )
        inputs = (packed, *latest.frames, steps) if self._noisy else (packed, *latest.frames)
        if self._call is None:
            self._call = self._choose_eagerly if self._eager else self._compile(inputs)
        matrix = self._call(*inputs)
        results = {name: matrix[:, columns].reshape(shape) for name, columns, shape in self._outputs}
        action = results.pop("action").astype(self._action_dtype)
        state = results.pop("state", latest.state)
        if self._stored_state_size:
            results[RECURRENT_STATE] = state[:, : self._stored_state_size]
        return Decisions(action, results, state)

    def _choose_eagerly(self, *arrays: np.ndarray) -> np.ndarray:
        with tf.device(self._device):
            return self._choose(*map(tf.constant, arrays)).numpy()

    def _compile(self, arrays: Sequence[np.ndarray]) -> QuickCall:
        with tf.device(self._device):
            inputs = [tf.constant(array) for array in arrays]
            xla = suits_xla(self.network, self._device, self._choose, inputs)
            call = QuickCall(self._choose, inputs, xla=xla)
        earlier = self._program_owner._call if self._program_owner else None
        return earlier if isinstance(earlier, QuickCall) and call.computes_as(earlier) else call

    # What is compiled

    def _choose(self, packed: tf.Tensor, *frames: tf.Tensor) -> tf.Tensor:
        """Returns the matrix of results. For a noisy network, the envs' steps follow the frames."""
        network = self.network
        spec = network.task.action
        exploration, draws, state, mask = tf.split(packed, [2, -1, network.state_size, spec.count], axis=1)
        mask = mask > 0
        noise = None
        if self._noisy:
            noise = Key(tf.constant([self._noise_seed, 0], tf.int64), _env_steps=frames[-1])
            frames = frames[:-1]
        key = ActingKey(draws, noise) if self._explore else None
        observation = self._observation(frames)
        decision = network.act(observation, mask, state, key)

        epsilon = exploration[:, 0]
        # A draw may round up to 1 as a float32, and an epsilon of 1 has to explore even then.
        explores = (exploration[:, 1] < epsilon) | (epsilon >= 1)
        by_element = explores if spec.discrete else explores[:, None]
        action = tf.where(by_element, random_action(mask, draws, spec), decision.action)

        results = self._agent_columns(decision) | {"action": action}
        if self._marks_greedy:
            # By the time that it is replayed, an action of several choices is seldom still the best in all of them.
            results[GREEDY] = ~explores if spec.discrete else tf.zeros_like(explores)
            if self._noisy and spec.discrete:
                results[GREEDY] &= decision.action == network.act(observation, mask, state).action
        if network.state_size:
            results["state"] = decision.state
        if self._with_propensities:
            results["propensity"] = propensity(action, decision, mask, epsilon, spec, sampled=self._explore)
        return self._pack(results, env_count=mask.shape[0])

    def _observation(self, frames: Sequence[tf.Tensor]) -> Any:
        """Returns the frames as the network takes them.

        If it learned from a dataset, an env's may differ from those in dtype, or by axes of length 1.
        """
        spec = self.network.task.observation
        stacks = tuple(
            tf.reshape(tf.cast(stack, field.dtype), [*stack.shape[:2], *field.shape])
            for field, stack in zip(spec.fields, frames, strict=True)
        )
        return spec.join_frames(stacks, tf)

    def _agent_columns(self, decision: Decision) -> dict[str, tf.Tensor]:
        """Returns those of the decision's columns that the agent stores with a step."""
        declared = self.network.agent.columns
        missing = declared.keys() - decision.columns.keys()
        if self._explore and missing:
            raise InputError(
                f"agent.name: {self.network.settings.name}: act does not return its column {min(missing)}."
            )
        return {name: value for name, value in decision.columns.items() if name in declared}

    def _pack(self, results: dict[str, tf.Tensor], env_count: int) -> tf.Tensor:
        """Returns the results side by side as floats, and notes where each lies."""
        blocks = []
        outputs = []
        start = 0
        for name, result in results.items():
            block = tf.reshape(tf.cast(result, tf.float32), [env_count, -1])
            blocks.append(block)
            outputs.append(_Output(name, slice(start, start + block.shape[1]), tuple(result.shape)))
            start += block.shape[1]
        self._outputs = outputs
        return tf.concat(blocks, 1)
