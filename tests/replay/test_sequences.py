"""From real actors to what a loss gets: stored sequences give what acting gave, step by step."""

import contextlib
import functools
import os
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.actors.collector import Collector
from hvd_rl.actors.pool import ActorPool
from hvd_rl.agents.registry import make_agent
from hvd_rl.cluster.collectives import Ranks
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.networks.acting.policy import ActingPolicy
from hvd_rl.networks.recurrent.unrolling import recalled_steps
from hvd_rl.plugins.losses import named_batch
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.histories import follow_gaps
from hvd_rl.replay.sequence_replay import SequenceReplay, Windows
from hvd_rl.specs.rows import MEMORY, Column, row_columns
from tests.programs.one_batch import TASK
from tests.support.marks import slow
from tests.support.memory import memory_env, store_of

ENVS, ROUND, GAMMA = 3, 36, 0.5
SIZES = [
    f"actors.envs={ENVS}",
    f"train.round_env_steps={ROUND}",
    f"agent.gamma={GAMMA}",
    "agent.memory_units=6",
]
SIZES += ["agent.sequence_steps=6", "train.eager=true"]
VECTOR = ["env.id=CartPole-v1", "env.vectorized=true"]


class Played:
    """A network that never learns, its envs, and what it computed at each observation, which never comes twice."""

    def __init__(self, pool, config, frames, capacity=None):
        self.pool, self.config, self.steps, self.states = pool, config, 0, {}
        task, _ = pool.describe(threading.Event())
        agent = make_agent(config.agent)
        self.network = network = agent.network(task, frames)
        pool.prepare(frames)
        pool.policy_inputs.use_recurrent_state(network.state_size)
        self._act = ActingPolicy(network, "/CPU:0", explore=True, seed=0, stores=True)
        columns = (
            row_columns(task) | dict(agent.columns) | {MEMORY: Column((network.recurrent.size,), "float32")}
        )
        capacities = [capacity] * ENVS if capacity else agent.sampler.capacities(config, frames)
        self.buffer = ReplayBuffer.empty(columns, capacities, frames, task.action.count)
        self.frames_at = functools.partial(self.buffer.observations, ["observation"])
        self.sampler = agent.make_sampler(
            self.buffer, config, Ranks(), 100, range(ENVS), network, self.frames_at
        )

    def act(self, latest, *more):
        decisions = self._act(latest, *more)
        for frames, state in zip(latest.frames[0], decisions.columns[MEMORY], strict=True):
            self.states.setdefault(frames[-1].tobytes(), state.copy())  # a waiting env is asked again
        return decisions

    def round(self):
        steps, self.steps = range(self.steps, self.steps + ROUND), self.steps + ROUND
        collection = Collector(self.pool, self.act, steps, ENVS, lambda s: np.full(s.shape, 0.5), 0, 0)
        self.pool.run(collection, threading.Event())
        self.sampler.add(*collection.rows())

    def batch(self, updates):
        """The first update's columns, and its steps as a loss gets them."""
        columns, frames = (
            {name: own[0] for name, own in part.items()} for part in self.sampler.draw(updates)
        )
        columns["frames"] = self.frames_at(frames["frames"])
        batch = named_batch(self.network.agent, tf.nest.map_structure(tf.constant, columns))
        return columns, recalled_steps(self.network, None, batch)


@contextlib.contextmanager
def playing(preset, overrides, frames, capacity=None):
    config = hvd_rl.load_config(preset, [*SIZES, *overrides])
    with contextlib.closing(ActorPool(env_recipe(config), range(ENVS), 1, 0, config.actors)) as pool:
        yield Played(pool, config, frames, capacity)


