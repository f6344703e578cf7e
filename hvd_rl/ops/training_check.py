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
from hvd_rl.networks.network import Network
from hvd_rl.ops.host_checks import Finding
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from hvd_rl.training.device_plan import DevicePlan
from hvd_rl.training.strategy_choice import choose_strategy

_UPDATES = 96
_IMAGE_SIDE = 36
_TASK = TaskSpec(ObservationSpec((Field((), (_IMAGE_SIDE, _IMAGE_SIDE), "uint8"),)), ActionSpec(2))
# Image 0 has its upper half lit, and image 1 its lower half. The action that pays has the number of the image.
_IMAGES = np.zeros((2, _IMAGE_SIDE, _IMAGE_SIDE), np.uint8)
_IMAGES[0, : _IMAGE_SIDE // 2] = 255
_IMAGES[1, _IMAGE_SIDE // 2 :] = 255
_RIGHT_ACTIONS = [0, 1]
_ADVICE = "Training would fail in the same way. TF_CPP_MIN_LOG_LEVEL=0 shows more."


def check_training(ranks: Ranks, placement: Placement, replicas: int = 1, *, judge_result: bool) -> Finding:
    """Returns whether training ran on these devices, and learned the answer. All ranks call this together.

    Without `judge_result` it only shows that the code runs, for a device that is known to compute wrongly.
    """
    config = _make_config(ranks.size, replicas)
    plan = DevicePlan.agree(ranks, placement)
    strategy = choose_strategy(config, ranks, plan)
    plan.require_wanted_devices(config)
    try:
        actions_by_rank = ranks.gather(_train_and_act(config, ranks, plan, strategy))
    except tf.errors.OpError as error:
        cause = error.message.strip().splitlines()[-1].strip()
        if ranks.size == 1:
            return Finding("training", cause, "failed", _ADVICE)
        failure = JobError(f"Training failed on rank {ranks.rank}: {cause}\n{_ADVICE}")
        failure.only_on_this_rank = True  # the others may be waiting in an allreduce
        raise failure from None

    ran = f"{_UPDATES} updates of a CNN and a policy call ran"
    strategy_note = f"; {strategy.description}" if placement.replicas else ""
    if not judge_result:
        return Finding("training", f"{ran}; their result was not checked{strategy_note}", "warning")
    if None in actions_by_rank:
        return Finding(
            "training", f"{ran}, but the replicas' weights differ{strategy_note}", "failed", _ADVICE
        )
    if any(actions != _RIGHT_ACTIONS for actions in actions_by_rank):
        return Finding(
            "training", f"{ran}, but did not learn the known answer{strategy_note}", "failed", _ADVICE
        )
    return Finding("training", f"{ran}, and learned the known answer{strategy_note}")


def _make_config(world_size: int, replicas: int) -> Config:
    # About 16 samples, in equal parts for the replicas, and at least one for each rank.
    batch_size = max(replicas * math.ceil(16 / replicas), world_size)
    overrides = [
        "agent.hidden_units=[32]",
        "optimizer.name=adam",
        "optimizer.learning_rate=1e-3",
        f"train.batch_size={batch_size}",
        f"cluster.replicas={replicas}",
    ]
    return load_config("atari", overrides)


def _train_and_act(config: Config, ranks: Ranks, plan: DevicePlan, strategy: Strategy) -> list[int] | None:
    """Returns the trained policy's action for each image, or None if the replicas end with different weights.

    The actions alone would not show a broken sum, since each replica would then learn the answer by itself.
    """
    network = _train(config, ranks, plan, strategy)
    actions = _greedy_actions(network, plan.device)
    return actions if _replicas_agree(network) else None


def _train(config: Config, ranks: Ranks, plan: DevicePlan, strategy: Strategy) -> Network:
    buffer = _filled_buffer()
    sampler = ReplaySampler(buffer, config, _UPDATES, ranks)
    learner = strategy.learner(lambda: make_agent(config.agent).network(_TASK, 1), config.optimizer, _UPDATES)
    update_loop = strategy.update_loop(learner, sampler.samples, sampler.batch_size)
    with contextlib.closing(plan.pipeline(config, buffer, _TASK, _UPDATES, ranks)) as pipeline:
        if pipeline.device_cache:
            pipeline.device_cache.catch_up()
        drawn = sampler.draw(range(_UPDATES))
        assert drawn is not None
        for chunk, count in pipeline.chunks(drawn):
            update_loop.run(chunk, count, stop=False)
    return learner.network


def _filled_buffer() -> ReplayBuffer:
    """Returns a buffer with an episode of one step, which takes two rows, for each image and each action."""
    buffer = ReplayBuffer.empty(row_columns(_TASK), [8], 1, 2)
    for image, action in np.ndindex(2, 2):
        episode = Episode(
            id=0,
            observations=(_IMAGES[[image, image]],),
            actions=np.array([action]),
            rewards=np.array([1.0 if action == _RIGHT_ACTIONS[image] else 0.0]),
            terminated=True,
        )
        streams = np.zeros(2, np.int64)
        buffer.append(streams, episode_rows(episode, _TASK))
    return buffer


def _greedy_actions(network: Network, device: str) -> list[int]:
    """Returns the action for each image, computed as it is for two envs of an actor."""
    inputs = PolicyInputs(2, _TASK, 1)
    inputs.frames[0][:, 0] = _IMAGES
    policy = ActingPolicy(network, device, explore=False, seed=0)
    zeros = np.zeros(2, np.int64)
    return policy(inputs, np.zeros((2, 2)), zeros, zeros).action.tolist()


def _replicas_agree(network: Network) -> bool:
    for weight in network.weights:
        copies = [
            copy.numpy() for copy in getattr(weight.value, "values", [])
        ]  # only a mirrored variable has any
        if not all(np.array_equal(copy, copies[0], equal_nan=True) for copy in copies):
            return False
    return True
