"""An absurd reward or observation is caught at its step, and values in real units are not."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from hvd_rl import JobError
from tests.actors.stepping import rows_of, stepper_of, vector_stepper_of
from tests.support import jobs


class Script(gym.Env):
    """Gives these rewards and readings in turn, again and again."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, rewards=(1,), readings=(1,), high=np.inf, dtype=np.float32):
        self.observation_space = gym.spaces.Box(-high, high, (2,), dtype)
        self.rewards = itertools.cycle(rewards)
        self.readings = itertools.cycle(readings)
        self.first = readings[0]

    def reset(self, *, seed=None, options=None):
        return np.array([0, self.first], self.observation_space.dtype), {}

    def step(self, action):
        reading = np.array([0, next(self.readings)], self.observation_space.dtype)
        return reading, next(self.rewards), False, False, {}


def single(**script):
    return stepper_of(Script(**script))


def batched(**script):
    return vector_stepper_of(RecordEpisodeStatistics(SyncVectorEnv([lambda: Script(**script)] * 2)))


@pytest.mark.parametrize("stepper", [single, batched])
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ({"rewards": [-3, -5, -1e30]}, r"the reward is -1e\+30, which is too large"),
        ({"rewards": [0, 0, 1e18]}, r"the reward is 1e\+18"),
        ({"rewards": [-3, -5, 1e12]}, "which is absurd after values of at most 5 in size"),
        ({"readings": [1, 2, 1e13]}, r"observation\[1\] is 1e\+13, which is absurd.* finite bounds"),
        ({"readings": [0, 0, 3e38], "high": np.finfo("f").max}, r"observation\[1\] is 3e\+38"),
        ({"readings": [1, 2, -(2**63)], "dtype": np.int64}, r"observation\[1\] is -9.2"),
    ],
)
def test_an_absurd_value_is_named_with_its_env_and_step(script, words, stepper):
    with pytest.raises(JobError, match=f"env 0 .*, step 3 of its episode: .*{words}"):
        rows_of(stepper(**script), 3)


@pytest.mark.parametrize(
    "script",
    [
        {"rewards": [1e-4, -1e-4, 1e9], "readings": [1e-4, 0, 1e9]},
        {"rewards": [0, 0, 1e13]},
        {"rewards": [-1e6, 1e9, 1e12]},
        {"readings": [1_700_000_000_000_000_000], "dtype": np.int64},  # a time in nanoseconds
        {"readings": [1, 2, 1e24], "high": 1e25},
        {"readings": [1, 60000], "dtype": np.float16},
    ],
)
def test_real_units_and_jackpots_pass(script):
    assert len(rows_of(single(**script), 7)) == 8


GLITCH = """
import pathlib
import gymnasium as gym

class Glitch(gym.Wrapper):
    steps = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        mark = pathlib.Path(__file__).with_name("glitched")
        if self.steps == 100 and not mark.exists():
            mark.touch()
            reward = -1e30
        return observation, reward, *rest
"""


@pytest.mark.slow
def test_the_value_reaches_no_checkpoint_so_the_same_command_finishes(tmp_path):
    (tmp_path / "glitch.py").write_text(GLITCH)
    settings = [
        *("env.id=Pendulum-v1", f"env.wrappers=[{tmp_path}/glitch.py:Glitch]", "actors.processes=1"),
        *(
            "agent.hidden_units=[16]",
            "train.env_steps=640",
            "train.warmup_env_steps=128",
            "train.batch_size=32",
        ),
        *("evaluation.episodes=0", "checkpoint.every_seconds=0"),
    ]
    with pytest.raises(
        JobError, match=r"(?s)step 100 of its episode: the reward is -1e\+30.*same command resumes"
    ):
        jobs.train(tmp_path / "run", *settings, preset="sac")
    summary = jobs.train(tmp_path / "run", *settings, preset="sac")
    assert summary["status"] == "finished" and summary["resumed_from_updates"] > 0
