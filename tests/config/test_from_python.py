"""Configs made of dicts, arrays, tables, classes and functions."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest

import hvd_rl
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.envs.from_config import env_recipe
from tests.actors.stepping import episode
from tests.support.jobs import ROOT


def test_dicts_mean_what_files_and_the_command_line_mean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = {
        "extends": "cartpole",
        "agent": {"gamma": np.float32(0.9)},
        "agent.hidden_units": (8, np.int64(4)),
    }
    overrides = {"env": {"kwargs": {"scale": [[np.float32(1.5), 2]]}}, "agent.initial_weights": Path("run")}
    words = [
        "agent.gamma=0.9",
        "agent.hidden_units=[8,4]",
        "env.kwargs.scale=[[1.5,2]]",
        "agent.initial_weights=run",
    ]
    assert hvd_rl.load_config(source, overrides) == hvd_rl.load_config("cartpole", words)
    assert "extends" in source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"extends": "cartpole", "agent": {"gama": 1}},), "config: unknown key agent.gama. Did you mean"),
        (("cartpole", {"agent.gamma": 2}), "overrides: agent.gamma: should be less"),
        (
            ("cartpole", {"env.kwargs.thing": object()}),
            "overrides: env.kwargs.thing: should be made of numbers",
        ),
        (("cartpole", {"env.factory": gymnasium.Env()}), "Set env.factory to the env's class"),
        (("cartpole", {"env.id": gymnasium.Env}), "Set env.factory to the env's class"),
        (("cartpole", [("seed", 1)]), "should be a dict, or texts"),
        (("offline", {"dataset.path": {"reward": 1}}), "overrides: dataset.path: A table needs columns"),
        (
            ("cartpole", {"env.kwargs.pay": {1: 2.0}}),
            "overrides: env.kwargs.pay: a dict's keys should be texts",
        ),
        (("cartpole", {"env.kwargs.cap": np.inf}), "overrides: env.kwargs.cap: should be a finite"),
        ((None,), "not a NoneType"),
        (("dqn",), "Set env.id or env.factory"),
    ],
)
def test_a_wrong_value_is_named_with_its_place(arguments, message):
    with pytest.raises(hvd_rl.InputError, match=message):
        hvd_rl.load_config(*arguments)


def test_a_table_in_memory_is_known_by_its_contents():
    def path_of(reward):
        table = {
            "episode": [0, 0],
            "level": [1, 2],
            "action": [0, 1],
            "reward": [0, reward],
            "terminated": [0, 1],
        }
        return hvd_rl.load_config("offline", {"dataset": {"path": table}}).dataset.path

    assert path_of(1) == path_of(1) != path_of(2)


def test_code_that_can_be_imported_keeps_its_name():
    wrappers = [
        gymnasium.wrappers.FlattenObservation,
        {gymnasium.wrappers.TimeLimit: {"max_episode_steps": 3}},
    ]
    env = hvd_rl.load_config("cartpole", {"env.wrappers": wrappers}).env
    assert env.id == "CartPole-v1"
    assert env.wrapper_calls[1] == ("gymnasium.wrappers.common:TimeLimit", {"max_episode_steps": 3})


def test_code_that_holds_what_cannot_be_copied_is_refused():
    numbers = (number for number in range(3))
    with pytest.raises(hvd_rl.InputError, match=r"env\.factory: it uses something that cannot be sent"):
        hvd_rl.load_config("cartpole", {"env.factory": lambda: next(numbers)})


def test_loading_a_pickled_class_leaves_the_original_as_it_is():
    """This pins the place of the tracking id in cloudpickle's private form of a class."""

    class Local(gymnasium.Env):
        def step(self, action):
            return "stepped"

    original_step = Local.step
    file, _, name = hvd_rl.load_config("cartpole", {"env.factory": Local}).env.factory.rpartition(":")
    loaded = runpy.run_path(file)[name]
    assert loaded is not Local
    assert loaded().step(0) == "stepped"
    assert Local.step is original_step


PROGRAM = """
import json, sys, gymnasium as gym, numpy as np, hvd_rl
REWARD, NAMES = float(sys.argv[1]), {"a", "b", "c", "d"}
class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}
    def step(self, action):
        return np.float32([0]), REWARD * len(NAMES), False, False, {}
class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward
gym.register("Mine-v0", Mine, max_episode_steps=2)
gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=2)
envs = [
    {"factory": Mine, "max_episode_steps": 2}, {"factory": "__main__:Mine", "max_episode_steps": 2}, {"id": "Mine-v0"},
    {"factory": lambda: gym.make("Mine-v0"), "wrappers": [Doubled]}, {"id": "Short-v0"},
]
print(json.dumps([hvd_rl.load_config("dqn", {"env": env}).env.model_dump() for env in envs]))
"""


def test_a_programs_own_envs_reach_another_process_and_are_known_again_in_its_next_run():
    def envs_of(reward, hash_seed):
        variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": hash_seed}
        return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, reward], env=variables))

    first = envs_of("1", "1")
    assert envs_of("1", "2") == first
    with_other_reward = envs_of("3", "1")
    unchanged = [before == after for before, after in zip(first, with_other_reward, strict=True)]
    assert unchanged == [False, False, False, False, True]  # only the last env does not use the reward
    rewards = []
    for env in first:
        config = hvd_rl.load_config("dqn", {"env": {key: value for key, value in env.items() if value}})
        with mock.patch.dict(gymnasium.registry):
            last = episode(make_stepper(env_recipe(config), [0], 0))
        rewards.append(last["reward"])
        assert last["length"] == 2
    assert rewards == [4, 4, 4, 8, 1]
