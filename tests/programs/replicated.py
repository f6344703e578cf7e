"""Updates learners from the same batches, alone and as replicas on eight logical CPUs.

Takes {name: [way, preset, overrides]}, and hands over both results of each.
"""

import json
import sys

import numpy as np

import hvd_rl
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_replicas
from tests.programs import halting
from tests.programs.one_batch import BATCH, CPU, TASK, UPDATES, batches_for, chunk_of, learner_of, strategy_of
from tests.programs.one_box_batch import BOX_TASK
from tests.programs.result import hand_over

REPLICAS, UNEVEN_BATCH = 8, 13


def replicated(placement, eager, one_program=False):
    """Returns a strategy for these devices. With `one_program` it is a TPU's, where a replica's number is a tensor."""
    from hvd_rl.learner.mirrored import MirroredStrategy, TpuStrategy
    from hvd_rl.learner.xla_plan import Execution

    execution = Execution(placement, masked=True, eager=eager)

    class OneProgram(TpuStrategy):
        distribution = MirroredStrategy(execution).distribution

    return OneProgram(execution) if one_program else MirroredStrategy(execution)


def chunk_for(config, size):
    """Returns a chunk and its task.

    Samples weigh differently, except for the user's layers, whose activity penalties take no weights.
    """
    generator = np.random.default_rng(1)
    columns = batches_for(make_agent(config.agent))
    box = "box_envs" in (config.env.factory or "")
    if box:
        columns["action"] = generator.random((UPDATES, BATCH, 3), np.float32)
    if ":" not in config.agent.network:
        columns["weight"] *= 0.5 + generator.random((UPDATES, BATCH), np.float32)
    chunk = chunk_of(columns, range(size))
    return chunk, BOX_TASK if box else TASK


def updated(config, strategy, size):
    chunk, task = chunk_for(config, size)
    learner, loop = learner_of(config, task, strategy, range(size), size)
    warnings = learner.review_user_code(Ranks() if strategy.splits_batches else None)
    before = learner.state_dict()
    outcome = loop.run(chunk, UPDATES, False)
    weights = [*learner.network.weights, *learner.target.weights, *learner.learned_weights()]
    all_copies = [getattr(weight.value, "values", [weight.value]) for weight in weights]
    return {
        "change": {name: (new - before[name]).ravel().tolist() for name, new in learner.state_dict().items()},
        "priorities": outcome.priorities.tolist(),
        "metrics": outcome.metrics,
        "warnings": warnings,
        "devices": sorted({len({copy.device for copy in copies}) for copies in all_copies}),
        "copies_equal": all(
            (copy.numpy() == copies[0].numpy()).all() for copies in all_copies for copy in copies
        ),
    }


def compared(placement, way, preset, overrides):
    if way == "halting":
        eager = "train.eager=true" in overrides
        return [
            halting.outcomes(preset, Ranks(), True, eager, strategy)
            for strategy in (None, replicated(placement, eager))
        ]
    config = hvd_rl.load_config(preset, overrides)
    size = BATCH if way == "equal" else UNEVEN_BATCH
    strategies = strategy_of(config), replicated(placement, config.train.eager, one_program=way == "equal")
    return [updated(config, strategy, size) for strategy in strategies]


if __name__ == "__main__":
    placement = claim_replicas(REPLICAS, CPU.threads)
    hand_over({name: compared(placement, *case) for name, case in json.loads(sys.argv[1]).items()})
