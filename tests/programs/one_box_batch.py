"""Updates the agents for Box actions from the same batches, on one rank or on two of unequal shares."""

import json
import sys

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.specs.spaces import ActionSpec, TaskSpec
from tests.programs.one_batch import BATCH, TASK, UPDATES, batches_for, chunk_of, learner_of, strategy_of
from tests.programs.result import hand_over
from tests.support.agents import BOX_AGENTS
from tests.support.networks import arrays_of

BOX_TASK = TaskSpec(TASK.observation, ActionSpec(3, shape=(3,), low=(-2, 0, -np.inf), high=(2, 1, np.inf)))
SHARES = range(5), range(5, BATCH)


def log_of(episodes):
    """Returns a log of these episodes. Each has two steps, and the later ones have the larger rewards and actions."""
    sizes = np.array([0, *np.repeat(episodes, 3)], np.float32)
    depth = np.array([0, *[0, 1, 2] * len(episodes)], np.uint8)
    arrays = {"reward": sizes, "action": sizes[:, None] * np.ones(3), "kind": np.sign(depth), "depth": depth}
    return ReplayBuffer.over(arrays, 1, 3)


def updated(name, ranks, eager, *settings):
    """Returns the change in all weights, each rank's digest, and the smallest move of any trainable array.

    The weights include those that are fitted to a log.
    """
    preset, overrides = BOX_AGENTS[name]
    # With this epsilon the step is proportional to the gradient.
    optimizer = ["optimizer.name=rmsprop", "optimizer.epsilon=1", "optimizer.learning_rate=0.1"]
    more = [
        "agent.hidden_units=[8]",
        "agent.advantage_weight=1",
        "agent.q_weight=2.5",
        f"train.eager={eager}",
    ]
    config = hvd_rl.load_config(preset, [*overrides, *optimizer, *more, *settings])
    samples = SHARES[ranks.rank] if ranks.size > 1 else range(BATCH)
    learner, loop = learner_of(config, BOX_TASK, strategy_of(config, ranks), samples)
    before = arrays_of(learner.network)
    learner.network.agent.fit_to_data([learner.network, learner.target], log_of(samples), ranks)
    generator = np.random.default_rng(1)
    columns = batches_for(learner.network.agent) | {
        "action": generator.random((UPDATES, BATCH, 3), np.float32),
        "weight": np.tile(np.repeat(np.float32([0.8 / 5, 0.2 / 11]), [5, 11]), (UPDATES, 1)),
    }
    columns["observation"][0][:, :5] *= 5  # so that the shares' means of Q differ
    chunk = chunk_of(columns, samples)
    loop.run(chunk, UPDATES, False)
    change = [
        (new - old).ravel().tolist() for new, old in zip(arrays_of(learner.network), before, strict=True)
    ]
    steps = [
        max(map(abs, moved))
        for moved, weight in zip(change, learner.network.weights, strict=True)
        if weight.trainable
    ]
    return change, ranks.gather(learner.weights_sha256()), min(steps)


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    hand_over({name: updated(name, ranks, eager) for name, eager in json.loads(sys.argv[1]).items()})
