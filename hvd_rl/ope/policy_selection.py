"""Picks an offline run's policy on held-out episodes: which checkpoint, and how conservative."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.network import Network
from hvd_rl.ope.fitted_q import FittedQ, default_updates
from hvd_rl.ope.log_view import LogView
from hvd_rl.ope.logged_steps import LoggedSteps, episode_slots
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.runs.array_files import pack, unpack
from hvd_rl.runs.policy_file import read_policy
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import Rows

_LEAST_UPDATES = (
    2000  # before which there is little to choose from, and choosing would cost more than training
)
_LEAST_EPISODES = 5
_MAX_STEPS, _MAX_CELLS = 50_000, 5_000_000  # the latter of steps * actions
_FITS, _FIT_SHARE = 6, 0.4  # of a verdict's updates: an order needs fewer than a value
# In standard errors, by how much a policy has to beat the boldest of its checkpoint, and a later checkpoint.
_EVIDENCE = (1.0, 2.0)


class Pick(NamedTuple):
    weights: dict[str, np.ndarray]
    facts: dict[str, Any]


def preferred(values: np.ndarray, evidence: float) -> int:
    """The first column of `values` [fits, policies], unless the bootstrap's fits clearly favour another."""
    gains = values - values[:, :1]
    # One fit in which the first collapses must not save it by the spread that this adds.
    sure = np.maximum(gains.mean(0) - evidence * gains.std(0, ddof=1), gains.min(0))
    return int(np.argmax(np.nan_to_num(sure)))


