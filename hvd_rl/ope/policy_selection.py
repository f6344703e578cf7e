"""Picks an offline run's policy on held-out episodes: which checkpoint, and how far from the behaviour policy.

An agent may hold several `candidates`. The most cautious one stands unless fitted Q evaluation shows that another
gains on it. At each evaluation, the winner is also compared with the earlier pick.
"""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from hvd_rl.agents.agent import Agent
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import Config
from hvd_rl.errors import InputError
from hvd_rl.networks.network import Network
from hvd_rl.ope.behaviour_model import Behaviour, fit_behaviour
from hvd_rl.ope.calibration import calibration
from hvd_rl.ope.estimate import Estimate
from hvd_rl.ope.fitted_q import FittedQ
from hvd_rl.ope.log_view import LogView
from hvd_rl.ope.logged_steps import LoggedSteps, episode_slots
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.runs.array_files import gathered_rows, pack, unpack
from hvd_rl.runs.policy_file import read_policy
from hvd_rl.specs.rows import Rows

# Before this there is little to choose from, and choosing would cost more than training.
_MIN_UPDATES = 2000
_MAX_STEPS = 50_000
_MAX_CELLS = 5_000_000  # steps * actions
# Fewer episodes than this are cut into about as many pieces, since a standard error needs some.
_MIN_EPISODES = 40
_MAX_UNTRIED = 0.25
# Over long episodes with several quantities a step, a policy that departs from the log soon reaches states that the log
# lacks, where fitted values say nothing. There a candidate has to stay this near to the clone, in nats a step.
# HalfCheetah policies that go further fall over.
_MAX_DIVERGENCE = 1.0
_LONG_EPISODE_STEPS = 50
# In standard errors: the gain that counts as evidence against the most cautious candidate, that by which a milder
# candidate then has to beat a bolder one, and that by which an earlier pick has to beat a later one.
_EVIDENCE_OVER_CAUTIOUS = 2.0
_EVIDENCE_OVER_BOLDER = 1.64
_EVIDENCE_OVER_LATER = 2.0


class Pick(NamedTuple):
    """A policy that can be picked."""

    weights: dict[str, np.ndarray]
    # What policy files and summaries store under `picked`: its `updates`, its `behaviour_weight` or `settings`, the
    # number of held-out `episodes` that it was picked on, whether they gave `evidence`, and its `calibration`.
    record: dict[str, Any]


class _Choice(NamedTuple):
    winner: int  # the index of the best of this checkpoint's candidates
    findings: dict[str, Any]  # for its record
    earlier_is_better: bool


def beats(first: Estimate, second: Estimate, standard_errors: float) -> bool:
    gain = first - second
    return gain.value > standard_errors * gain.standard_error


def judgeable(steps: LoggedSteps, behaviour: Behaviour, policies: np.ndarray, episodes: int) -> list[int]:
    """Returns the indices of the candidates that a log of so many episodes can judge. The first is the clone."""
    if steps.discrete:
        return list(range(len(policies)))
    errors_add_up = steps.action.shape[1] > 1 and len(steps.reward) >= _LONG_EPISODE_STEPS * episodes
    max_divergence = _MAX_DIVERGENCE if errors_add_up else math.inf
    return [0] + [
        index
        for index, policy in enumerate(policies[1:], 1)
        if behaviour.untried_share(policy, steps.action) <= _MAX_UNTRIED
        and behaviour.divergence(policy, policies[0]) <= max_divergence
    ]


def preferred(
    lifts: Sequence[Estimate], first_order_lifts: Sequence[Estimate], boldness: Sequence[float]
) -> int:
    """Returns the index of the candidate to pick. The first is the most cautious.

    Either estimate may give the evidence. The first-order one is often the surer, but cannot tell what goes too far.
    """
    has_evidence = any(
        beats(lift, estimates[0], _EVIDENCE_OVER_CAUTIOUS)
        for estimates in (lifts, first_order_lifts)
        for lift in estimates[1:]
    )
    if not has_evidence:
        return 0
    for index in np.argsort(boldness)[::-1].tolist():
        if not any(beats(other, lifts[index], _EVIDENCE_OVER_BOLDER) for other in lifts):
            return index
    return 0


