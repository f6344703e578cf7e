"""Gives two ranks shards of unlike size and priority, and reports the weighted mean of the rewards drawn."""

import numpy as np

import hvd_rl
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.cluster.launcher import detect_launcher
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.episodes import Episode
from hvd_rl.specs.rows import episode_rows, row_columns
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.programs.result import hand_over

ranks = Ranks(detect_launcher())
task = TaskSpec(ObservationSpec((Field((), (), "float32"),)), ActionSpec(2))
rewards = np.arange(10.0) if ranks.rank == 0 else np.arange(100.0, 130.0)
episode = Episode(
    id=0,
    observations=(np.zeros(len(rewards) + 1),),
    actions=np.zeros(len(rewards), int),
    rewards=rewards,
    terminated=True,
)
overrides = ["replay.initial_beta=1", "replay.priority_exponent=1", "agent.n_step=1", "train.batch_size=255"]
result = {}
for name in ("uniform", "prioritized"):
    config = hvd_rl.load_config("cartpole", [*overrides, f"replay.prioritized={name == 'prioritized'}"])
    buffer = ReplayBuffer.empty(row_columns(task), [100], frame_stack=1, action_count=2)
    replay = ReplaySampler(buffer, config, 1000, ranks)
    replay.add(np.zeros(len(rewards) + 1, int), episode_rows(episode, task))
    if replay.priorities:
        errors = (1 + rewards % 10) * (300 if ranks.rank == 0 else 1)
        replay.priorities.update(buffer.usable_slots(), errors)
        result["masses"] = ranks.gather(replay.priorities.tree.total)
    drawn = replay.draw(range(1000)).columns
    weighted_rewards = sum(ranks.gather(float((drawn["weight"] * drawn["reward"]).sum())))
    weights = sum(ranks.gather(float(drawn["weight"].sum())))
    result[name] = weighted_rewards / weights
hand_over(result)
