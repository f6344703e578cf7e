"""Trains a small convolutional DQN on a task with a known answer, as a job on these devices would."""

import contextlib
import math

import numpy as np
import tensorflow as tf

from hvd_rl.actors.policy_inputs import PolicyInputs
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.devices import Placement
from hvd_rl.config.settings import Config
from hvd_rl.errors import JobError
from hvd_rl.learner.strategy import Strategy
from hvd_rl.loading import load_config
from hvd_rl.networks.acting.policy import ActingPolicy
from hvd_rl.ops.host_checks import Finding
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.strategy_choice import choose_strategy

_UPDATES, _SIDE = 96, 36
_TASK = TaskSpec(ObservationSpec((Field((), (_SIDE, _SIDE), "uint8"),)), ActionSpec(2))
# Action 0 pays when the upper half is lit, and action 1 when the lower half is.
_IMAGES = np.repeat(np.eye(2, dtype=np.uint8) * 255, _SIDE * _SIDE // 2, axis=1).reshape(2, _SIDE, _SIDE)
_CURE = "Training would fail in the same way. TF_CPP_MIN_LOG_LEVEL=0 shows more."


def check_training(ranks: Ranks, placement: Placement, replicas: int = 1, *, judge_result: bool) -> Finding:
    """All ranks call this. On a device that is known to compute wrongly, it only shows that the code runs."""
    settings = ["agent.hidden_units=[32]", "optimizer.name=adam", "optimizer.learning_rate=1e-3"]
    batch = max(replicas * math.ceil(16 / replicas), ranks.size)
    config = load_config("atari", [*settings, f"train.batch_size={batch}", f"cluster.replicas={replicas}"])
    plan = DevicePlan.agree(ranks, placement)
    strategy = choose_strategy(config, ranks, plan)
    plan.require_wanted_devices(config)
    try:
        actions = ranks.gather(_train_and_act(config, ranks, plan, strategy))
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[-1].strip()
        if ranks.size == 1:
            return Finding("training", cause, "failed", _CURE)
        failure = JobError(f"Training failed on rank {ranks.rank}: {cause}\n{_CURE}")
        failure.only_on_this_rank = True  # the others may be waiting in an allreduce
        raise failure from None
    text = f"{_UPDATES} updates of a CNN and a policy call ran"
    how = f"; {strategy.description}" if placement.replicas else ""
    if not judge_result:
        return Finding("training", f"{text}; their result was not checked{how}", "warning")
    if None in actions:
        return Finding("training", f"{text}, but the replicas' weights differ{how}", "failed", _CURE)
    if actions != [[0, 1]] * ranks.size:
        return Finding("training", f"{text}, but did not learn the known answer{how}", "failed", _CURE)
    return Finding("training", f"{text}, and learned the known answer{how}")


def _train_and_act(config: Config, ranks: Ranks, plan: DevicePlan, strategy: Strategy) -> list[int] | None:
    """None if the replicas end with different weights. With a broken sum, each would learn the answer alone."""
    buffer = ReplayBuffer.empty(row_columns(_TASK), [8], 1, 2)
    for lit, action in np.ndindex(2, 2):
        episode = Episode(
            0, (_IMAGES[[lit, lit]],), np.array([action]), np.array([float(lit == action)]), True
        )
        buffer.append(np.zeros(2, np.int64), episode_rows(episode, _TASK))
    replay = ReplaySampler(buffer, config, _UPDATES, ranks)
    learner = strategy.learner(lambda: make_agent(config.agent).network(_TASK, 1), config.optimizer, _UPDATES)
    network, loop = learner.network, strategy.update_loop(learner, replay.samples, replay.batch_size)
    with contextlib.closing(plan.pipeline(config, buffer, _TASK, _UPDATES, ranks)) as pipeline:
        if pipeline.device_cache:
            pipeline.device_cache.catch_up()
        drawn = replay.draw(range(_UPDATES))
        assert drawn is not None
        for chunk, count in pipeline.chunks(drawn):
            loop.run(chunk, count, stop=False)
    copies = [getattr(weight.value, "values", []) for weight in network.weights]
    same = all(np.array_equal(copy.numpy(), own[0].numpy(), equal_nan=True) for own in copies for copy in own)
    latest, zeros = PolicyInputs(2, _TASK, 1), np.zeros(2, np.int64)
    latest.frames[0][:, 0] = _IMAGES
    act = ActingPolicy(network, plan.device, explore=False, seed=0)
    actions = act(latest, np.zeros((2, 2)), zeros, zeros).action.tolist()
    return actions if same else None
