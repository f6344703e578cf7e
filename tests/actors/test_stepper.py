"""An env with the interface of the old `gym` is refused in words that say so."""

import gymnasium as gym
import numpy as np
import pytest

from hvd_rl import InputError, JobError
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, stepper_of


class OldReset(Tank):
    def reset(self):
        return np.zeros(1, np.float32)


class BareReset(Tank):
    def reset(self, **_):
        return np.zeros(1, np.float32)


class OldStep(Tank):
    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, {}


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (OldReset, InputError, "reset has to take seed="),
        (BareReset, InputError, r"return \(observation, info\)"),
        (OldStep, JobError, r"step has to return \(observation, reward, terminated"),
    ],
)
def test_the_interface_of_gym_is_named_also_beneath_a_wrapper(wrap, kind, error, words):
    with pytest.raises(error, match=words):
        episode(stepper_of(wrap(kind())))


def test_what_comes_from_gym_is_called_so():
    old = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    for env in (Strict(old), old):
        with pytest.raises(InputError, match="from `gym`, not `gymnasium`"):
            stepper_of(env)
