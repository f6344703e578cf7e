"""Fitted Q evaluation (Le et al., 2019): estimates a policy's value from a log, with no env.

A fresh network learns the policy's Q-function by regression on reward + gamma * Q(next, policy(next)). The
estimate is its mean at the log's first observations.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from hvd_rl.agents.agent import Loss, Networks
from hvd_rl.agents.dqn import DQN
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.coordinator import Coordinator
from hvd_rl.config.settings import AgentSettings, OptimizerSettings
from hvd_rl.console import Console
from hvd_rl.datasets.dataset import Dataset
from hvd_rl.errors import InputError, JobError
from hvd_rl.experience.feed import Feed
from hvd_rl.experience.offline_data import load_data
from hvd_rl.experience.replay import draw_uniformly
from hvd_rl.experience.store import Store
from hvd_rl.networks.inference import BatchedInference
from hvd_rl.networks.masking import of_action
from hvd_rl.networks.network import Network
from hvd_rl.networks.random_key import Key
from hvd_rl.networks.statistics import ObservationStatistics
from hvd_rl.networks.td_losses import huber
from hvd_rl.runs.run_files import read_summary
from hvd_rl.serving.saved_run import SavedRun
from hvd_rl.specs.randomness import seeds
from hvd_rl.specs.rows import NO_STEP, TERMINAL, Batch
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.learner import Learner
from hvd_rl.training.reducer import Reducer

_ROUND_UPDATES = 250
_TARGET_PERIOD = 25
_HORIZONS = 5  # of 1 / (1 - gamma) backups, after which under 1% of the value is missing
_UPDATE_RANGE = (5000, 100_000)
_MAX_STATES = 20_000
_LOW_AGREEMENT = 0.5
_UNSETTLED = 0.05


def estimate_value(run: SavedRun, updates: int | None, console: Console) -> dict[str, Any]:
    policy, gamma = run.network(), run.config.agent.gamma
    if not policy.task.action.discrete:
        raise InputError(f"{run.path}: fitted Q evaluation needs Discrete actions.")
    coordinator = Coordinator(Ranks())
    data = load_data(
        run.config.dataset,
        coordinator,
        console,
        policy.task,
        f"the policy of {run.path}",
        policy.task,
        masks=policy.task.masked,
    )
    store = data.store(policy.frame_stack)
    updates = updates or int(np.clip(_HORIZONS * _TARGET_PERIOD / max(1 - gamma, 1e-9), *_UPDATE_RANGE))
    firsts, logged, cut_short = _logged_returns(store, gamma)
    # Regression is easier on values near 1, whatever the unit of the rewards.
    scale = max(float(np.sqrt(np.mean(logged**2))), float(np.abs(store.arrays["reward"]).max()), 1e-12)
    plan = DevicePlan.agree(coordinator.ranks, run.claim_device())
    agent, seed = _FittedQ(policy, scale), run.config.seed
    network = agent.network(policy.task, policy.frame_stack, int(seeds(seed, "weights")[0]))
    learner = Learner(network, agent.optimizer, updates, plan, Reducer(), seed=seed)
    statistics = ObservationStatistics(network, coordinator.ranks)
    statistics.observe(store.arrays, store.usable_slots() - 1)
    statistics.apply(network, learner.target)
    feed, history = plan.feed(run.config, store, policy.task, _ROUND_UPDATES, coordinator.ranks), []
    infer = BatchedInference(policy, functools.partial(agent.policy_value, network), feed.observations)

    def look(slots: np.ndarray) -> dict[str, np.ndarray]:
        return infer(store.frame_slots(*store.locate(slots)), store.masks(slots))

    with console.task("fitted Q evaluation") as show, contextlib.closing(feed):
        for done in _fit(learner, feed, store, updates, seed):
            show(done / updates)
            if done >= updates * 0.75:
                history.append(scale * float(look(firsts)["value"].mean()))
    steps = _thinned(store.usable_slots())
    agreement = float(np.mean(look(steps - 1)["action"] == store.arrays["action"][steps]))
    return {
        "estimated_return": history[-1],
        "logged_return": float(logged.mean()),
        "gamma": gamma,
        "episodes": len(logged),
        "action_agreement": agreement,
        "updates": updates,
        "caveats": _caveats(agreement, np.ptp(history) / scale, cut_short, data.dataset, run),
    }


class _FittedQ(DQN):
    """Squared error, because the mean is wanted; unclipped rewards, because the true return is."""

    def __init__(self, policy: Network, scale: float) -> None:
        own, small = policy.settings, policy.name == "mlp"
        shape = {
            "network": own.network,
            "hidden_units": None if small else own.hidden_units,
            "layer_norm": True,
        }
        rest = {
            "gamma": own.gamma,
            "standardize": small or own.standardize,
            "target_period_updates": _TARGET_PERIOD,
        }
        super().__init__(AgentSettings.model_validate(shape | rest))
        self._policy, self._scale, self.batch_size = policy, scale, 256 if small else 32
        self.optimizer = OptimizerSettings(learning_rate=1e-3 if small else 1e-4, schedule="linear")

    def policy_value(self, network: Network, observation: Any, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        action = self._policy.act(observation, mask).action
        return {"action": action, "value": of_action(network(observation).q, action)}

    def loss(self, networks: Networks, batch: Batch, key: Key) -> Loss:
        later = self.policy_value(networks.target, batch.next_observation, batch.next_mask)["value"]
        target = tf.stop_gradient(batch.reward / self._scale + batch.discount * later)
        losses = huber(target - of_action(networks.online(batch.observation).q, batch.action), None)
        return Loss(losses, losses, {})


def _fit(learner: Learner, feed: Feed, store: Store, updates: int, seed: int) -> Iterator[int]:
    """Yields the number of updates done, after each round."""
    size, gamma = learner.network.agent.batch_size, learner.network.settings.gamma
    if feed.mirror:
        feed.mirror.catch_up()
    for start in range(0, updates, _ROUND_UPDATES):
        numbers = np.arange(start, min(start + _ROUND_UPDATES, updates))
        drawn = store.transitions(
            *draw_uniformly(store, seed, numbers[:, None], np.arange(size)), gamma, 1, None
        )
        drawn.columns["weight"] = np.full((len(numbers), size), 1 / size, np.float32)
        with contextlib.closing(feed.chunks(drawn)) as chunks:
            for chunk, count in chunks:
                if learner.learn(chunk, count, range(size), size, False).not_finite:
                    raise JobError("Fitted Q evaluation diverged: the log says too little about this policy.")
        yield start + len(numbers)


def _logged_returns(store: Store, gamma: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Slots of first observations, each episode's discounted return, and how much of a return may be missing."""
    kinds = store.arrays["kind"]
    steps = np.flatnonzero(kinds)
    begins = np.flatnonzero(kinds[steps - 1] == NO_STEP)
    lengths = np.diff(begins, append=len(steps))
    age = np.arange(len(steps)) - np.repeat(begins, lengths)
    returns = np.add.reduceat(store.arrays["reward"][steps] * gamma**age, begins)
    unfinished = kinds[steps[begins + lengths - 1]] != TERMINAL
    return _thinned(steps[begins] - 1), returns, float(np.mean(unfinished * gamma**lengths))


def _thinned(slots: np.ndarray) -> np.ndarray:
    return slots[:: -(-len(slots) // _MAX_STATES)]


def _caveats(agreement: float, drift: float, cut_short: float, dataset: Dataset, run: SavedRun) -> list[str]:
    caveats = ["The estimate holds only where the log has tried the policy's actions, and has no error bar."]
    if agreement < _LOW_AGREEMENT:
        caveats.append(f"The policy takes the logged action in only {agreement:.0%} of the steps.")
    if drift > _UNSETTLED:
        caveats.append("The estimate was still moving in the last quarter of the fit. Raise --updates.")
    if cut_short > _UNSETTLED:
        caveats.append(
            "Episodes that were cut short end the logged return, while the estimate counts what would follow."
        )
    if dataset.has_fingerprint((read_summary(run.path) or {}).get("dataset_fingerprint")):
        caveats.append("The policy was trained on this same log, which flatters it. Prefer another.")
    return caveats
