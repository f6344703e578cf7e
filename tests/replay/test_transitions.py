"""From a real actor process to the tensors that the learner gets, against a naive list."""

import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hvd_rl
from hvd_rl.actors.collector import Collector
from hvd_rl.actors.policy_inputs import Decisions
from hvd_rl.actors.pool import ActorPool
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.input_pipeline import InputPipeline
from hvd_rl.replay.replay_sampler import ReplaySampler
from hvd_rl.specs.rows import row_columns
from tests.support.envs import Counting
from tests.support.jobs import factory

GAMMA = 0.5
ENVS = 3


def action_index(observation):
    return observation.sum(-1).astype(np.int32) % 3


def naive_transitions(index, endings, steps, capacity, stack, n_step):
    """Plays one env by hand, and returns the transitions that its ring should hold, by their observation."""
    env = Counting(endings, index)
    episodes = [{"seen": [env.reset(seed=0)[0].copy()], "rewards": [], "terminal": False}]
    for _ in range(steps):
        episode = episodes[-1]
        observation, reward, episode["terminal"], truncated, _ = env.step(
            action_index(episode["seen"][-1]) - 1
        )
        episode["seen"].append(observation.copy())
        episode["rewards"].append(reward)
        if episode["terminal"] or truncated:
            episodes.append({"seen": [env.reset()[0].copy()], "rewards": [], "terminal": False})
    kept = [tuple(seen) for episode in episodes for seen in episode["seen"]][-capacity:]
    transitions = {}
    for episode in episodes:
        seen, rewards = episode["seen"], episode["rewards"]
        padded = [np.zeros(3)] * (stack - 1) + seen
        for t in range(len(rewards)):
            end = min(t + n_step, len(rewards))
            if tuple(seen[max(t - stack + 1, 0)]) in kept:
                transitions[tuple(seen[t])] = {
                    "observation": padded[t : t + stack],
                    "action": action_index(seen[t]),
                    "reward": sum(GAMMA**k * reward for k, reward in enumerate(rewards[t:end])),
                    "discount": 0 if episode["terminal"] and end == len(rewards) else GAMMA ** (end - t),
                    "next_observation": padded[end : end + stack],
                }
    return transitions


def as_arrays(chunk):
    """Returns a chunk as NumPy arrays, with each observation's only field in place of its tuple."""
    return {
        name: np.array(column[0] if isinstance(column, tuple) else column) for name, column in chunk.items()
    }


@settings(max_examples=20)
@given(
    endings=st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=4),
    capacity=st.integers(7, 14),
    stack=st.integers(1, 4),
    n_step=st.integers(1, 5),
    rounds=st.lists(st.integers(1, 40), min_size=2, max_size=5),
    prioritized=st.booleans(),
)
def test_every_sampled_transition_matches_a_naive_list(endings, capacity, stack, n_step, rounds, prioritized):
    overrides = [f"agent.gamma={GAMMA}", f"agent.n_step={n_step}", f"replay.prioritized={prioritized}"]
    config = hvd_rl.load_config("cartpole", [*factory("Counting", endings=endings), *overrides])
    with contextlib.closing(ActorPool(env_recipe(config), range(ENVS), 2, 0, config.actors)) as pool:
        task, _ = pool.describe(threading.Event())
        pool.prepare(stack)
        buffer = ReplayBuffer.empty(row_columns(task), [capacity] * ENVS, stack, 3)
        replay = ReplaySampler(buffer, config, 100, Ranks())
        pipeline = InputPipeline(buffer, task.observation, 3, Ranks())
        done = 0
        acted_on = {}

        def choose(latest, *_):
            frames = latest.frames[0]
            acted_on.update({tuple(stacked[-1]): stacked.copy() for stacked in frames})
            return Decisions(action_index(frames[:, -1]), {}, latest.state)

        for steps in rounds:
            collector = Collector(pool, choose, range(done, done + steps), ENVS, np.zeros_like, 0)
            pool.run(collector, threading.Event())
            replay.add(*collector.rows())
            done += steps
            expected = {}
            for env in range(ENVS):
                expected |= naive_transitions(
                    env, endings, len(range(env, done, ENVS)), capacity, stack, n_step
                )
            sampled = {}
            for chunk, count in pipeline.chunks(replay.draw(range(done, done + 4))):
                columns = as_arrays(chunk)
                for place in np.ndindex(count, config.train.batch_size):
                    sample = {name: column[place] for name, column in columns.items()}
                    earlier = sampled.setdefault(tuple(sample["observation"][-1]), sample)
                    assert all((earlier[name] == sample[name]).all() for name in sample)
            assert sampled.keys() == expected.keys()
            assert len(buffer) == len(expected)
            for key, sample in sampled.items():
                assert (acted_on[key] == sample["observation"]).all()
                for name, value in expected[key].items():
                    assert sample[name] == pytest.approx(np.array(value)), name
