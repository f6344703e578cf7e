"""Updates a network with one large layer, restores that state into a new learner, and updates again."""

import sys

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.specs.shares import share
from tests.programs.one_batch import BATCH, TASK, UPDATES, batches, chunk_of, learner_of, strategy_of
from tests.programs.result import hand_over

# With this epsilon the step is proportional to the gradient, so a wrong norm would show in it.
SETTINGS = ["agent.hidden_units=[515,512]", "agent.dueling=false", "agent.layer_norm=false"]
SETTINGS += ["optimizer.epsilon=1", "optimizer.learning_rate=1", "optimizer.max_gradient_norm=0.05"]
CASES = {
    "adam": [],
    "eager": ["train.eager=true"],
    "amsgrad with decay": [
        "optimizer.name=adamw",
        'optimizer.kwargs={"amsgrad": true, "weight_decay": 0.01}',
    ],
    "rmsprop": ["optimizer.name=rmsprop"],
    "clipped by Keras": ['optimizer.kwargs={"clipnorm": 0.001}'],
}


def updated(name, ranks=None):
    ranks = ranks or Ranks()
    config = hvd_rl.load_config("cartpole", [*SETTINGS, *CASES[name]])
    samples = share(BATCH, ranks.size, ranks.rank)
    chunk = chunk_of(batches(replay_free=False), samples)
    first, first_loop = learner_of(config, TASK, strategy_of(config, ranks), samples)
    learner, loop = learner_of(config, TASK, strategy_of(config, ranks), samples)
    before = first.state_dict()
    first_loop.run(chunk, UPDATES, False)
    learner.load_state_dict(first.state_dict(), "the first")
    result = loop.run(chunk, UPDATES, False)
    return {
        "sharded": bool(getattr(learner.optimizers[0], "sharded_places", None)),
        "norm": result.metrics["gradient_norm"],
        "change": {
            key: np.ravel(new - before[key])[::37].tolist() for key, new in learner.state_dict().items()
        },
        "digests": ranks.gather(learner.weights_sha256()),
    }


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    claim_device(0, 1)
    hand_over({name: updated(name, ranks) for name in sys.argv[1:]})
