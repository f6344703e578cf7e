"""Updates recurrent agents from the same five sequences, however many ranks share them."""

import json
import sys

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.replay.sequence_replay import Windows
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import TaskSpec
from tests.programs.one_batch import CNN_TASK, TASK, learner_of, strategy_of
from tests.programs.result import hand_over
from tests.support.jobs import SUPPORT
from tests.support.memory import buffer_of
from tests.support.networks import arrays_of

SEQUENCES, STEPS = 5, 4
BOX_TASK = TaskSpec(TASK.observation, box_action([2], [0, 0], [2, 2]))
CASES = {
    "r2d2": ("r2d2", TASK, []),
    "iqn": ("r2d2", TASK, ["agent.head=implicit", "agent.atoms=3", "agent.noisy=true", "agent.memory=gru"]),
    "cnn": ("r2d2", CNN_TASK, ["agent.network=nature", "agent.hidden_units=[1024,8]"]),
    "own torso": ("r2d2", TASK, [f"agent.network={SUPPORT / 'memory_code.py'}:torso"]),
    "own loss": ("r2d2", TASK, [f"agent.loss={SUPPORT / 'memory_code.py'}:WithReward"]),
    "td3_bc": ("offline-td3-bc", BOX_TASK, ["agent.memory=gru", "agent.hidden_units=[8]"]),
}


def updated(name, ranks, eager):
    """Returns the change in all weights, and the priorities of all ranks."""
    tf = import_tensorflow()

    preset, task, overrides = CASES[name]
    # With this epsilon the step is proportional to the gradient; Adam's usual one would hide its scale.
    optimizer = ["optimizer.name=rmsprop", "optimizer.epsilon=1", "optimizer.learning_rate=1"]
    sizes = [
        f"agent.sequence_steps={STEPS}",
        f"train.batch_size={SEQUENCES * STEPS}",
        "agent.burn_in_steps=3",
    ]
    config = hvd_rl.load_config(preset, [*overrides, *optimizer, *sizes, f"train.eager={eager}"])
    samples = share(SEQUENCES, ranks.size, ranks.rank)
    learner, loop = learner_of(config, task, strategy_of(config, ranks), samples, SEQUENCES)
    assert learner.review_user_code(ranks if ranks.size > 1 else None) == []
    size = learner.network.recurrent.size
    buffer = buffer_of(task, [3, 9, 1, 6], size)
    positions = np.array([[1, 7, 13, 15, 22]])[:, samples.start : samples.stop]
    columns, frames = Windows.of(buffer, config, size).cut(0 * positions, positions)
    columns["weight"] = np.float32([[0.1, 0.3, 0.2, 0.25, 0.15]])[:, samples.start : samples.stop]
    columns["frames"] = buffer.observations(["observation"], frames["frames"])
    before = arrays_of(learner.network)
    outcome = loop.run(tf.nest.map_structure(tf.constant, columns), 1, False)
    change = [(new - old).ravel() for new, old in zip(arrays_of(learner.network), before, strict=True)]
    priorities = np.concatenate(ranks.gather(outcome.priorities[0].tolist()))
    return np.concatenate(change).tolist(), priorities.tolist()


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    hand_over({name: updated(name, ranks, eager) for name, eager in json.loads(sys.argv[1]).items()})
