"""Box actions need real bounds, and an action space has to stay the same."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector

import hvd_rl
from hvd_rl import InputError
from hvd_rl.envs.from_config import env_recipe
from hvd_rl.envs.space_reading import action_spec
from hvd_rl.training.envs import objections_to_training
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, rows_of, stepper_of, vector_stepper_of
from tests.support import jobs
from tests.support.marks import slow

LARGEST = np.finfo(np.float32).max


def is_refused(space, preset="ppo", **settings):
    config = hvd_rl.load_config(preset, {"env.id": "Pendulum-v1"} | settings)
    return bool(objections_to_training(config, action_spec(space), []))


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, np.inf, "f4"),
        (-LARGEST, LARGEST, "f4"),
        (-1e30, 0, "f8"),
        (0, 1e20, "f4"),
        (0, 2**31 - 1, "f4"),
        (-1e10, 1e10, "f8"),
        (-65504, 65504, "f2"),
        (np.float32([0, -np.inf]), 1, "f4"),
    ],
)
def test_a_bound_that_stands_for_infinity_is_refused_for_every_online_agent(low, high, dtype):
    space = spaces.Box(low, high, (2,), np.dtype(dtype).type)
    assert is_refused(space, "ppo") and is_refused(space, "sac")


@pytest.mark.parametrize(("low", "high"), [(0, 1e-4), (-65504, 65504), (1e9, 2e9), (0, 1e10), (-1e12, 1e12)])
def test_bounds_in_real_units_are_accepted(low, high):
    assert not is_refused(spaces.Box(low, high, (2,)))


def test_an_offline_run_needs_no_bounds():
    assert not is_refused(spaces.Box(0, np.inf, (2,)), "offline-continuous", **{"dataset.path": "log"})


@pytest.mark.parametrize(
    ("bounds", "low", "high"),
    [([-5, 2000], (0, -5), (1, 2000)), (([0.25, 10], (0.5, 20)), (0.25, 10), (0.5, 20))],
)
def test_the_setting_narrows_the_envs_own_bounds(bounds, low, high):
    recipe = env_recipe(hvd_rl.load_config("ppo", {"env.id": "x", "env.action_bounds": bounds}))
    env = Strict(spaces.Box(np.float32([0, -np.inf]), np.float32([1, np.inf])))
    action = stepper_of(env, action_bounds=recipe.action_bounds).task.action
    assert (action.low, action.high) == (low, high)


@pytest.mark.parametrize(
    ("space", "bounds", "words"),
    [
        (spaces.Discrete(2), [0, 1], "is for Box actions"),
        (spaces.Box(0, np.inf, (2,)), [5, 1], "leaves no finite range"),
        (spaces.Box(0, np.inf, (2,)), [-5, -1], "leaves no finite range"),
        (spaces.Box(0, np.inf, (2,)), [0, [1, 2, 3]], "one for each of the action's 2 elements"),
    ],
)
def test_bounds_that_do_not_fit_the_env_are_refused(space, bounds, words):
    with pytest.raises(InputError, match=words):
        stepper_of(Strict(space), action_bounds=bounds)


def test_the_bounds_beneath_clip_action_are_used():
    single = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipAction(gym.make("Pendulum-v1")))
    batch = vector.ClipAction(gym.make_vec("Pendulum-v1", 2, "sync"))
    assert stepper_of(single).task.action.high == vector_stepper_of(batch).task.action.high == (2,)


class Order(Tank):
    """One step. The best order is 500 units."""

    action_space = spaces.Box(0, np.inf, (1,))

    def step(self, action):
        return np.float32([1000]), -abs(float(action[0]) - 500) / 500, True, False, {}


def clipped_order():
    env = Order()
    env.action_space = spaces.Box(0, 2000, (1,))
    return gym.wrappers.ClipAction(env)


@pytest.mark.slow
def test_a_run_is_refused_and_with_bounds_from_its_file_finds_the_best_order(tmp_path):
    text = f"extends: sac\nactors: {{processes: 1}}\nenv:\n  factory: {__name__}:Order\n"
    short = ["train.env_steps=1500", "train.warmup_env_steps=300", "agent.hidden_units=[32,32]"]
    file = tmp_path / "order.yaml"
    file.write_text(text)
    with pytest.raises(InputError, match=r"in \[0, inf\].*env\.action_bounds=\[0,2000\]"):
        jobs.train(tmp_path / "run", *short, preset=str(file))
    file.write_text(text + "  action_bounds: [0, 2000]\n")
    jobs.train(tmp_path / "run", *short, "optimizer.learning_rate=3e-3", preset=str(file))
    assert hvd_rl.load_policy(tmp_path / "run").act(np.float32([[1000]])) == pytest.approx(500, abs=100)


class Menu(Tank):
    """Each reset draws 2 to 5 choices. With `masked`, a mask for all 5 says the same."""

    action_space = spaces.Discrete(5)

    def __init__(self, masked=False):
        super().__init__()
        self.masked = masked

    def reset(self, **options):
        observation, _ = super().reset(**options)
        self.action_space = spaces.Discrete(int(self.np_random.integers(2, 6)))
        self.step_info = {"action_mask": np.arange(5) < self.action_space.n} if self.masked else {}
        return observation, self.step_info


class Budget(Tank):
    """Each step lowers the upper bound, in place."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Box(0, 100, (1,))

    def step(self, action):
        self.action_space.high -= 1
        return super().step(action)


class Placeholder(Tank):
    """Knows its actions only from its first reset on."""

    def reset(self, **options):
        self.action_space = spaces.Discrete(7)
        return super().reset(**options)


@pytest.mark.parametrize(
    ("env", "cure"), [(Menu(), r'info\["action_mask"\]'), (Budget(), "Keep fixed bounds")]
)
def test_an_action_space_that_changes_is_refused(env, cure):
    with pytest.raises(InputError, match=f"its action space has changed from .*{cure}"):
        rows_of(stepper_of(env), 30)


@pytest.mark.parametrize(
    "make",
    [lambda: vector.RecordEpisodeStatistics(SyncVectorEnv([Menu] * 2)), slow(lambda: AsyncVectorEnv([Menu]))],
)
def test_it_is_noticed_inside_a_vector_env(make):
    with contextlib.closing(make()) as env, pytest.raises(InputError, match="its action space has changed"):
        rows_of(vector_stepper_of(env), 30)


def test_a_mask_that_says_the_same_settles_it():
    rows = rows_of(stepper_of(Menu(masked=True)), 60)
    assert set(rows["mask"].sum(axis=1)) == {2, 3, 4, 5}


def test_a_space_that_the_first_reset_sets_for_good_is_taken():
    stepper = stepper_of(Placeholder())
    assert (stepper.task.action.count, episode(stepper, action=6)["score"]) == (7, 30)
