"""Runs chunks that halt midway, with the loop that CPUs take and the masked one that GPUs take."""

import sys

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.specs.shares import share
from tests.programs.one_batch import BATCH, TASK, batches, chunk_of, learner_of, strategy_of
from tests.programs.result import hand_over

DQN = "cartpole", ["agent.hidden_units=[8]", "agent.target_period_updates=2", "replay.prioritized=true"]
PPO = "cartpole-ppo", ["agent.hidden_units=[8]", "agent.max_kl=0.5"]
# Of each chunk of three: the updates asked for, whether the last rank is told to stop, and what spoils the second.
CASES = {
    "dqn": (
        DQN,
        [(3, False, None), (2, False, None), (3, True, None), (3, False, None), (3, False, "reward")],
    ),
    "ppo": (PPO, [(3, False, None), (3, False, "log_prob"), (3, False, None)]),
}


def outcomes(name, ranks, masked, eager=False, strategy=None):
    """Returns a list for each chunk: what it reported, and last all the numbers that it left."""
    (preset, overrides), chunks = CASES[name]
    config = hvd_rl.load_config(preset, [*overrides, f"train.eager={eager}"])
    samples = share(BATCH, ranks.size, ranks.rank)
    is_last_rank = ranks.rank == ranks.size - 1
    results = []
    learner, loop = learner_of(config, TASK, strategy or strategy_of(config, ranks, masked), samples)
    for count, stop, spoiled in chunks:
        columns = batches(name == "ppo")
        if name == "ppo":
            columns["log_prob"][:] = np.log(1 / 3)
        if spoiled:
            columns[spoiled][1, -1] = np.nan if spoiled == "reward" else -9
        chunk = chunk_of(columns, samples)
        outcome = loop.run(chunk, count, stop and is_last_rank)
        numbers = [*learner.state_dict().values(), outcome.priorities, list(outcome.metrics.values())]
        flat = np.concatenate([np.ravel(array) for array in numbers]).tolist()
        results.append(
            [
                outcome.updates,
                outcome.stop,
                outcome.kl_exceeded,
                outcome.not_finite,
                learner.target_copies,
                flat,
            ]
        )
    return results


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    import_tensorflow().config.experimental.enable_op_determinism()
    hand_over({name: [outcomes(name, ranks, masked) for masked in (False, True)] for name in sys.argv[1:]})
