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
from hvd_rl.networks.agent_protocol import named_batch
from hvd_rl.networks.recurrent.unrolling import recalled_steps
from hvd_rl.replay.buffer import ReplayBuffer
from hvd_rl.replay.recurrent_inputs import follows_gap
from hvd_rl.replay.sequence_replay import SequenceReplay, Windows
from hvd_rl.specs.rows import RECURRENT_STATE, Column, row_columns
from tests.programs.one_batch import TASK
from tests.support.marks import slow
from tests.support.memory import buffer_of, memory_env

ENVS = 3
ROUND = 36
GAMMA = 0.5
SIZES = [
    f"actors.envs={ENVS}",
    f"train.round_env_steps={ROUND}",
    f"agent.gamma={GAMMA}",
    "agent.memory_units=6",
    "agent.sequence_steps=6",
    "train.eager=true",
]
VECTOR = ["env.id=CartPole-v1", "env.vectorized=true"]


class Played:
    """A network that never learns, its envs, and the recurrent state that it computed at each observation.

    No observation of these envs comes twice, so an observation's bytes serve as its key.
    """

    def __init__(self, pool, config, frames, capacity=None):
        self.pool = pool
        self.steps = 0
        self.states = {}
        task, _ = pool.describe(threading.Event())
        agent = make_agent(config.agent)
        self.network = agent.network(task, frames)
        pool.prepare(frames)
        pool.policy_inputs.use_recurrent_state(self.network.state_size)
        self._act = ActingPolicy(self.network, "/CPU:0", explore=True, seed=0, stores_steps=True)
        columns = row_columns(task) | dict(agent.columns)
        columns[RECURRENT_STATE] = Column((self.network.recurrent.size,), "float32")
        capacities = [capacity] * ENVS if capacity else agent.sampler.capacities(config, frames)
        self.buffer = ReplayBuffer.empty(columns, capacities, frames, task.action.count)
        self.frames_at = functools.partial(self.buffer.observations, ["observation"])
        self.sampler = agent.make_sampler(
            self.buffer, config, Ranks(), 100, range(ENVS), self.network, self.frames_at
        )

    def act(self, latest, *more):
        decisions = self._act(latest, *more)
        for frames, state in zip(latest.frames[0], decisions.columns[RECURRENT_STATE], strict=True):
            self.states.setdefault(frames[-1].tobytes(), state.copy())  # a waiting env is asked again
        return decisions

    def round(self):
        steps = range(self.steps, self.steps + ROUND)
        self.steps += ROUND
        collector = Collector(self.pool, self.act, steps, ENVS, constant_epsilon, 0, 0)
        self.pool.run(collector, threading.Event())
        self.sampler.add(*collector.rows())

    def batch(self, updates):
        """Returns the first update's columns, and its steps as a loss gets them."""
        drawn = self.sampler.draw(updates)
        columns = {name: column[0] for name, column in drawn.columns.items()}
        columns["frames"] = self.frames_at(drawn.frames["frames"][0])
        batch = named_batch(self.network.agent, tf.nest.map_structure(tf.constant, columns))
        return columns, recalled_steps(self.network, None, batch)


def constant_epsilon(steps):
    return np.full(steps.shape, 0.5)


