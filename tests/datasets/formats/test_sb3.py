"""The pickle of a Stable-Baselines3 replay buffer."""

import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import SAMPLES, steps_of


class ReplayBuffer:
    """Two envs and four slots, wrapped at slot 1. Env 0 sees 1, 2, 3, 4 and env 1 sees ten times that."""

    def __init__(self, **changes):
        self.observation_space = spaces.Discrete(99)
        self.action_space = spaces.Discrete(3)
        self.pos = 1
        self.full = True
        self.handle_timeout_termination = True
        self.observations = np.array([[4, 40], [1, 10], [2, 20], [3, 30]])[..., None]
        self.next_observations = np.array([[5, 50], [2, 20], [9, 90], [4, 40]])[..., None]
        self.actions = self.observations % 3
        self.rewards = self.observations[..., 0] / 2
        self.dones = np.array([[0, 0], [0, 0], [1, 1], [0, 0]], np.float32)
        self.timeouts = self.dones * [0, 1]
        vars(self).update(changes)

    def saved(self, folder):
        (folder / "buffer.pkl").write_bytes(pickle.dumps(self))
        return folder / "buffer.pkl"


def test_each_env_has_its_own_time_line(tmp_path):
    assert steps_of(ReplayBuffer().saved(tmp_path)) == [
        *[(1, 1, 0.5, 2), (2, 2, 1, None), (3, 0, 1.5, 4), (4, 1, 2, 5)],
        *[(10, 1, 5, 20), (20, 2, 10, 90), (30, 0, 15, 40), (40, 1, 20, 50)],
    ]


def test_dict_observations_are_matched_by_key(tmp_path):
    buffer = ReplayBuffer(observation_space=spaces.Dict(b=spaces.Discrete(99), a=spaces.Box(-99, 0, (1,))))
    buffer.observations = {"b": buffer.observations, "a": -1.0 * buffer.observations}
    buffer.next_observations = {"a": -1.0 * buffer.next_observations, "b": buffer.next_observations}
    step = next(open_dataset(buffer.saved(tmp_path)).transitions())
    np.testing.assert_equal(
        [step.observation, step.next_observation], [{"a": [-1], "b": 1}, {"a": [-2], "b": 2}]
    )


def test_a_time_limit_with_an_overwritten_successor_is_dropped(tmp_path):
    buffer = ReplayBuffer(optimize_memory_usage=True, handle_timeout_termination=False, full=False, pos=3)
    assert steps_of(buffer.saved(tmp_path), time_limit_steps=3)[:3] == [
        (4, 1, 2, 1),
        (1, 1, 0.5, 2),
        (40, 1, 20, 10),
    ]


@pytest.mark.parametrize(("stored", "taken"), [([-1, 0.5], [0, 7.5]), ([0.5, 4], [0.5, 4])])
def test_continuous_actions_come_back_in_the_units_of_the_env(tmp_path, stored, taken):
    buffer = ReplayBuffer(action_space=spaces.Box(0, 10, (2,)), actions=np.tile(stored, (4, 2, 1)))
    steps = open_dataset(buffer.saved(tmp_path)).transitions()
    assert [step.action.tolist() for step in steps] == [taken] * 8


def test_compound_actions_are_refused(tmp_path):
    with pytest.raises(InputError, match="actions are compound"):
        open_dataset(ReplayBuffer(action_space=spaces.MultiDiscrete([2, 3])).saved(tmp_path))


def buffer_with(actions, low, high):
    """Returns a buffer of one env that has taken these actions in a Box of one element."""
    steps = np.arange(len(actions) + 1.0).reshape(-1, 1, 1)
    return ReplayBuffer(
        observation_space=spaces.Box(0, 999, (1,)),
        action_space=spaces.Box(low, high, (1,)),
        pos=len(actions),
        full=False,
        observations=steps,
        next_observations=steps + 1,
        actions=np.append(actions, 0).reshape(-1, 1, 1),
        **dict.fromkeys(["rewards", "dones", "timeouts"], np.zeros((len(steps), 1))),
    )


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-0.4, 0.4), (-2, 2), (0, 50), (-1, 1)])
@pytest.mark.parametrize("stores_normalized", [False, True])
def test_exploration_shows_in_which_units_a_buffer_is(tmp_path, low, high, stores_normalized):
    shares = np.random.default_rng(0).uniform(size=100)
    taken = low + shares * (high - low)
    buffer = buffer_with(2 * shares - 1 if stores_normalized else taken, low, high)
    read = [step.action[0] for step in open_dataset(buffer.saved(tmp_path)).transitions()]
    assert read == pytest.approx(taken, abs=1e-5)


def test_a_cautious_policy_in_wide_bounds_is_not_taken_for_a_normalized_one(tmp_path):
    taken = np.random.default_rng(0).normal(0, 0.3, 400)
    assert np.abs(taken).max() > 0.8
    file = buffer_with(taken[np.abs(taken) < 1], -2, 2).saved(tmp_path)
    with pytest.raises(InputError, match="actions_normalized=false"):
        open_dataset(file)


def test_a_buffer_of_hindsight_replay_gives_its_steps_with_their_real_goals():
    """It is from DQN on four flipping bits, in two envs, and its ring has wrapped. The JSON has what the envs did."""
    folder = SAMPLES.parent / "continuous"
    steps = []
    for step in open_dataset(folder / "sb3_her.pkl").transitions():
        goals = [step.observation[key].tolist() for key in ("achieved_goal", "desired_goal")]
        steps.append([*goals, step.action, step.reward, step.terminated, step.truncated])
    assert steps == json.loads((folder / "sb3_her_steps.json").read_text())