class PolicySelector:
    """Keeps the best policy that a run has had. All ranks call `recall` and `consider` together.

    Training never depends on it, because the learner's network always gets its own weights back.
    """

    def __init__(
        self, config: Config, network: Network, held_out: ReplayBuffer | None, coordinator: Coordinator
    ) -> None:
        self._config = config
        self._network = network
        self._agent = cast(Agent, network.agent)
        self._held_out = held_out
        self._coordinator = coordinator
        self._enabled = config.train.pick_policy and not config.online
        self._view: LogView | None = None
        self._obstacle = ""  # why the last `consider` picked nothing
        self._has_choice = False  # whether it found several candidates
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
        candidates = []
        for weights, behaviour_weight, settings in self._agent.candidates(self._network):
            record: dict[str, Any] = {"updates": updates, "behaviour_weight": behaviour_weight}
            if settings:
                record["settings"] = dict(settings)
            candidates.append(Pick(dict(weights), record))
        self._has_choice = len(candidates) > 1
        choice = _Choice(0, {"episodes": 0, "evidence": False}, earlier_is_better=False)
        if self._held_out is not None:
            rows = self._gather_rows([*candidates, self.best] if self.best else candidates)
            ranks = self._coordinator.ranks
            local_choice = self._coordinator.run_in_background(
                lambda: self._choose(rows, len(candidates)) if ranks.rank == 0 else None
            )
            choice = _Choice(*ranks.gather(local_choice)[0])
        weights, record = candidates[choice.winner]
        latest = Pick(weights, record | choice.findings)
        if not choice.earlier_is_better:
            self.best = latest
        return latest

    def describe(self) -> str:
        """Returns a line on which policy was picked, or why none was. It is empty if picking is off."""
        if self.best is None:
            return f"the policy is the latest, because {self._obstacle}" if self._obstacle else ""
        picked = self.best.record
        episodes = picked["episodes"]
        text = f"picked the policy of update {picked['updates']:,}"
        if self._has_choice and picked.get("evidence") is False:
            cause = (
                f"{episodes:,} held-out episodes show no gain from another"
                if episodes
                else "no episode could be held out"
            )
            setting = self._agent.strength_key
            return f"{text} that stays nearest to the log, because {cause}. To be bolder all the same, set {setting}."
        if self._has_choice and picked["behaviour_weight"] is not None:
            text += f" with behaviour weight {picked['behaviour_weight']:g}"
        if self._has_choice and "settings" in picked:
            text += " with " + " and ".join(f"{key}={value:g}" for key, value in picked["settings"].items())
        return f"{text}, on {episodes:,} held-out episodes. For a verdict: hvd-rl evaluate RUN --dataset LOG"

    def _find_obstacle(self, updates: int) -> str:
        """Returns why no policy can be picked now, or an empty text."""
        if self._network.task.action.counts:
            return "its kind of actions cannot be judged from a log"
        if self._network.state_size:
            return "a policy with memory cannot be judged from a log"
        if not self._config.dataset.validation_fraction:
            return "no episode is held out"
        if updates < _MIN_UPDATES:
            return f"picking begins at {_MIN_UPDATES:,} updates"
        return ""

    def _gather_rows(self, candidates: list[Pick]) -> Rows:
        """Returns the same held-out rows in the same order, however the ranks share them."""
        slots = self._slots_to_use()
        local_rows = self._coordinator.run_here(lambda: self._rows_at(slots, candidates))
        rows = gathered_rows(self._coordinator.ranks, local_rows)
        order = np.argsort(rows["place"], kind="stable")
        return {name: column[order] for name, column in rows.items()}

    def _slots_to_use(self) -> np.ndarray:
        """Returns this rank's held-out slots, without the episodes that would take the job past the limits."""
        buffer = self._held_out
        assert buffer is not None
        slots = episode_slots(buffer.arrays["kind"])
        places = buffer.arrays["place"][slots]
        by_rank = self._coordinator.ranks.gather(
            [len(buffer), float(places.min(initial=2)), float(places.max(initial=0))]
        )
        steps, lowest, highest = zip(*by_rank, strict=True)
        share = min(_MAX_STEPS, _MAX_CELLS / self._network.task.action.count) / sum(steps)
        return slots if share >= 1 else slots[places <= min(lowest) + share * (max(highest) - min(lowest))]

    def _rows_at(self, slots: np.ndarray, candidates: list[Pick]) -> Rows:
        """Returns the held-out rows with their `features`, and each candidate's `policies` and `q` there."""
        buffer = self._held_out
        assert buffer is not None
        if not len(slots):
            return {}
        if self._view is None:
            self._view = LogView(
                self._network, buffer, self._coordinator.heartbeat, eager=self._config.train.eager
            )
        decisions = []
        for candidate in candidates:
            with self.holding(candidate):
                decisions.append(self._view.decisions(slots))
        names = ("kind", "action", "reward", "place", "mask")
        rows = {name: buffer.arrays[name][slots] for name in names if name in buffer.arrays}
        rows["reward"] = rows["reward"].astype(np.float64) - buffer.reward_constant
        rows["features"] = self._view.features(slots)
        if "value" in decisions[0]:
            # Few held-out steps could not fit values well. The network's are from other episodes, and so may help.
            rows["features"] = np.c_[rows["features"], decisions[0]["value"]]
        rows["policies"] = np.stack([decision["action"] for decision in decisions], axis=1)
        if self._network.has_q_values:
            rows["q"] = np.stack([decision["q"] for decision in decisions], axis=1)
        return rows

    def _choose(self, rows: Rows, count: int) -> _Choice:
        """The first `count` policies in the rows are this checkpoint's, and a further one is the earlier pick."""
        settings = self._config.agent
        steps = LoggedSteps.from_rows(rows, self._network.task.action, settings.gamma)
        episodes = steps.episode_count
        if episodes < _MIN_EPISODES:
            steps = replace(steps, max_length=math.ceil(len(steps.reward) / _MIN_EPISODES))
        behaviour = fit_behaviour(steps)
        fitted_q = FittedQ(steps, behaviour)
        policies = steps.scaled(rows["policies"][steps.state]).swapaxes(0, 1)
        fits = []
        for policy in policies:
            if self._coordinator.cancel.is_set():
                raise InterruptedError
            fits.append(fitted_q.fit(policy))

        judged = judgeable(steps, behaviour, policies[:count], episodes)
        boldness = np.abs(policies[judged] - policies[0]).mean(axis=(1, 2)).tolist()
        first_order_lifts = [fitted_q.first_order_lift(policy) for policy in policies[judged]]
        index = judged[preferred([fits[index].lift for index in judged], first_order_lifts, boldness)]
        findings: dict[str, Any] = {"episodes": episodes, "evidence": index > 0}
        if "q" in rows and not settings.reward_clip:  # which the Q-values would be of
            level_error = (fitted_q.logged_return + fits[index].lift).standard_error
            q_values = rows["q"][steps.state, index]
            findings["calibration"] = calibration(steps, q_values, policies[index], fits[index], level_error)
        earlier_is_better = len(fits) > count and beats(
            fits[count].lift, fits[index].lift, _EVIDENCE_OVER_LATER
        )
        return _Choice(index, findings, earlier_is_better)