class PolicySelector:
    """Training never depends on it: the learner gets its own weights back."""

    def __init__(
        self, config: Config, network: Network, held_out: ReplayBuffer | None, coordinator: Coordinator
    ) -> None:
        self._config, self._network, self._buffer, self._coordinator = config, network, held_out, coordinator
        self._ladder = getattr(network.agent, "behaviour_weights", (None,))
        self._wanted = config.train.pick_policy and not config.online
        self._view: LogView | None = None
        self._fitted_q = FittedQ(network.task.action.discrete)
        self._obstacle = ""
        self.best: Pick | None = None
        self.held: Pick | None = None  # whose weights the network has at this moment

    def recall(self, file: Path) -> None:
        """A resumed run's pick is its policy file. Only rank 0 is sure to have that."""
        if not self._wanted:
            return
        arrays = {}
        with contextlib.suppress(InputError):
            if (policy := read_policy(file)).picked:
                facts = np.frombuffer(json.dumps(policy.picked).encode(), np.uint8)
                arrays = {"facts": facts} | dict(policy.weights_for(self._network))
        if arrays := unpack(self._coordinator.ranks.broadcast(pack(arrays))):
            picked = json.loads(arrays.pop("facts").tobytes())
            self.best = Pick(arrays, picked)

    @contextlib.contextmanager
    def holding(self, pick: Pick | None) -> Iterator[None]:
        if pick is None:
            yield
            return
        own, self.held = self._network.state_dict(), pick
        try:
            self._network.load_state_dict(pick.weights, "policy.npz")
            yield
        finally:
            self._network.load_state_dict(own, "policy.npz")
            self.held = None

    def consider(self, updates: int) -> Pick | None:
        """The best of today's policies, which also becomes `best` unless an earlier one is clearly better."""
        if not self._wanted or not self._can_pick(updates):
            return None
        picks = [self._candidate(index, updates) for index in range(len(self._ladder))]
        picks.append(self.best or picks[0])
        rows = self._gathered(picks)
        episodes = int(np.sum(rows["kind"] == 0)) if rows else 0
        if episodes < _LEAST_EPISODES:
            self._obstacle = f"fewer than {_LEAST_EPISODES} episodes are held out"
            return None
        ranks = self._coordinator.ranks
        own = self._coordinator.run_in_background(lambda: None if ranks.rank else self._compare(rows, picks))
        latest, best = ranks.gather(own)[0]
        picks = [pick._replace(facts=pick.facts | {"episodes": episodes}) for pick in picks]
        self.best = picks[best]
        return picks[latest]

    def describe(self) -> str:
        if not self.best:
            bold = (
                f", at behaviour weight {self._ladder[0]:g}," * (len(self._ladder) > 1)
                if self._ladder[0]
                else ""
            )
            return self._obstacle and f"the policy is the latest{bold} because {self._obstacle}"
        facts, weight = self.best.facts, self.best.facts["behaviour_weight"]
        scale = f" (of {self._ladder[0]:g}, the boldest, to {self._ladder[-1]:g})" if self._ladder[1:] else ""
        return (
            f"picked the policy of update {facts['updates']:,}"
            + (f" with behaviour weight {weight:g}{scale}" if scale else "")
            + f", on {facts['episodes']:,} held-out episodes. For a verdict: hvd-rl evaluate RUN --dataset LOG"
        )

    def _can_pick(self, updates: int) -> bool:
        obstacles = {
            "its kind of actions cannot be judged from a log": bool(self._network.task.action.counts),
            "a policy with memory cannot be judged from a log": bool(self._network.state_size),
            "no episode is held out": self._buffer is None,
            f"picking begins at {_LEAST_UPDATES:,} updates": updates < _LEAST_UPDATES,
        }
        self._obstacle = next((text for text, applies in obstacles.items() if applies), "")
        return not self._obstacle

    def _candidate(self, index: int, updates: int) -> Pick:
        arrays = self._network.state_dict()
        if len(self._ladder) > 1:
            arrays["heads/q/choice"] = np.array(index, np.float32)
        return Pick(arrays, {"updates": updates, "behaviour_weight": self._ladder[index]})

    def _gathered(self, picks: list[Pick]) -> Rows:
        """The same held-out rows in the same order, however the ranks share them."""
        buffer, coordinator, ranks = self._buffer, self._coordinator, self._coordinator.ranks
        assert buffer is not None
        self._view = view = self._view or LogView(
            self._network, buffer, coordinator.heartbeat, eager=self._config.train.eager
        )
        limit = min(_MAX_STEPS, _MAX_CELLS / self._network.task.action.count)
        left_out = 1 - limit / sum(ranks.gather(len(buffer)))
        slots = episode_slots(buffer.arrays["kind"])
        slots = slots[
            buffer.arrays["quantile"][slots] <= 1 - self._config.dataset.validation_fraction * left_out
        ]

        def own_rows() -> Rows:
            if not len(slots):
                return {}
            actions = []
            for pick in picks:
                with self.holding(pick):
                    actions.append(view.actions(slots))
            rows = {name: buffer.arrays[name][slots] for name in ("kind", "action", "reward", "quantile")}
            return rows | {"features": view.features(slots), "policies": np.stack(actions, 1)}

        own = pack(coordinator.run_here(own_rows))
        parts = [part for rank in range(ranks.size) if (part := unpack(ranks.broadcast(own, rank)))]
        rows = {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}
        order = np.argsort(rows.get("quantile", []), kind="stable")
        return {name: column[order] for name, column in rows.items()}

    def _compare(self, rows: Rows, picks: list[Pick]) -> tuple[int, int]:
        """The best of today's, and the best of all. The fits are too few and too short to quote their values."""
        config = self._config
        steps, policies = LoggedSteps.of(
            rows, rows["policies"], self._network.task.action, config.agent.gamma
        )
        generator, fits = np.random.default_rng(seeds(config.seed, "picking")[0]), []
        for _ in range(_FITS):
            if self._coordinator.cancel.is_set():
                raise InterruptedError
            updates = int(_FIT_SHARE * default_updates(steps))
            fit = self._fitted_q(steps, policies, steps.resample(generator), updates, generator)
            fits.append(fit.state_values[steps.state[steps.firsts]].mean(0))
        # Between policies that the episodes cannot tell apart, the one nearer the logger is safer.
        rungs = np.array([self._ladder.index(pick.facts["behaviour_weight"]) for pick in picks])
        safety = steps.units.spread / np.sqrt(len(steps.firsts)) * rungs / len(self._ladder)
        scores = np.array(fits)[:, :-1] + safety
        latest = preferred(scores[:, :-1], _EVIDENCE[0])
        earlier = self.best is not None and preferred(scores[:, [latest, -1]], _EVIDENCE[1])
        return latest, len(picks) - 1 if earlier else latest
