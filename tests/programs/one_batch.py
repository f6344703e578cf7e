"""Updates every agent from the same batches, however many ranks share them, and saves the weights."""

import json
import sys

import numpy as np

import hvd_rl
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import Placement, claim_device
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.cluster.tensorflow_import import import_tensorflow
from hvd_rl.specs.shares import share
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.programs.result import hand_over
from tests.support.agents import AGENTS
from tests.support.networks import arrays_of

CPU = Placement("/CPU:0", "CPU", 1)
UPDATES, BATCH, CLIP = 3, 16, 0.05
TASK = TaskSpec(ObservationSpec((Field((), (4,), "float32"),)), ActionSpec(3))
# Its dense layer is large enough to be sharded, or to travel alone.
CNN = "nature"
CNN_AGENT = "cartpole", [*AGENTS["dqn"][1], "agent.network=nature", "agent.hidden_units=[1024]"]
CNN_TASK = TaskSpec(ObservationSpec((Field((), (44, 44, 1), "float32"),)), ActionSpec(3))


def batches(replay_free, shape=(4,)):
    generator = np.random.default_rng(0)

    def floats(*shape):
        return generator.normal(size=(UPDATES, BATCH, *shape)).astype(np.float32)

    outlier = np.where(np.arange(BATCH) == 1, 30, 1).astype(np.float32)  # only rank 0 gets it
    legal = np.ones((UPDATES, BATCH, 3), bool)
    own = (
        {"log_prob": -np.abs(floats()), "target": floats() * outlier, "advantage": floats()}
        if replay_free
        else {
            "reward": floats() * outlier,
            "discount": np.abs(floats()) / 4,
            "next_observation": (floats(1, *shape),),
            "next_mask": legal,
        }
    )
    action = generator.integers(0, 3, (UPDATES, BATCH), np.int32)
    weight = np.full((UPDATES, BATCH), 1 / BATCH, np.float32)
    return own | {"observation": (floats(1, *shape),), "action": action, "mask": legal, "weight": weight}


def strategy_of(config, ranks=None, masked=False):
    """The exact sum over these ranks, or a lone replica."""
    from hvd_rl.learner.strategy import Strategy, allreduce_for
    from hvd_rl.learner.xla_plan import Execution

    return Strategy(Execution(CPU, masked, config.train.eager), allreduce_for(ranks or Ranks(), CPU))


def learner_of(config, task, strategy, samples=range(BATCH), batch_size=BATCH):
    """And its update loop."""
    learner = strategy.learner(lambda: make_agent(config.agent).network(task, 1), config.optimizer, 100)
    return learner, strategy.update_loop(learner, samples, batch_size)


def updated(name, ranks, eager, masked=False):
    """The change in all weights, the mean gradient norm, and the weights' digest."""
    tf = import_tensorflow()

    # With this epsilon the step is proportional to the gradient; Adam's usual one would hide its scale.
    optimizer = [f"optimizer.max_gradient_norm={CLIP}", "optimizer.epsilon=1", "optimizer.learning_rate=1"]
    (preset, overrides), task = (CNN_AGENT, CNN_TASK) if name == CNN else (AGENTS[name], TASK)
    more = ["agent.target_period_updates=2", "optimizer.name=rmsprop", f"train.eager={eager}"]
    config = hvd_rl.load_config(preset, [*overrides, *optimizer, *more])
    own = share(BATCH, ranks.size, ranks.rank)
    learner, loop = learner_of(config, task, strategy_of(config, ranks, masked), own)
    before = arrays_of(learner.network)
    chunk = tf.nest.map_structure(
        lambda a: tf.constant(a[:, own.start : own.stop]),
        batches(name in ("pqn", "ppo", "impala"), task.observation.fields[0].shape),
    )
    outcome = loop.run(chunk, UPDATES, False)
    if ranks.direct:
        assert bool(getattr(learner.optimizers[0], "sharded_places", ())) == (name == CNN)
    elif ranks.size > 1:
        assert len(loop._allreduce._bucket_sizes) == 1 + (name == CNN and not masked)
    change = np.concatenate(
        [(new - old).ravel() for new, old in zip(arrays_of(learner.network), before, strict=True)]
    )
    return change.tolist(), outcome.metrics["gradient_norm"] / UPDATES, ranks.gather(learner.weights_sha256())


if __name__ == "__main__":
    ranks = Ranks(detect_launcher(), direct_sum="negotiated" not in sys.argv)
    claim_device(0, 1)
    hand_over({name: updated(name, ranks, eager) for name, eager in json.loads(sys.argv[1]).items()})
