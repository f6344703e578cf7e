"""One policy call serves all quick envs, and slow ones do not wait for each other."""

import contextlib
import threading

import numpy as np
import pytest

import hvd_rl
from hvd_rl.actors.collector import Collector
from hvd_rl.actors.policy_inputs import Decisions
from hvd_rl.actors.pool import ActorPool, Batching
from hvd_rl.envs.from_config import env_recipe
from tests.support.jobs import QUICK, factory, train


def calls_in_rounds(overrides, envs, processes, rounds):
    """Returns the policy calls of each round, and the last round's rows."""
    config = hvd_rl.load_config("cartpole", overrides)
    calls = []

    def act(latest, draws, epsilon, steps):
        calls[-1].append(steps)
        return Decisions(draws[:, 1] < 0.5, {"step": steps, "age": latest.state[:, 0]}, latest.state + 1)

    with contextlib.closing(ActorPool(env_recipe(config), range(envs), processes, 0, config.actors)) as pool:
        pool.describe(threading.Event())
        pool.prepare(1, state_size=1)
        for steps in rounds:
            calls.append([])
            collector = Collector(pool, act, steps, envs, np.zeros_like, 0)
            pool.run(collector, threading.Event())
    return calls, collector.rows()[1]


def test_a_round_takes_one_call_for_each_lockstep_with_one_actor_process_or_eight():
    rounds = range(100), range(100, 500)
    calls_of_one, rows = calls_in_rounds([], envs=8, processes=1, rounds=rounds)
    calls_of_eight, rows_of_eight = calls_in_rounds([], envs=8, processes=8, rounds=rounds)
    assert list(map(len, calls_of_one)) == list(map(len, calls_of_eight)) == [13, 50]
    assert all(np.array_equal(rows[name], rows_of_eight[name]) for name in rows.keys() - {"env"})
    # Each step has the columns that were decided for it, and the agent's state starts anew with each episode.
    steps = rows["kind"] != 0
    assert sorted(rows["step"][steps]) == list(rounds[1])
    assert rows["ended"].any()
    assert np.array_equal(rows["age"][steps], rows["length"][steps] - 1)


def test_a_slow_env_does_not_hold_a_quick_one_back():
    calls, _ = calls_in_rounds(factory("Uneven"), envs=2, processes=2, rounds=[range(8), range(8, 28)])
    quick, slow = np.transpose(calls[1])
    assert slow[quick == 26].min() < 19, "env 0 takes its last step while env 1 is in the first half"


@pytest.mark.parametrize(
    ("answer", "call", "wait"), [(0.002, 0.0005, np.inf), (0.05, 0.0005, 0), (0.05, 0.004, 0.008)]
)
def test_a_simulator_counts_as_quick_by_its_answers(answer, call, wait):
    batching = Batching(known_quick=False)
    for seconds in [3.0, *[call] * 50]:  # the first call compiles
        batching.record_policy_call(seconds)
        batching.record_answer(answer)
    assert batching.wait_seconds == wait


@pytest.mark.slow
def test_the_weights_of_a_noisy_agent_do_not_depend_on_the_number_of_actor_processes(tmp_path):
    settings = *QUICK, "agent.name=rainbow", "train.env_steps=512"
    one, four = (train(tmp_path / str(count), *settings, f"actors.processes={count}") for count in (1, 4))
    assert one["weights_sha256"] == four["weights_sha256"]