@pytest.mark.parametrize(
    ("overrides", "frames"),
    [
        ([*memory_env("Noise"), "agent.burn_in_steps=4", "agent.n_step=3"], 3),
        ([*VECTOR, "agent.memory=gru", "agent.burn_in_steps=0", "agent.n_step=1"], 1),
        slow([*VECTOR, "agent.burn_in_steps=9", "agent.sequence_steps=3", "replay.prioritized=false"], 2),
    ],
)
def test_replayed_sequences_recall_what_acting_did(overrides, frames):
    """The rings wrap five times, an actor dies, and a vector env's dropped steps leave gaps in its episodes."""
    with playing("r2d2", [*overrides, "train.batch_size=1200"], frames, capacity=23) as played:
        buffer, gaps, successors = played.buffer, 0, 0
        for number in range(10):
            if number == 4:
                os.kill(played.pool.pids[0], signal.SIGKILL)
            played.round()
            gaps += follow_gaps(buffer, np.arange(len(buffer.arrays["kind"]))).sum()
            columns, steps = played.batch(range(number, number + 1))
            seen, length = (
                columns["frames"][0][:, played.sampler.windows.burn_in :, -1],
                columns["share"].shape[1],
            )
            now, later = (steps[name].online.numpy() for name in ("observation", "next_observation"))
            found = {}
            for sample, step in np.argwhere(columns["share"] > 0):
                row, own = sample * length + step, seen[sample, step].tobytes()
                found[own] = columns["action"][sample, step]
                assert np.abs(now[row] - played.states[own]).max() < 1e-5
                following = seen[sample, columns["successor"][sample, step]].tobytes()
                if following in played.states:  # it is not an episode's last, or the latest
                    successors += 1
                    assert np.abs(later[row] - played.states[following]).max() < 1e-5
            slots = buffer.usable_slots()
            streams, positions = buffer.locate(slots)
            observed = buffer.arrays["observation"][buffer.slots(streams, positions - 1)]
            assert found == {
                own.tobytes(): action
                for own, action in zip(observed, buffer.arrays["action"][slots], strict=True)
            }
        assert (played.pool.restarts, buffer.heads.min() > 5 * 23, successors > 1000) == (1, True, True)
        assert bool(gaps) == (overrides[0] == VECTOR[0])


@pytest.mark.parametrize(
    ("overrides", "frames"),
    [
        (memory_env("Noise", actions="box"), 1),
        slow([*memory_env("Noise", actions="dials"), "agent.memory=lstm", "agent.shared_torso=true"], 2),
        slow([*memory_env("Noise"), "agent.sequence_steps=1"], 1),
        slow(VECTOR, 2),
    ],
)
def test_rollouts_recall_what_acting_did_and_bootstrap_from_it(overrides, frames):
    settings = [*overrides, f"train.batch_size={ROUND}", "train.epochs=1", "agent.trace_lambda=0"]
    with playing("ppo-memory", settings, frames) as played:
        network, buffer = played.network, played.buffer
        for number in range(3):
            played.round()
            columns, steps = played.batch(range(number, number + 1))
            seen = [own.tobytes() for own in columns["frames"][0][:, :, -1].reshape(ROUND, -1)]
            acted = np.stack([played.states[own] for own in seen])
            assert len(set(seen)) == ROUND
            assert steps["observation"].online.numpy() == pytest.approx(acted, abs=1e-5)
            # One step of acting on each successor, a time limit's final observation included.
            stored, slots = buffer.transitions(*buffer.locate(buffer.usable_slots()), GAMMA, 1, None)
            rows = {
                own.tobytes(): at for at, own in enumerate(played.frames_at(slots["observation"])[0][:, -1])
            }
            rows = [rows[own] for own in seen]
            reward, discount = stored["reward"][rows], stored["discount"][rows]
            state = np.column_stack([acted, stored["action"][rows], np.ones(ROUND), reward]).astype(
                np.float32
            )
            following = network.task.observation.join_frames(
                played.frames_at(slots["next_observation"][rows]), tf
            )
            value = network.act(following, stored["next_mask"][rows], tf.constant(state)).values.state_value
            assert steps["target"].numpy() == pytest.approx(reward + discount * value.numpy(), abs=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 5, 8])
def test_every_step_counts_alike_also_beside_held_out_episodes(steps):
    buffer = store_of(TASK, [5, 3, -20, 1, -9, 14, 2, -1, 7], 2, capacity=68)
    slots = buffer.usable_slots()
    columns, _ = Windows(buffer, steps, 2, 2, GAMMA, 1, None).cut(*buffer.locate(slots))
    weights = [
        columns["share"][columns["reward"] == reward].sum() for reward in buffer.arrays["reward"][slots]
    ]
    assert weights == pytest.approx([1] * len(slots))


def test_a_priority_belongs_to_a_whole_sequence():
    buffer = store_of(TASK, [40], 2)
    overrides = ["train.batch_size=8", "agent.sequence_steps=8", "replay.priority_exponent=1"]
    replay = SequenceReplay(buffer, hvd_rl.load_config("r2d2", overrides), 1, Ranks(), 2)
    first = replay.draw(range(1)).columns["reward"][0, 0]
    replay.learned(np.float32([[1e6]]))
    assert np.count_nonzero(replay.priorities.tree.weights > 1) in (1, 3, 4)
    assert (replay.draw(range(1, 21)).columns["action"].shape, len(buffer)) == ((20, 1, 8), 40)
    assert (replay.draw(range(1, 21)).columns["reward"][:, 0, 1] == first[1]).all()
