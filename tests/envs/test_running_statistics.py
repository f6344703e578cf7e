"""A wrapper whose output depends on earlier episodes is refused, and its look-alikes are not."""

import contextlib
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TransformObservation, vector

import hvd_rl
from tests.actors.simulators import Tank
from tests.actors.stepping import objections_to, stepper_of, vector_stepper_of
from tests.support import jobs


class Thermostat(Tank):
    def step(self, action):
        return np.float32([self.np_random.uniform(900, 1100)]), *super().step(action)[1:]


class MovingAverage(gym.ObservationWrapper):
    def __init__(self, env, rate=0.1):
        super().__init__(env)
        self.rate = rate
        self.mean = 900.0
        self.std = 10.0
        self.count = 1000

    def observation(self, observation):
        self.mean += self.rate * (float(observation[0]) - self.mean)
        return (observation - self.mean) / self.std


class PerEpisode(MovingAverage):
    def reset(self, **options):
        self.mean = 900.0
        return super().reset(**options)


class OnlyLogs(MovingAverage):
    def observation(self, observation):
        super().observation(observation)
        return observation


class RunningRange(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = types.SimpleNamespace(low=np.inf, high=-np.inf)

    def observation(self, observation):
        self.seen.low = np.minimum(self.seen.low, observation)
        self.seen.high = np.maximum(self.seen.high, observation)
        return (observation - self.seen.low) / (self.seen.high - self.seen.low + 1)


def enclosed(env):
    statistics = {"mean": 0.0}

    def centred(observation):
        statistics["mean"] += 0.1 * (float(observation[0]) - statistics["mean"])
        return observation - statistics["mean"]

    return TransformObservation(env, centred, env.observation_space)


def frozen(env):
    env = NormalizeObservation(env)
    env.update_running_mean = False
    return env


@pytest.mark.parametrize("wrap", [NormalizeObservation, MovingAverage, RunningRange, enclosed])
def test_running_statistics_of_observations_are_refused(wrap):
    (objection,) = objections_to(gym.wrappers.RecordEpisodeStatistics(wrap(Thermostat())))
    assert "scales observations by running statistics" in objection and "agent.standardize=true" in objection


@pytest.mark.parametrize("wrap", [frozen, lambda env: MovingAverage(env, rate=0), PerEpisode, OnlyLogs])
def test_statistics_that_are_fixed_or_unused_or_of_one_episode_are_accepted(wrap):
    assert not objections_to(wrap(Thermostat()))


@pytest.mark.parametrize(
    "make",
    [
        lambda: vector.NormalizeObservation(SyncVectorEnv([Tank] * 2)),
        lambda: vector.RecordEpisodeStatistics(SyncVectorEnv([lambda: MovingAverage(Tank())] * 2)),
        lambda: AsyncVectorEnv([lambda: NormalizeObservation(Tank())]),
    ],
)
def test_they_are_found_around_and_inside_a_vector_env(make):
    with contextlib.closing(make()) as env:
        (objection,) = vector_stepper_of(env).objections
    assert "agent.standardize=true" in objection.text


class OwnRewardScale(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.running_std = 1.0

    def reward(self, reward):
        self.running_std += 0.1 * (abs(reward) - self.running_std)
        return reward / self.running_std


@pytest.mark.parametrize(("wrap", "scores_are_true"), [(NormalizeReward, True), (OwnRewardScale, False)])
def test_scaled_rewards_are_accepted_without_replay_if_scores_are_counted_beneath(wrap, scores_are_true):
    (objection,) = stepper_of(wrap(Tank())).objections
    assert "agent.normalize_rewards=true" in objection.text
    assert objection.only_with_replay == scores_are_true


@pytest.mark.slow
def test_a_new_run_is_refused_and_one_that_has_learned_so_goes_on(tmp_path, monkeypatch, capsys):
    settings = [*jobs.TINY, "env.wrappers=[gymnasium.wrappers:NormalizeObservation]"]
    with pytest.raises(hvd_rl.InputError, match=r"NormalizeObservation scales .* agent\.standardize=true"):
        jobs.train(tmp_path / "run", *settings)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("hvd_rl.training.task_setup.objections_to_training", lambda *_: [])
        jobs.train(tmp_path / "run", *settings)
    assert jobs.train(tmp_path / "run", *settings, "train.env_steps=512")["env_steps"] == 512
    assert "A new run in this env would be refused" in capsys.readouterr().err
