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
ON_IMAGES = {
    CNN: CNN_AGENT,
    "btr on images": ("cartpole", [*AGENTS["btr"][1], "agent.network=btr"]),
    "hadamax": ("cartpole-pqn", [*AGENTS["pqn"][1], "agent.network=hadamax"]),
}
CNN_TASK = TaskSpec(ObservationSpec((Field((), (44, 44, 1), "float32"),)), ActionSpec(3))


def batches(replay_free, shape=(4,)):
    """Returns the columns of a chunk of random batches, for observations of this shape."""
    generator = np.random.default_rng(0)

    def floats(*shape):
        return generator.normal(size=(UPDATES, BATCH, *shape)).astype(np.float32)

    outlier = np.where(np.arange(BATCH) == 1, 30, 1).astype(np.float32)  # only rank 0 gets it
    legal = np.ones((UPDATES, BATCH, 3), bool)
    agent_columns = (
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
    return agent_columns | {
        "observation": (floats(1, *shape),),
        "action": action,
        "mask": legal,
        "weight": weight,
    }


def batches_for(agent, shape=(4,)):
    """Returns `batches`, with the further columns that this agent asks for."""
    columns = batches(agent.sampler.on_policy, shape)
    generator = np.random.default_rng(2)
    ahead = (UPDATES, BATCH, agent.future_steps)
    if agent.future_steps:
        columns["future_observation"] = (generator.normal(size=(*ahead, 1, *shape)).astype(np.float32),)
        columns["future_action"] = generator.integers(0, 3, ahead, np.int32)
        columns["future_valid"] = generator.random(ahead) < 0.8
    if agent.needs_next_action:
        columns["next_action"] = generator.random((UPDATES, BATCH, 3), np.float32)
        columns["has_next_action"] = generator.random((UPDATES, BATCH)) < 0.8
    return columns


def chunk_of(columns, samples):
    """Returns these samples of every batch, as tensors."""
    tf = import_tensorflow()
    return tf.nest.map_structure(lambda column: tf.constant(column[:, samples.start : samples.stop]), columns)


def strategy_of(config, ranks=None, masked=False):
    """Returns the strategy that sums over these ranks, or that of a lone replica."""
    from hvd_rl.learner.strategy import Strategy, choose_gradient_sum
    from hvd_rl.learner.xla_plan import Execution

    return Strategy(Execution(CPU, masked, config.train.eager), choose_gradient_sum(ranks or Ranks(), CPU))


def learner_of(config, task, strategy, samples=range(BATCH), batch_size=BATCH):
    """Returns a learner and its update loop."""
    learner = strategy.learner(lambda: make_agent(config.agent).network(task, 1), config.optimizer, 100)
    return learner, strategy.update_loop(learner, samples, batch_size)


def updated(name, ranks, eager, masked=False):
    """Returns the change in all weights, the mean gradient norm, and each rank's digest of the weights."""
    # With this epsilon the step is proportional to the gradient; Adam's usual one would hide its scale.
    optimizer = [f"optimizer.max_gradient_norm={CLIP}", "optimizer.epsilon=1", "optimizer.learning_rate=1"]
    preset, overrides = (ON_IMAGES | AGENTS)[name]
    task = CNN_TASK if name in ON_IMAGES else TASK
    more = [
        "agent.target_period_updates=2",
        "agent.reset_period_updates=2",
        "optimizer.name=rmsprop",
        f"train.eager={eager}",
    ]
    config = hvd_rl.load_config(preset, [*overrides, *optimizer, *more])
    samples = share(BATCH, ranks.size, ranks.rank)
    learner, loop = learner_of(config, task, strategy_of(config, ranks, masked), samples)
    before = arrays_of(learner.network)
    chunk = chunk_of(batches_for(learner.network.agent, task.observation.fields[0].shape), samples)
    outcome = loop.run(chunk, UPDATES, False)
    if ranks.direct:
        assert bool(getattr(learner.optimizers[0], "sharded_places", ())) == (name == CNN)
    elif ranks.size > 1:
        assert len(loop._gradient_sum._bucket_sizes) == (2 if name == CNN and not masked else 1)
    change = np.concatenate(
        [(new - old).ravel() for new, old in zip(arrays_of(learner.network), before, strict=True)]
    )
    return change.tolist(), outcome.metrics["gradient_norm"] / UPDATES, ranks.gather(learner.weights_sha256())


if __name__ == "__main__":
    ranks = Ranks(detect_launcher(), direct_sum="negotiated" not in sys.argv)
    claim_device(0, 1)
    hand_over({name: updated(name, ranks, eager) for name, eager in json.loads(sys.argv[1]).items()})
