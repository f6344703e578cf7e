"""Picks an offline run's policy on held-out episodes: which checkpoint, and how conservative.

An agent with `behaviour_weights` learns one policy for each of them, from the boldest to the one nearest the
behaviour policy. At each evaluation, fitted Q evaluation ranks these against each other and against the earlier pick.
"""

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
from hvd_rl.specs.rows import NO_STEP, Rows

# Before this there is little to choose from, and choosing would cost more than training.
_MIN_UPDATES = 2000
_MIN_EPISODES = 5
_MAX_STEPS = 50_000
_MAX_CELLS = 5_000_000  # steps * actions
_FITS = 6
# Ranking policies needs fewer FQE updates than estimating their returns: this share of them.
_UPDATE_SHARE = 0.4
# By how many standard errors a policy has to beat the boldest of its checkpoint, and an earlier pick a later one.
_EVIDENCE_OVER_BOLDEST = 1.0
_EVIDENCE_OVER_LATER = 2.0


class Pick(NamedTuple):
    """A policy that can be picked."""

    weights: dict[str, np.ndarray]
    # What policy files and summaries store under `picked`: its `updates`, its `behaviour_weight`, and the number of
    # held-out `episodes` that it was picked on.
    record: dict[str, Any]


class _Winners(NamedTuple):
    """Two indices into the candidates."""

    latest: int  # the best of this checkpoint's
    overall: int


def preferred(values: np.ndarray, evidence: float) -> int:
    """Returns 0, the first column of `values` [fits, policies], unless the fits clearly favour another.

    Another has to gain `evidence` standard errors, or to gain in every fit. Without the latter, one fit in which
    the first collapses would save it, by the spread that this adds.
    """
    gains = values - values[:, :1]
    sure_gains = np.maximum(gains.mean(0) - evidence * gains.std(0, ddof=1), gains.min(0))
    return int(np.argmax(np.nan_to_num(sure_gains)))


