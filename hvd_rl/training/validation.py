"""Measures an offline policy on the episodes that were held out, and warns when its Q-values diverge."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.console import number_text
from hvd_rl.networks.branches import Branches
from hvd_rl.networks.compiling import compiled
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.outputs import Recalled
from hvd_rl.networks.recurrent.unrolling import end_to_end, unrolled
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import horizon, returns_to_go, stored_steps
from hvd_rl.replay.sequence_replay import Windows
from hvd_rl.specs.rows import History, Rows

_MAX_STEPS = 8192  # on each rank, evenly spaced
_SEQUENCES_PER_CALL = 16
_Q_MARGIN = 1.1  # by this factor the mean Q-value may pass a limit before it is warned of

_FramesAt = Callable[[np.ndarray], Any]  # fetches observations by their slots


class Validation:
    """Compares the network with a fixed set of logged steps. All ranks construct it and call `measure` together."""

    def __init__(
        self,
        config: Config,
        network: Network,
        training: ReplayBuffer,
        held_out: ReplayBuffer | None,
        coordinator: Coordinator,
    ) -> None:
        """With nothing held out, the training data is used, and only to watch the size of Q."""
        self.held_out = held_out
        self._coordinator = coordinator
        buffer = training if held_out is None else held_out
        self._step_count = len(buffer.usable_slots())
        self.has_rewards = any(coordinator.ranks.gather(bool(training.arrays["reward"].any())))
        self._q_limit = _largest_possible_return(training, config, coordinator.ranks)
        self._return_range = _range_of_returns(training, config, coordinator.ranks)
        self._conservatism_setting = _conservatism_setting(network)

        def frames_at(slots: np.ndarray) -> Any:
            coordinator.heartbeat()
            return buffer.observations([field.name for field in network.task.observation.fields], slots)

        self._choice_elements = len(network.task.action.choice_counts) or None
        self._sample: _SingleSteps | _Sequences
        if network.recurrent and self._step_count:
            self._sample = _Sequences(config, network, buffer, frames_at)
        else:
            self._sample = _SingleSteps(config, network, buffer, frames_at)

    def measure(self) -> dict[str, float]:
        """Returns the job's metrics, in which each rank counts by the number of steps that it has."""
        local_metrics = self._coordinator.run_in_background(self._measure_on_this_rank, supervised=False)
        step_counts = []
        metrics_by_rank = []
        for step_count, metrics in self._coordinator.ranks.gather([self._step_count, local_metrics]):
            if step_count:
                step_counts.append(step_count)
                metrics_by_rank.append(metrics)
        return {
            name: float(np.average([metrics[name] for metrics in metrics_by_rank], weights=step_counts))
            for name in metrics_by_rank[0]
        }

    def _measure_on_this_rank(self) -> dict[str, float]:
        if not self._step_count:
            return {}
        steps = self._sample.steps
        is_held_out = self.held_out is not None
        outputs = self._sample.outputs(with_next=is_held_out)
        per_step = {}
        if is_held_out and "action_error" in outputs:
            per_step["action_error"] = outputs["action_error"]
        elif is_held_out:
            agrees = outputs["action"] == steps["action"]
            per_step["action_agreement"] = agrees.reshape(len(agrees), -1)[:, : self._choice_elements]
        if "best_q" in outputs:
            per_step["q_mean"] = outputs["best_q"]
        if is_held_out and "best_q" in outputs:
            td_target = steps["reward"] + steps["discount"] * outputs["next_best_q"]
            per_step["td_error"] = np.abs(td_target - outputs["logged_q"])
        return {name: float(np.mean(values, dtype=np.float64)) for name, values in per_step.items()}

    def warning(self, measured: dict[str, float]) -> str | None:
        """Returns a warning if the mean Q-value is beyond what the log's rewards or returns can explain."""
        q_mean = measured.get("q_mean")
        if q_mean is None or not self.has_rewards:  # without rewards, values are the network's noise
            return None
        advice = f"raise {self._conservatism_setting}, or train less."
        if abs(q_mean) > self._q_limit * _Q_MARGIN:
            return (
                f"The mean Q-value is {number_text(q_mean, 4)}, and the logged rewards allow at most "
                f"{number_text(self._q_limit, 4)} in size. The values are diverging: {advice}"
            )
        low, high = self._return_range
        margin = (_Q_MARGIN - 1) * max(high - low, abs(low), abs(high))
        # The range takes in 0, because an untrained network's values are near that.
        if not min(low, 0) - margin <= q_mean <= max(high, 0) + margin:
            return (
                f"The mean Q-value is {number_text(q_mean, 4)}, and the log's own returns lie between "
                f"{number_text(low, 4)} and {number_text(high, 4)}. Unless the policy far outdoes every episode, "
                f"the values are diverging: {advice}"
            )
        return None


