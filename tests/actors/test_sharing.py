"""Games and goal envs share a process only where a trial finds that they are quick and leave each other alone."""

import contextlib
import threading

import numpy as np
import pytest

import hvd_rl
from hvd_rl.actors.collector import Collector
from hvd_rl.actors.policy_inputs import Decisions
from hvd_rl.actors.pool import ActorPool, default_processes
from hvd_rl.envs.from_config import env_recipe
from tests.support.jobs import SUPPORT

ENVS = 2


@contextlib.contextmanager
def pool_of(env, processes=None, goals=4, **kwargs):
    settings = {"env.factory": f"{SUPPORT}/{env}", "env.kwargs": kwargs, "replay.hindsight_goals": goals}
    config = hvd_rl.load_config("dqn", settings)
    recipe = env_recipe(config)
    processes = processes or default_processes(recipe, ENVS, cores=1)
    with contextlib.closing(ActorPool(recipe, range(ENVS), processes, 0, config.actors)) as pool:
        pool.describe(threading.Event())
        pool.prepare(1)
        yield pool


def rows_from(pool):
    def act(latest, draws, epsilon, steps):
        return Decisions((draws[:, 1] * 40).astype(int), {}, latest.state)

    collector = Collector(pool, act, range(200), ENVS, np.zeros_like, 0)
    pool.run(collector, threading.Event())
    return {name: column for name, column in collector.rows()[1].items() if name != "env"}


@pytest.mark.parametrize(
    ("habit", "actors"), [("none", 1), ("keeps its state in the class", ENVS), ("draws globally", ENVS)]
)
def test_the_rows_are_those_of_a_process_for_each_env(habit, actors):
    with pool_of("goal_envs.py:Neighbourly", habit=habit) as pool:
        assert len(pool.pids) == actors
        rows = rows_from(pool)
    with pool_of("goal_envs.py:Neighbourly", processes=ENVS, habit=habit) as apart:
        np.testing.assert_equal(rows, rows_from(apart))


@pytest.mark.parametrize("habit", ["crashes", "refuses", "waits"])
def test_an_env_that_fails_the_trial_trains_in_a_process_of_its_own(habit):
    with pool_of("goal_envs.py:Neighbourly", habit=habit) as pool:
        assert np.count_nonzero(rows_from(pool)["kind"]) == 200
        assert (len(pool.pids), pool.restarts, pool.found_quick) == (ENVS, 0, False)


@pytest.mark.parametrize(("env", "actors"), [("games.py:Relay", 1), ("goal_envs.py:BitFlipping", ENVS)])
def test_without_hindsight_only_games_are_tried(env, actors):
    with pool_of(env, goals=0) as pool:
        assert len(pool.pids) == actors


def test_a_fault_of_the_env_itself_is_still_reported():
    with pytest.raises(hvd_rl.InputError, match="habit"), pool_of("goal_envs.py:Neighbourly"):
        pass
