"""Where episodes are the lives of a game, the agent learns from lives and scores are of games."""

import contextlib
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, RecordEpisodeStatistics

from hvd_rl import InputError
from hvd_rl.actors.evaluation import EvaluationDriver
from hvd_rl.actors.policy_inputs import Decisions
from hvd_rl.actors.pool import ActorPool
from hvd_rl.actors.stepping.factory import make_stepper
from hvd_rl.config.env_settings import ActorSettings
from hvd_rl.envs.recipe import EnvRecipe
from hvd_rl.specs.rows import TERMINAL
from tests.actors.stepping import episode, rows_of, stepper_of, vector_stepper_of
from tests.actors.vector_envs import Foreign
from tests.support import jobs


class Game(gym.Env):
    """Three lives of 5 steps, and 10 points a step: every game scores 150 in 15 steps."""

    observation_space = gym.spaces.Box(0, 15, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, key="lives"):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {self.key: 3}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 10.0, self.time == 15, False, {self.key: 3 - self.time // 5}


class EndAtEachLife(gym.Wrapper):
    """The learner sees an end, and the game goes on."""

    over = True

    def reset(self, **options):
        if self.over:
            self.seen, _ = self.env.reset(**options)
        return self.seen, {}

    def step(self, action):
        self.seen, reward, self.over, truncated, info = self.env.step(action)
        return self.seen, reward, self.seen[0] % 5 == 0, truncated, info


class EndsItsOwnLives(Game):
    """Needs no wrapper. Unless it `goes_on`, each reset begins a new game."""

    time = 15

    def __init__(self, key="lives", goes_on=True, tells_at_reset=True):
        super().__init__(key)
        self.goes_on = goes_on
        self.tells_at_reset = tells_at_reset

    def reset(self, *, seed=None, options=None):
        if self.time == 15 or not self.goes_on:
            self.time = 0
        return np.float32([self.time]), {self.key: 3 - self.time // 5} if self.tells_at_reset else {}

    def step(self, action):
        observation, reward, over, _, info = super().step(action)
        total = {"episode": {"r": 150.0, "l": 15}} if over else {}
        return observation, reward, self.time % 5 == 0, False, info | total


class EndsEarly(gym.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, observation[0] == 5, truncated, info


def recorded():
    return EndAtEachLife(RecordEpisodeStatistics(Game()))


GAMES = {
    "outside a recorder": recorded,
    "clipped too": lambda: ClipReward(recorded(), -1, 1),
    "inside a recorder": lambda: RecordEpisodeStatistics(EndAtEachLife(Game())),
    "without a recorder or a key": lambda: EndAtEachLife(Game(key="balls")),
    "without a wrapper": EndsItsOwnLives,
}


def game(name):
    return GAMES[name]()


def totals(rows):
    return rows[rows["ended"]][["score", "length"]].tolist()


@pytest.mark.parametrize("name", GAMES)
def test_training_ends_an_episode_with_each_life_and_scores_each_game(name):
    rows = rows_of(stepper_of(game(name)), 30)
    assert totals(rows) == [(150, 15), (150, 15)]
    assert rows["depth"][rows["kind"] == TERMINAL].tolist() == [5] * 6


@pytest.mark.parametrize("name", GAMES)
def test_evaluation_plays_whole_games_even_after_one_was_cut_short(name):
    stepper = make_stepper(EnvRecipe(factory=f"{__name__}:game", kwargs={"name": name}), [0], 0)
    assert episode(stepper)["score"] == 150
    rows_of(stepper, 7)
    assert episode(stepper)["score"] == 150


@pytest.mark.parametrize(("limit", "score", "length"), [(100, 150, 15), (10, 100, 10)])
def test_an_evaluation_counts_each_game_once(limit, score, length):
    def stay(latest, *_):
        return Decisions(np.zeros(1, int), {}, latest.state)

    recipe = EnvRecipe(factory=f"{__name__}:recorded")
    with contextlib.closing(ActorPool(recipe, range(1), 1, 0, ActorSettings())) as pool:
        pool.describe(threading.Event())
        pool.prepare(1)
        driver = EvaluationDriver(pool, stay, range(3), 0, limit, 0)
        pool.run(driver, threading.Event())
    assert [played[:3] for played in driver.episodes] == [(number, score, length) for number in range(3)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    ("make", "total"),
    [(recorded, (150, 15)), (EndsItsOwnLives, (150, 15)), (lambda: EndsItsOwnLives(goes_on=False), (50, 5))],
)
def test_a_vector_env_is_scored_alike(make, total, mode):
    found = totals(rows_of(vector_stepper_of(Foreign([make] * 2, mode, obeys_mask=True)), 40))
    assert len(found) >= 2 and set(found) == {total}


@pytest.mark.parametrize(
    "env",
    [
        EndsEarly(Game()),
        EndsItsOwnLives(goes_on=False),
        EndsItsOwnLives(goes_on=False, tells_at_reset=False),
    ],
)
def test_an_episode_whose_reset_begins_anew_is_a_game(env):
    stepper = stepper_of(env)
    assert [episode(stepper)["score"] for _ in range(2)] == [50, 50]
    assert totals(rows_of(stepper, 15)) == [(50, 5)] * 3


@pytest.mark.parametrize("env", [EndsItsOwnLives(tells_at_reset=False), EndsItsOwnLives(key="balls")])
def test_lives_that_show_only_afterwards_are_refused(env):
    with pytest.raises(InputError, match=r'info\["lives"\], from both reset and step'):
        rows_of(stepper_of(env), 20)


@pytest.mark.slow
def test_a_run_reports_the_scores_of_games(tmp_path):
    summary = jobs.train(
        tmp_path / "run", *jobs.TINY, f"env.factory={__name__}:recorded", "actors.processes=1"
    )
    assert (summary["train_return"], summary["eval_return"]) == (150, 150)