class PolicySelector:
    """Keeps the best policy that a run has had. All ranks call `recall` and `consider` together.

    Training never depends on it, because the learner's network always gets its own weights back.
    """

    def __init__(
        self, config: Config, network: Network, held_out: ReplayBuffer | None, coordinator: Coordinator
    ) -> None:
        self._config = config
        self._network = network
        self._held_out = held_out
        self._coordinator = coordinator
        self._enabled = config.train.pick_policy and not config.online
        self._behaviour_weights = getattr(network.agent, "behaviour_weights", (None,))
        self._fitted_q = FittedQ(network.task.action.discrete)
        self._view: LogView | None = None
        self._obstacle = ""  # why the last `consider` picked nothing
        self.best: Pick | None = None
        self.held: Pick | None = None  # whose weights the network has at this moment

    def recall(self, policy_file: Path) -> None:
        """Takes a resumed run's pick from its policy file. Only rank 0 is sure to have that."""
        if not self._enabled:
            return
        arrays = {}
        with contextlib.suppress(InputError):
            policy = read_policy(policy_file)
            if policy.picked:
                picked = np.frombuffer(json.dumps(policy.picked).encode(), np.uint8)
                arrays = {"picked": picked, **policy.weights_for(self._network)}
        arrays = unpack(self._coordinator.ranks.broadcast(pack(arrays)))
        if arrays:
            picked = arrays.pop("picked")
            self.best = Pick(arrays, json.loads(picked.tobytes()))

    @contextlib.contextmanager
    def holding(self, pick: Pick | None) -> Iterator[None]:
        """Gives the network the pick's weights for the length of the block. With None it does nothing."""
        if pick is None:
            yield
            return
        learner_weights = self._network.state_dict()
        self.held = pick
        try:
            self._network.load_state_dict(pick.weights, "policy.npz")
            yield
        finally:
            self._network.load_state_dict(learner_weights, "policy.npz")
            self.held = None

    def consider(self, updates: int) -> Pick | None:
        """Returns the best of the network's present policies, or None if they cannot be ranked.

        That one also becomes `best`, unless the earlier pick is clearly better.
        """
        if not self._enabled:
            return None
        self._obstacle = self._find_obstacle(updates)
        if self._obstacle:
            return None
        candidates = [self._candidate(index, updates) for index in range(len(self._behaviour_weights))]
        # The earlier pick comes last. Without one a stand-in keeps the shapes, so that the fits compile once.
        candidates.append(self.best or candidates[0])
        rows = self._gather_rows(candidates)
        episodes = int(np.sum(rows["kind"] == NO_STEP)) if rows else 0
        if episodes < _MIN_EPISODES:
            self._obstacle = f"fewer than {_MIN_EPISODES} episodes are held out"
            return None
        winners = self._compare_on_rank_0(rows, candidates)
        candidates = [Pick(pick.weights, pick.record | {"episodes": episodes}) for pick in candidates]
        self.best = candidates[winners.overall]
        return candidates[winners.latest]

    def describe(self) -> str:
        """Returns a line on which policy was picked, or why none was. It is empty if picking is off."""
        boldest = self._behaviour_weights[0]
        safest = self._behaviour_weights[-1]
        has_choice = len(self._behaviour_weights) > 1
        if self.best is None:
            if not self._obstacle:
                return ""
            weight = f", at behaviour weight {boldest:g}," if has_choice and boldest else ""
            return f"the policy is the latest{weight} because {self._obstacle}"
        picked = self.best.record
        text = f"picked the policy of update {picked['updates']:,}"
        if has_choice:
            text += f" with behaviour weight {picked['behaviour_weight']:g}"
            text += f" (of {boldest:g}, the boldest, to {safest:g})"
        return f"{text}, on {picked['episodes']:,} held-out episodes. For a verdict: hvd-rl evaluate RUN --dataset LOG"

    def _find_obstacle(self, updates: int) -> str:
        """Returns why no policy can be picked now, or an empty text."""
        if self._network.task.action.counts:
            return "its kind of actions cannot be judged from a log"
        if self._network.state_size:
            return "a policy with memory cannot be judged from a log"
        if self._held_out is None:
            return "no episode is held out"
        if updates < _MIN_UPDATES:
            return f"picking begins at {_MIN_UPDATES:,} updates"
        return ""

    def _candidate(self, index: int, updates: int) -> Pick:
        """Returns the present weights, set to act with the behaviour weight at `index`."""
        weights = self._network.state_dict()
        if len(self._behaviour_weights) > 1:
            weights["heads/q/choice"] = np.array(index, np.float32)
        return Pick(weights, {"updates": updates, "behaviour_weight": self._behaviour_weights[index]})

    def _gather_rows(self, candidates: list[Pick]) -> Rows:
        """Returns the same held-out rows in the same order, however the ranks share them."""
        ranks = self._coordinator.ranks
        slots = self._slots_to_use()
        local_rows = pack(self._coordinator.run_here(lambda: self._rows_at(slots, candidates)))
        shards = [unpack(ranks.broadcast(local_rows, rank)) for rank in range(ranks.size)]
        shards = [shard for shard in shards if shard]
        if not shards:
            return {}
        rows = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
        order = np.argsort(rows["quantile"], kind="stable")
        return {name: column[order] for name, column in rows.items()}

    def _slots_to_use(self) -> np.ndarray:
        """Returns this rank's held-out slots, without the episodes that would take the job past the limits."""
        buffer = self._held_out
        assert buffer is not None
        max_steps = min(_MAX_STEPS, _MAX_CELLS / self._network.task.action.count)
        share_left_out = 1 - max_steps / sum(self._coordinator.ranks.gather(len(buffer)))
        # The held-out episodes are those with the highest quantiles.
        max_quantile = 1 - self._config.dataset.validation_fraction * share_left_out
        slots = episode_slots(buffer.arrays["kind"])
        return slots[buffer.arrays["quantile"][slots] <= max_quantile]

    def _rows_at(self, slots: np.ndarray, candidates: list[Pick]) -> Rows:
        """Returns the held-out rows, with their `features` and the candidates' actions as `policies`."""
        buffer = self._held_out
        assert buffer is not None
        if not len(slots):
            return {}
        if self._view is None:
            self._view = LogView(
                self._network, buffer, self._coordinator.heartbeat, eager=self._config.train.eager
            )
        actions = []
        for candidate in candidates:
            with self.holding(candidate):
                actions.append(self._view.actions(slots))
        rows = {name: buffer.arrays[name][slots] for name in ("kind", "action", "reward", "quantile")}
        rows["reward"] = rows["reward"].astype(np.float64) - buffer.reward_constant
        return rows | {"features": self._view.features(slots), "policies": np.stack(actions, 1)}

    def _compare_on_rank_0(self, rows: Rows, candidates: list[Pick]) -> _Winners:
        """Returns rank 0's result on every rank."""
        ranks = self._coordinator.ranks
        winners = self._coordinator.run_in_background(
            lambda: self._compare(rows, candidates) if ranks.rank == 0 else None
        )
        return _Winners(*ranks.gather(winners)[0])

    def _compare(self, rows: Rows, candidates: list[Pick]) -> _Winners:
        scores = self._scores(rows, candidates)
        earlier = len(candidates) - 1
        latest = preferred(scores[:, :earlier], _EVIDENCE_OVER_BOLDEST)
        if self.best is not None and preferred(scores[:, [latest, earlier]], _EVIDENCE_OVER_LATER) == 1:
            return _Winners(latest, overall=earlier)
        return _Winners(latest, overall=latest)

    def _scores(self, rows: Rows, candidates: list[Pick]) -> np.ndarray:
        """Returns [fits, candidates]. They serve to rank: the fits are too few and too short to quote as returns."""
        steps, policies = LoggedSteps.from_rows(
            rows, rows["policies"], self._network.task.action, self._config.agent.gamma
        )
        updates = int(_UPDATE_SHARE * default_updates(steps))
        generator = np.random.default_rng(seeds(self._config.seed, "picking")[0])
        returns = []
        for _ in range(_FITS):
            if self._coordinator.cancel.is_set():
                raise InterruptedError
            fit = self._fitted_q.fit(steps, policies, steps.resample(generator), updates, generator)
            returns.append(fit.state_values[steps.start_states].mean(0))

        # Between policies that the episodes cannot tell apart, the one nearer the behaviour policy is safer.
        # It gets a bonus of up to one standard error.
        weights = self._behaviour_weights
        caution = np.array([weights.index(candidate.record["behaviour_weight"]) for candidate in candidates])
        standard_error = steps.units.spread / np.sqrt(steps.episode_count)
        return np.array(returns)[:, : len(candidates)] + standard_error * caution / len(weights)