def stored_actions(buffer):
    """Returns the action of every usable step, by the bytes of its observation."""
    slots = buffer.usable_slots()
    streams, positions = buffer.locate(slots)
    observations = buffer.arrays["observation"][buffer.slots(streams, positions - 1)]
    actions = buffer.arrays["action"][slots]
    return {observation.tobytes(): action for observation, action in zip(observations, actions, strict=True)}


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
        buffer = played.buffer
        gaps = 0
        successors = 0
        for number in range(10):
            if number == 4:
                os.kill(played.pool.pids[0], signal.SIGKILL)
            played.round()
            gaps += follows_gap(buffer, np.arange(len(buffer.arrays["kind"]))).sum()
            columns, steps = played.batch(range(number, number + 1))
            (stacks,) = columns["frames"]
            observations = stacks[:, played.sampler.windows.burn_in :, -1]
            sequence_steps = columns["share"].shape[1]
            states = steps["observation"].online.numpy()
            next_states = steps["next_observation"].online.numpy()
            sampled_actions = {}
            for sample, step in np.argwhere(columns["share"] > 0):
                row = sample * sequence_steps + step
                key = observations[sample, step].tobytes()
                sampled_actions[key] = columns["action"][sample, step]
                assert np.abs(states[row] - played.states[key]).max() < 1e-5
                next_key = observations[sample, columns["successor"][sample, step]].tobytes()
                if next_key in played.states:  # it is not an episode's last, or the latest
                    successors += 1
                    assert np.abs(next_states[row] - played.states[next_key]).max() < 1e-5
            assert sampled_actions == stored_actions(buffer)
        assert played.pool.restarts == 1
        assert buffer.heads.min() > 5 * 23
        assert successors > 1000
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
        network = played.network
        buffer = played.buffer
        for number in range(3):
            played.round()
            columns, steps = played.batch(range(number, number + 1))
            (stacks,) = columns["frames"]
            keys = [observation.tobytes() for observation in stacks[:, :, -1].reshape(ROUND, -1)]
            acting_states = np.stack([played.states[key] for key in keys])
            assert len(set(keys)) == ROUND
            assert steps["observation"].online.numpy() == pytest.approx(acting_states, abs=1e-5)

            # One step of acting on each successor, a time limit's final observation included.
            stored, slots = buffer.transitions(*buffer.locate(buffer.usable_slots()), GAMMA, 1, None)
            (stored_stacks,) = played.frames_at(slots["observation"])
            row_by_key = {stack[-1].tobytes(): row for row, stack in enumerate(stored_stacks)}
            rows = [row_by_key[key] for key in keys]
            reward = stored["reward"][rows]
            discount = stored["discount"][rows]
            state = np.column_stack([acting_states, stored["action"][rows], np.ones(ROUND), reward])
            next_frames = played.frames_at(slots["next_observation"][rows])
            successors = network.task.observation.join_frames(next_frames, tf)
            acted = network.act(successors, stored["next_mask"][rows], tf.constant(state.astype(np.float32)))
            value = acted.values.state_value
            assert steps["target"].numpy() == pytest.approx(reward + discount * value.numpy(), abs=1e-5)


@pytest.mark.parametrize("steps", [1, 2, 5, 8])
def test_every_step_counts_alike_also_beside_held_out_episodes(steps):
    buffer = buffer_of(TASK, [5, 3, -20, 1, -9, 14, 2, -1, 7], 2, capacity=68)
    slots = buffer.usable_slots()
    windows = Windows(buffer, steps, burn_in=2, state_size=2, gamma=GAMMA, n_step=1, reward_clip=None)
    columns, _ = windows.cut(*buffer.locate(slots))
    weights = [
        columns["share"][columns["reward"] == reward].sum() for reward in buffer.arrays["reward"][slots]
    ]
    assert weights == pytest.approx([1] * len(slots))


def test_a_priority_belongs_to_a_whole_sequence():
    buffer = buffer_of(TASK, [40], 2)
    overrides = ["train.batch_size=8", "agent.sequence_steps=8", "replay.priority_exponent=1"]
    replay = SequenceReplay(buffer, hvd_rl.load_config("r2d2", overrides), 1, Ranks(), 2)
    first = replay.draw(range(1)).columns["reward"][0, 0]
    replay.update_priorities(np.float32([[1e6]]))
    assert np.count_nonzero(replay.priorities.tree.weights > 1) in (1, 3, 4)
    assert replay.draw(range(1, 21)).columns["action"].shape == (20, 1, 8)
    assert len(buffer) == 40
    assert (replay.draw(range(1, 21)).columns["reward"][:, 0, 1] == first[1]).all()