def _step_outputs(
    network: Network, observation: Any, mask: tf.Tensor, logged_action: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns the policy's `action`, and those of `action_error`, `logged_q` and `best_q` that it has."""
    decision = network.act(observation, mask)
    outputs = {"action": decision.action}
    if "units" in network.heads:
        in_network_units = network.heads["units"].from_env
        difference = in_network_units(decision.action) - in_network_units(logged_action)
        outputs["action_error"] = tf.reduce_mean(tf.abs(difference), axis=-1)
    if "critics" in network.heads and hasattr(network.agent, "action_value"):
        outputs["logged_q"] = network.agent.action_value(network, observation, logged_action)
        outputs["best_q"] = network.agent.action_value(network, observation, decision.action)
    elif network.has_q_values and network.task.action.counts:
        # Each Q-value is that of the best action with one element changed, and such changes add up.
        branches = Branches(network.task.action)
        best, logged = (
            tf.reduce_sum(decision.values.q * branches.one_hot(action), axis=1)
            for action in (decision.action, logged_action)
        )
        outputs["best_q"] = best / branches.count
        outputs["logged_q"] = outputs["best_q"] + logged - best
    elif network.has_q_values:
        outputs["logged_q"] = of_action(decision.values.q, logged_action)
        outputs["best_q"] = of_action(decision.values.q, decision.action)
    return outputs


class _SingleSteps:
    """Evenly spaced transitions, for a policy that acts on single observations."""

    def __init__(self, config: Config, network: Network, buffer: ReplayBuffer, frames_at: _FramesAt) -> None:
        slots = buffer.usable_slots()
        stride = max(1, math.ceil(len(slots) / _MAX_STEPS))
        self.steps, self._frame_slots = buffer.transitions(
            *buffer.locate(slots[::stride]), config.agent.gamma, 1, config.agent.reward_clip
        )
        self._infer = BatchedInference(
            network, functools.partial(_step_outputs, network), frames_at, eager=config.train.eager
        )

    def outputs(self, *, with_next: bool) -> Rows:
        """Returns `_step_outputs` for each step. `with_next` adds `next_best_q`, if there are Q-values."""
        steps = self.steps
        outputs = self._infer(self._frame_slots["observation"], steps["mask"], steps["action"])
        if with_next and "best_q" in outputs:
            at_next = self._infer(self._frame_slots["next_observation"], steps["next_mask"], steps["action"])
            outputs["next_best_q"] = at_next["best_q"]
        return outputs


class _Sequences:
    """Evenly spaced sequences for a recurrent policy, which are cut and burned in as those of training are."""

    def __init__(self, config: Config, network: Network, buffer: ReplayBuffer, frames_at: _FramesAt) -> None:
        assert network.recurrent is not None
        windows = replace(Windows.of(buffer, config, network.recurrent.size), n_step=1)
        slots = buffer.usable_slots()
        stride = max(windows.steps, math.ceil(len(slots) * windows.steps / _MAX_STEPS))
        self._columns, frame_slots = windows.cut(*buffer.locate(slots[::stride]))
        self._frame_slots = frame_slots["frames"]
        self._is_step = self._columns["share"] > 0  # the rest is padding
        self.steps = {name: self._columns[name][self._is_step] for name in ("action", "reward", "discount")}
        self._network = network
        self._burn_in = windows.burn_in
        self._frames_at = frames_at
        self._compiled_unroll = compiled(self._unroll, xla=False, eager=config.train.eager)

    def outputs(self, *, with_next: bool) -> Rows:
        """Returns what `_SingleSteps.outputs` does. One unroll gives `next_best_q` too, asked for or not."""
        count = len(self._frame_slots)
        parts = []
        for start in range(0, count, _SEQUENCES_PER_CALL):
            # The last call is filled up with repeats, so that all have one shape.
            sequences = np.minimum(np.arange(start, start + _SEQUENCES_PER_CALL), count - 1)
            frames = self._frames_at(self._frame_slots[sequences])
            columns = {name: column[sequences] for name, column in self._columns.items()}
            parts.append(
                self._compiled_unroll(*tf.nest.map_structure(tf.convert_to_tensor, (frames, columns)))
            )
        step_rows = np.flatnonzero(self._is_step)
        return {name: np.concatenate([part[name] for part in parts])[step_rows] for name in parts[0]}

    def _unroll(self, frames: Any, columns: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        history = History(*map(columns.get, History._fields))
        states = unrolled(self._network, frames, history, self._burn_in)
        logged_actions = end_to_end(columns["action"])

        def outputs_at(states: tf.Tensor, mask: tf.Tensor) -> dict[str, tf.Tensor]:
            flat_states = end_to_end(states)
            recalled = Recalled(online=flat_states, target=flat_states)
            return _step_outputs(self._network, recalled, end_to_end(mask), logged_actions)

        outputs = outputs_at(states[:, :-1], columns["mask"])
        if "best_q" in outputs:
            outputs["next_best_q"] = outputs_at(states[:, 1:], columns["next_mask"])["best_q"]
        return outputs


def _conservatism_setting(network: Network) -> str:
    """Returns what a user should raise to keep this agent's values nearer the data."""
    if hasattr(network.agent, "behaviour_weights"):
        return "agent.behaviour_weight"
    if not network.task.action.box:
        return "agent.cql_weight"
    return "the weight of the logged actions"


def _largest_possible_return(buffer: ReplayBuffer, config: Config, ranks: Ranks) -> float:
    """Returns the size of a return that has the job's largest reward at every step."""
    largest_reward = max(ranks.gather(float(np.abs(buffer.arrays["reward"]).max())))
    if config.agent.reward_clip:
        largest_reward = min(largest_reward, config.agent.reward_clip)
    gamma = config.agent.gamma
    return largest_reward / (1 - gamma) if gamma < 1 else np.inf


def _range_of_returns(buffer: ReplayBuffer, config: Config, ranks: Ranks) -> tuple[float, float]:
    """Returns the job's lowest and highest logged return.

    An episode that terminated counts from each of its steps. One that was cut counts from its start, as if it
    went on as it had.
    """
    gamma = config.agent.gamma
    rewards, terminal, is_last = stored_steps(buffer, config.agent.gamma, config.agent.reward_clip)
    terminations, step_count = np.sum(ranks.gather([int(terminal.sum()), len(terminal)]), axis=0)
    returns = returns_to_go(rewards, gamma * ~is_last)
    last_steps = np.flatnonzero(is_last)
    lengths = np.diff(last_steps, prepend=-1)
    first_steps = last_steps - lengths + 1
    was_cut = ~terminal[last_steps]
    share_seen = 1 - (1 - 1 / horizon(gamma, terminations / step_count)) ** lengths
    returns = np.append(returns[np.repeat(~was_cut, lengths)], (returns[first_steps] / share_seen)[was_cut])
    ranges = ranks.gather([returns.min(initial=np.inf), returns.max(initial=-np.inf)])
    return min(low for low, _ in ranges), max(high for _, high in ranges)
