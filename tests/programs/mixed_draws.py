"""Gives two ranks unlike parts of a log and of the envs' steps, and reports what the job's batches hold."""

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

TASK = TaskSpec(ObservationSpec((Field((), (), "float32"),)), ActionSpec(200))


def buffer_of(streams):
    """Each stream is one episode, whose numbers are its steps' rewards, actions and next observations."""
    buffer = ReplayBuffer.empty(row_columns(TASK), [len(numbers) + 1 for numbers in streams], 1, 200)
    for stream, numbers in enumerate(map(np.array, streams)):
        if len(numbers):
            episode = Episode(
                id=0,
                observations=(np.append(0.0, numbers),),
                actions=numbers,
                rewards=1.0 * numbers,
                terminated=True,
            )
            buffer.append(np.full(len(numbers) + 1, stream), episode_rows(episode, TASK))
    return buffer


def mixed_sampler(played, logged, share, prioritized, ranks):
    """The log's rewards are those from 100 on. Priorities are uneven, and far higher in the log."""
    settings = ["dataset.path=log.csv", f"replay.dataset_share={share}", f"replay.prioritized={prioritized}"]
    settings += [
        "replay.initial_beta=1",
        "replay.priority_exponent=1",
        "agent.n_step=1",
        "train.batch_size=32",
    ]
    buffer = buffer_of([played, logged])
    sampler = ReplaySampler(buffer, hvd_rl.load_config("cartpole", settings), 1000, ranks)
    if prioritized:
        rewards = buffer.arrays["reward"][buffer.usable_slots()]
        sampler.priorities.update(buffer.usable_slots(), (1 + rewards % 3) * np.where(rewards >= 100, 50, 1))
    return sampler


def summary_of_draws(sampler, ranks):
    """Returns the log's share of the weight, and the weighted mean rewards of the envs' steps and of the log's."""
    drawn = sampler.draw(range(1000)).columns
    parts = [drawn["weight"] * (drawn["reward"] < 100), drawn["weight"] * (drawn["reward"] >= 100)]
    sums = [[float(weight.sum()), float((weight * drawn["reward"]).sum())] for weight in parts]
    weights, rewards = np.sum(ranks.gather(sums), axis=0).T
    return [weights[1] / weights.sum(), *(rewards / weights)]


if __name__ == "__main__":
    ranks = Ranks(detect_launcher())
    played, logged = [(range(1, 31), range(100, 110)), (range(31, 41), range(110, 200))][ranks.rank]
    hand_over(
        [summary_of_draws(mixed_sampler(played, logged, 0.25, each, ranks), ranks) for each in (False, True)]
    )
