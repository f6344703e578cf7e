"""Judges an offline policy on the episodes that were held out."""

from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.experience.store import Store
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.network import Network

_MAX_TRANSITIONS = 8192  # on each rank, evenly spaced
_MARGIN = 1.1


class Validation:
    def __init__(
        self,
        config: Config,
        network: Network,
        training: Store,
        held_out: Store | None,
        coordinator: Coordinator,
    ) -> None:
        """With nothing held out, the training data is used, and only to watch the size of Q."""
        self._coordinator, self._held_out, agent = coordinator, held_out is not None, config.agent
        store = training if held_out is None else held_out
        slots = store.usable_slots()
        self._size, slots = len(slots), slots[:: max(1, -(-len(slots) // _MAX_TRANSITIONS))]
        self._steps, self._frames = store.transitions(*store.locate(slots), agent.gamma, 1, agent.reward_clip)
        names = [field.name for field in network.task.observation.fields]
        largest = min(
            max(coordinator.ranks.gather(float(np.abs(store.arrays["reward"]).max()))),
            agent.reward_clip or np.inf,
        )
        # No policy can earn more than the largest reward at every step.
        self.q_limit = largest / (1 - agent.gamma) if agent.gamma < 1 else np.inf

        def measure(observation: tf.Tensor, mask: tf.Tensor, action: tf.Tensor) -> dict[str, tf.Tensor]:
            best, values, *_ = network.act(observation, mask)
            chosen = {"action": best}
            if not network.has_q_values:
                return chosen
            return chosen | {
                "logged": of_action(values.q, action),
                "best": of_action(values.q, chosen["action"]),
            }

        def frames_at(slots: np.ndarray) -> Any:
            coordinator.beat()
            return store.observations(names, slots)

        self._infer = BatchedInference(network, measure, frames_at, eager=config.train.eager)

    def measure(self) -> dict[str, float]:
        reports = [
            own
            for own in self._coordinator.ranks.gather(
                [self._size, self._coordinator.together(self._own, supervised=False)]
            )
            if own[0]
        ]
        sizes, means = zip(*reports, strict=True)
        return {name: float(np.average([own[name] for own in means], weights=sizes)) for name in means[0]}

    def _own(self) -> dict[str, float]:
        if not self._size:
            return {}
        steps = self._steps
        now = self._infer(self._frames["observation"], steps["mask"], steps["action"])
        values = {"action_agreement": now["action"] == steps["action"]} if self._held_out else {}
        if "best" in now:
            values["q_mean"] = now["best"]
        if "best" in now and self._held_out:
            later = self._infer(self._frames["next_observation"], steps["next_mask"], steps["action"])
            values["td_error"] = np.abs(steps["reward"] + steps["discount"] * later["best"] - now["logged"])
        return {name: float(np.mean(value, dtype=np.float64)) for name, value in values.items()}

    def warning(self, measured: dict[str, float]) -> str | None:
        if abs(measured.get("q_mean", 0)) <= self.q_limit * _MARGIN:
            return None
        return (
            f"The mean Q-value is {measured['q_mean']:.4g}, and the logged rewards allow at most "
            f"{self.q_limit:.4g} in size. The values are diverging: raise agent.cql_weight, or train less."
        )
