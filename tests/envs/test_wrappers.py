"""The user's wrappers: applying them, and time limits and returns under them."""

import gymnasium as gym
import pytest
from gymnasium.wrappers import (
    ClipReward,
    MaxAndSkipObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformReward,
)

import hvd_rl
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.envs.from_config import env_recipe
from tests.actors.simulators import Tank
from tests.actors.stepping import episode, stepper_of, warnings_of
from tests.support import jobs

TANK = "env.factory=tests.actors.simulators:Tank"
PLUS = """
import gymnasium as gym

def plus(env, amount=1):
    return gym.wrappers.TransformReward(env, lambda reward: reward + amount)
"""


@pytest.fixture
def plus(tmp_path):
    (tmp_path / "rewards.py").write_text(PLUS)
    return f"{tmp_path / 'rewards.py'}:plus"


def configured(*overrides):
    return make_stepper(env_recipe(hvd_rl.load_config("cartpole", overrides)), [0], 0)


def test_the_configs_wrappers_are_applied_in_order_with_their_arguments(plus):
    wrappers = f"[{{{plus}: {{amount: 9}}}}, {{gymnasium.wrappers:ClipReward: {{max_reward: 12}}}}, {plus}]"
    assert episode(configured(TANK, f"env.wrappers={wrappers}"))["reward"] == 13


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("builtins:print", "gave a NoneType. It has to return the wrapped env"),
        ("{gymnasium.wrappers:ClipReward: {max_rewad: 1}}", r"ClipReward raised TypeError.*max_rewad"),
        ("gymnasium.wrappers:ClipRewad", "env.wrappers: .*ClipRewad"),
    ],
)
def test_a_wrapper_that_cannot_be_applied_is_named(wrapper, words):
    with pytest.raises(hvd_rl.InputError, match=words):
        configured(f"env.wrappers=[{wrapper}]")


def test_an_atari_game_takes_the_wrappers_of_a_single_env():
    smaller = "{gymnasium.wrappers:ReshapeObservation: {shape: [42, 168]}}"
    stepper = configured("env.id=ALE/Pong-v5", "env.max_episode_steps=3", f"env.wrappers=[{smaller}]")
    assert (episode(stepper)["observation"].shape, stepper.frame_stack) == ((42, 168), 4)


@pytest.mark.slow
def test_training_evaluation_and_the_saved_policy_all_get_the_wrappers(plus, tmp_path):
    summary = jobs.train(tmp_path / "run", *jobs.TINY, TANK, f"env.wrappers=[{plus}]", "actors.processes=1")
    assert (summary["train_return"], summary["eval_return"]) == (33, 33)
    env = hvd_rl.load_policy(tmp_path / "run", trust_code=True).make_env()
    env.reset()
    assert env.step(0)[1] == 11


@pytest.mark.parametrize("limit", [50, 500])
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: MaxAndSkipObservation(env, 2)])
def test_the_time_limit_replaces_the_one_inside_a_factorys_env(wrap, limit):
    assert episode(stepper_of(wrap(gym.make("MountainCar-v0")), max_episode_steps=limit))["length"] == limit


def test_the_time_limit_replaces_those_inside_a_vector_env():
    vector_env = gym.make_vec("MountainCar-v0", 1, "sync")  # whose own limit is 200
    assert episode(stepper_of(vector_env, max_episode_steps=250))["length"] == 250


def test_a_limit_inside_the_env_itself_is_pointed_out():
    settings = {"kwargs": {"max_steps": 4}, "ignore_keys": ("mission",), "episodes": 2}
    (warning,) = warnings_of("MiniGrid-Empty-5x5-v0", max_episode_steps=9, **settings)
    assert "env.max_episode_steps is 9, but the env itself truncates" in warning
    assert not warnings_of("MiniGrid-Empty-5x5-v0", max_episode_steps=4, **settings)


def clip(env):
    return ClipReward(env, -1, 1)


def as_costs(env):
    return TransformReward(env, lambda reward: -reward)


@pytest.mark.parametrize(
    ("wrappers", "score", "warned"),
    [
        ([RecordEpisodeStatistics, NormalizeReward], 30, []),
        ([NormalizeReward, RecordEpisodeStatistics], 30, []),
        ([NormalizeReward, clip], 30, []),
        ([RecordEpisodeStatistics, clip], 30, []),
        ([clip, RecordEpisodeStatistics], 3, []),
        ([clip], 30, []),
        ([as_costs], -30, ["Reported returns are sums of the rewards that TransformReward"]),
        ([as_costs, clip], -30, ["Reported returns are sums of the rewards that TransformReward"]),
    ],
)
def test_the_return_is_counted_where_episodes_are_recorded_and_before_normalisation(wrappers, score, warned):
    env = Tank()
    for wrap in wrappers:
        env = wrap(env)
    stepper = stepper_of(env)
    first = episode(stepper)
    second = episode(stepper)
    assert (first["score"], second["score"]) == (score, score)
    assert second["reward"] != 10, "training has to get the wrapped reward"
    for warning, start in zip(stepper.new_warnings(), warned, strict=True):
        assert warning.startswith(start)


@pytest.mark.parametrize("wrap", [gym.Wrapper, clip])
def test_a_return_that_only_the_env_knows_is_the_one_reported(wrap):
    stepper = stepper_of(wrap(Tank({"episode": {"r": 54.3}})))
    assert episode(stepper)["score"] == 54.3
    assert not stepper.new_warnings()
