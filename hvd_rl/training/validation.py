"""Judges an offline policy on the episodes that were held out."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.network import Network
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.reward_statistics import horizon, returns_to_go, stored_steps
from hvd_rl.training.recurrent_validation import RecalledSteps

_MAX_TRANSITIONS = 8192  # on each rank, evenly spaced
_MARGIN = 1.1


class Validation:
    def __init__(
        self,
        config: Config,
        network: Network,
        training: ReplayBuffer,
        held_out: ReplayBuffer | None,
        coordinator: Coordinator,
    ) -> None:
        """With nothing held out, the training data is used, and only to watch the size of Q."""
        self._coordinator, self.held_out, agent = coordinator, held_out, config.agent
        self._held_out, self._discrete = held_out is not None, network.task.action.discrete
        buffer = training if held_out is None else held_out
        slots = buffer.usable_slots()
        self._size, slots = len(slots), slots[:: max(1, -(-len(slots) // _MAX_TRANSITIONS))]
        self._steps, self._frames = buffer.transitions(
            *buffer.locate(slots), agent.gamma, 1, agent.reward_clip
        )
        names = [field.name for field in network.task.observation.fields]
        largest = min(
            max(coordinator.ranks.gather(float(np.abs(buffer.arrays["reward"]).max()))),
            agent.reward_clip or np.inf,
        )
        # No policy can earn more than the largest reward at every step.
        self.q_limit = largest / (1 - agent.gamma) if agent.gamma < 1 else np.inf
        self._returns = _range_of_returns(training, agent.gamma, agent.reward_clip, coordinator)
        self._cure = "agent.behaviour_weight" if hasattr(network.agent, "behaviour_weights") else None
        self._cure = self._cure or (
            "agent.cql_weight" if self._discrete else "the weight of the logged actions"
        )

        def measure(observation: tf.Tensor, mask: tf.Tensor, action: tf.Tensor) -> dict[str, tf.Tensor]:
            best, values, *_ = network.act(observation, mask)
            chosen = {"action": best}
            if "units" in network.heads:
                own, logged = map(network.heads["units"].from_env, (best, action))
                chosen["error"] = tf.reduce_mean(tf.abs(own - logged), axis=-1)
            if "critics" in network.heads and hasattr(network.agent, "action_value"):
                value = functools.partial(network.agent.action_value, network, observation)
                return chosen | {"logged": value(action), "best": value(best)}
            if not network.has_q_values:
                return chosen
            return chosen | {
                "logged": of_action(values.q, action),
                "best": of_action(values.q, chosen["action"]),
            }

        def frames_at(slots: np.ndarray) -> Any:
            coordinator.heartbeat()
            return buffer.observations(names, slots)

        self._infer = BatchedInference(network, measure, frames_at, eager=config.train.eager)
        self._recalled = None
        if network.recurrent and self._size:
            self._recalled = RecalledSteps(config, network, buffer, _MAX_TRANSITIONS, measure, frames_at)
            self._steps = self._recalled.steps

    def measure(self) -> dict[str, float]:
        reports = [
            own
            for own in self._coordinator.ranks.gather(
                [self._size, self._coordinator.run_in_background(self._own, supervised=False)]
            )
            if own[0]
        ]
        sizes, means = zip(*reports, strict=True)
        return {name: float(np.average([own[name] for own in means], weights=sizes)) for name in means[0]}

    def _own(self) -> dict[str, float]:
        if not self._size:
            return {}
        steps, later = self._steps, None
        if self._recalled:
            now, later = self._recalled.measured()
        else:
            now = self._infer(self._frames["observation"], steps["mask"], steps["action"])
        values = {"action_agreement": now["action"] == steps["action"]} if self._held_out else {}
        if self._held_out and "error" in now:
            values = {"action_error": now["error"]}
        if "best" in now:
            values["q_mean"] = now["best"]
        if "best" in now and self._held_out:
            later = later or self._infer(
                self._frames["next_observation"], steps["next_mask"], steps["action"]
            )
            values["td_error"] = np.abs(steps["reward"] + steps["discount"] * later["best"] - now["logged"])
        return {name: float(np.mean(value, dtype=np.float64)) for name, value in values.items()}

    def warning(self, measured: dict[str, float]) -> str | None:
        if (value := measured.get("q_mean")) is None:
            return None
        cure, (low, high) = f"raise {self._cure}, or train less.", self._returns
        if abs(value) > self.q_limit * _MARGIN:
            return (
                f"The mean Q-value is {value:.4g}, and the logged rewards allow at most "
                f"{self.q_limit:.4g} in size. The values are diverging: {cure}"
            )
        # An untrained network's values are near 0.
        margin = (_MARGIN - 1) * max(high - low, abs(low), abs(high))
        if not min(low, 0) - margin <= value <= max(high, 0) + margin:
            return (
                f"The mean Q-value is {value:.4g}, and the log's own returns lie between {low:.4g} and "
                f"{high:.4g}. Unless the policy far outdoes every episode, the values are diverging: {cure}"
            )
        return None


def _range_of_returns(
    buffer: ReplayBuffer, gamma: float, clip: float | None, coordinator: Coordinator
) -> list[float]:
    """From every step of the episodes that ended. One that was cut counts as going on as it had."""
    rewards, terminal, last = stored_steps(buffer, clip)
    endings, steps = np.sum(coordinator.ranks.gather([int(terminal.sum()), len(terminal)]), axis=0)
    returns, lasts = returns_to_go(rewards, gamma * ~last), np.flatnonzero(last)
    lengths, cut = np.diff(lasts, prepend=-1), ~terminal[lasts]
    seen = 1 - (1 - 1 / horizon(gamma, endings / steps)) ** lengths
    returns = np.append(returns[np.repeat(~cut, lengths)], (returns[lasts - lengths + 1] / seen)[cut])
    ranges = coordinator.ranks.gather([returns.min(initial=np.inf), returns.max(initial=-np.inf)])
    return [min(low for low, _ in ranges), max(high for _, high in ranges)]
