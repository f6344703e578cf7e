"""A factory is called once. With a parameter `num_envs` it has to give a vector env, unless `env.kwargs` sets that."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from hvd_rl import InputError
from hvd_rl.envs.environments import make_single_or_vector_env
from hvd_rl.envs.recipe import EnvRecipe
from tests.actors.simulators import Tank
from tests.actors.stepping import stepper_of


def vector_with_default(calls, num_envs=8):
    calls.append(num_envs)
    return SyncVectorEnv([Tank] * num_envs)


def broken_with_default(calls, num_envs=8):
    calls.append(num_envs)
    if num_envs != 8:
        raise ValueError("no licence for that many")
    return Tank()


def single_with_default(calls, num_envs=8, seed=5):
    calls.append((num_envs, seed))
    return Tank()


def single_without_default(calls, num_envs):
    return Tank()


class LikeEnvPool(SyncVectorEnv, gym.Env):
    def __init__(self, calls, num_envs):
        super().__init__([Tank] * num_envs)


def make_three(factory, calls, **kwargs):
    recipe = EnvRecipe(factory=f"{__name__}:{factory.__name__}", kwargs={"calls": calls, **kwargs})
    return make_single_or_vector_env(recipe, index=0, count=3, seed=0)


def test_a_vector_factory_with_a_default_is_called_once_with_the_actors_share():
    calls = []
    assert make_three(vector_with_default, calls).num_envs == 3
    assert calls == [3]


def test_a_vector_env_that_is_also_an_env_counts_as_a_vector_env():
    assert make_three(LikeEnvPool, calls=[]).num_envs == 3


def test_a_factorys_exception_is_shown_though_its_default_would_have_worked():
    calls = []
    with pytest.raises(
        InputError, match=r"(?s)ValueError: no licence.*num_envs=3.*set env\.kwargs\.num_envs=8"
    ):
        make_three(broken_with_default, calls)
    assert calls == [3]


@pytest.mark.parametrize(
    ("factory", "cure"),
    [(single_with_default, "env.kwargs.num_envs=8"), (single_without_default, "env.kwargs.num_envs")],
)
def test_a_single_env_from_a_factory_with_num_envs_is_refused_with_the_cure(factory, cure):
    with pytest.raises(InputError, match=f"gave a single env for num_envs=3.* set {cure} or rename"):
        make_three(factory, calls=[])


def test_the_cure_leaves_a_factory_of_single_envs_its_own_arguments():
    calls = []
    assert isinstance(make_three(single_with_default, calls, num_envs=8), Tank)
    assert calls == [(8, 5)]


class VecNormalize:
    """Has the methods by which Stable-Baselines3's VecEnv is known."""

    def step_async(self, actions): ...

    def step_wait(self): ...


class Batched(Tank):
    def __init__(self, calls, num_envs=4):
        super().__init__()

    def reset(self, **options):
        return np.zeros((4, 1), np.float32), {}


def vec_env(calls, num_envs):
    return VecNormalize()


def test_a_vecenv_is_refused_with_the_settings_that_replace_it():
    with pytest.raises(InputError, match=r"Return the single env.* actors\.envs.* agent\.standardize=true"):
        make_three(vec_env, calls=[])


def test_a_single_env_that_steps_many_is_told_to_be_a_vector_env():
    with pytest.raises(InputError, match=r"subclass gymnasium\.vector\.VectorEnv"):
        make_three(Batched, calls=[])
    with pytest.raises(InputError, match=r"has shape \(4, 1\).* subclass gymnasium\.vector\.VectorEnv"):
        stepper_of(Batched(calls=[]))


class Flagged(Tank):
    def __init__(self, slippery=True, country="SE"):
        super().__init__()
        self.given = slippery, country


def test_the_word_no_is_false_only_for_a_parameter_that_is_a_flag():
    recipe = EnvRecipe(factory=f"{__name__}:Flagged", kwargs={"slippery": "no", "country": "NO"})
    assert make_single_or_vector_env(recipe, 0, 1, 0).given == (False, "NO")
    lake = make_single_or_vector_env(EnvRecipe("FrozenLake-v1", kwargs={"is_slippery": "no"}), 0, 1, 0)
    assert len(lake.unwrapped.P[0][1]) == 1  # an action has one outcome
