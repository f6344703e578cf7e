"""Logs as programs leave them: a ring buffer, a file that two jobs appended to, and a vector env's rollout."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from hvd_rl import open_dataset
from tests.datasets.schema.played import advised, played, transitions_in, transitions_of
from tests.datasets.writers import write_hdf5


@pytest.fixture(params=["npz", "h5"])
def save_buffer(request, tmp_path):
    def write(steps, arrange, **scalars):
        arrays = {"obs": steps[["x", "x"]], "actions": steps.action, "rewards": steps.reward}
        arrays |= {"terminals": steps.terminated, "timeouts": steps.truncated}
        arrays = {key: arrange(values.to_numpy()) for key, values in arrays.items()} | scalars
        if request.param == "h5":
            return write_hdf5(tmp_path / "buffer.h5", arrays)
        np.savez_compressed(tmp_path / "buffer.npz", **arrays)
        return tmp_path / "buffer.npz"

    return write


def with_known_successors(steps):
    return transitions_of(steps[steps.terminated | (steps.episode.diff(-1) == 0)])


@pytest.mark.parametrize(("name", "laps"), [("ptr", 0), ("mem_cntr", 2)])
def test_a_ring_buffer_is_read_from_its_oldest_row_on(save_buffer, steps, name, laps):
    steps = steps[: np.flatnonzero(steps.step == 3)[-1]]  # The newest row is within an episode.
    scalars = {name: 101 + laps * len(steps), "size": len(steps)}
    log = save_buffer(steps, lambda values: np.roll(values, 101, axis=0), **scalars)
    assert transitions_in(log) == with_known_successors(steps)


@pytest.mark.parametrize(("blank_rows", "scalar"), [(5, "ptr"), (5, "size"), (500, None)])
def test_the_rows_that_a_buffer_has_yet_to_fill_are_no_steps(save_buffer, steps, blank_rows, scalar):
    def padded(values):
        return np.concatenate([values, np.zeros((blank_rows, *values.shape[1:]), values.dtype)])

    log = save_buffer(steps, padded, **({scalar: len(steps)} if scalar else {}))
    assert transitions_in(log) == with_known_successors(steps)
    assert blank_rows in open_dataset(log).dropped.values()


@pytest.mark.parametrize("absent", [[], ["step"]])
def test_ids_that_start_again_in_an_appended_file_are_new_episodes(tmp_path, absent):
    jobs = [played(seed=0)[:-2], played(seed=1), played(25, seed=2)]
    for job in jobs:
        job.drop(columns=absent).to_csv(tmp_path / "log.csv", mode="a")
    assert transitions_in(tmp_path / "log.csv") == transitions_of(pd.concat(jobs))


def test_ids_that_go_on_in_a_later_export_stay_one_episode(steps):
    log = pd.concat([steps[steps.step < 4], steps[steps.step >= 4]]).drop(columns=["step", "next_x"])
    assert transitions_in(log) == with_known_successors(steps)


def dated(steps, name):
    """Returns the newest rows first, with a clock that is set back after the fourth hour."""
    hours = pd.to_timedelta(steps.step - (steps.step > 3), "h")
    times = (pd.Timestamp("2024-10-27") + hours).dt.strftime("%Y-%m-%d %H:%M")
    return steps.drop(columns=["step", "next_x"]).assign(**{name: times})[::-1].reset_index(drop=True)


@pytest.mark.parametrize("columns", [{}, {"ignore": "timestamp"}])
def test_newest_first_orders_what_the_times_do_not(steps, columns):
    log = dated(steps[steps.episode < 30], "timestamp")
    options = advised(log, "dataset.newest_first=true", columns=columns)
    assert transitions_in(log, **options) == with_known_successors(steps[steps.episode < 30])


def test_falling_dates_under_an_unusual_name_are_pointed_out(steps):
    steps = steps[steps.step < 4]
    log = dated(steps, "stichtag")
    assert transitions_in(log, **advised(log, "dataset.columns.time=stichtag")) == with_known_successors(
        steps
    )


@pytest.mark.parametrize("save", ["npz", "h5"], indirect=True)
@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("timeouts", [False, True])
def test_rows_that_pad_episodes_to_one_length_are_no_steps(save, steps, mask, timeouts):
    at_limit = steps.step == 11  # With one flag, an end there counts as the time limit.
    steps = steps.assign(terminated=steps.terminated & ~at_limit, truncated=at_limit)
    every_row = pd.MultiIndex.from_product([range(40), range(12)])
    log = steps.assign(mask=1).set_index(["episode", "step"]).astype(float).reindex(every_row, fill_value=0)
    log = log.drop(columns=["next_x", *["mask"] * (not mask), *["truncated"] * (not timeouts)])
    if mask:  # Then the padding may be anything.
        log["x"] = log["x"].where(log["mask"] == 1).ffill()
    file = save(log)
    options = {} if timeouts else advised(file, "dataset.time_limit_steps=12")
    assert transitions_in(file, **options) == with_known_successors(steps)


def saved(arrays, file):
    if file.suffix == ".npz":
        np.savez(file, **arrays)
    else:
        pd.DataFrame({name: list(values) for name, values in arrays.items()}).to_parquet(file)
    return file


def rollout(env_id, envs, mode):
    """Returns what a plain loop over a vector env saves, and which of those rows are true steps."""
    env = gym.make_vec(env_id, envs, "sync", {"autoreset_mode": mode}, max_episode_steps=25)
    env.action_space.seed(0)
    observation, _ = env.reset(seed=0)
    rows = []
    ended = np.zeros(envs, bool)
    for _ in range(410):
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        is_true = ~ended if mode == "NextStep" else terminated | ~truncated
        rows.append((observation, action, reward, after, terminated, truncated, is_true))
        observation, ended = after, terminated | truncated
    *columns, is_true = map(np.concatenate, zip(*rows, strict=True))
    names = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    return dict(zip(names, columns, strict=True)), is_true


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize(
    ("env_id", "mode"),
    [
        ("CartPole-v1", "NextStep"),
        ("Pendulum-v1", "NextStep"),
        ("Pendulum-v1", "SameStep"),
        ("CartPole-v1", "SameStep"),
    ],
)
def test_a_vector_envs_resets_are_no_transitions(tmp_path, env_id, mode, envs, suffix):
    arrays, is_true = rollout(env_id, envs, mode)
    steps = open_dataset(saved(arrays, tmp_path / f"log.{suffix}")).transitions()
    read = [(*step.observation, *step.next_observation * (not step.terminated)) for step in steps]
    true = np.hstack([arrays["obs"], arrays["next_obs"] * ~arrays["terminated"][:, None]])[is_true]
    assert sorted(read) == sorted(map(tuple, true))


def test_a_series_that_is_only_cut_into_episodes_keeps_every_step():
    x = np.random.default_rng(0).normal(size=401).cumsum().round(3)
    log = pd.DataFrame({"x": x[:-1], "action": np.arange(400) % 3, "reward": np.diff(x), "next_x": x[1:]})
    log = log.assign(
        terminated=False, truncated=log.index % 20 == 19, reward=log.reward * (log.index % 20 > 0)
    )
    assert transitions_in(log) == transitions_of(log)


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize("suffix", ["npz", "parquet"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_with_one_flag_the_time_limit_is_asked_for_and_settles_it(tmp_path, mode, envs, suffix):
    arrays, is_true = rollout("Pendulum-v1", envs, mode)
    arrays["done"] = arrays.pop("truncated") | arrays.pop("terminated")
    file = saved(arrays, tmp_path / f"log.{suffix}")
    steps = open_dataset(file, **advised(file, "dataset.time_limit_steps=25")).transitions()
    read = [(*step.observation, *step.next_observation, step.terminated) for step in steps]
    assert sorted(read) == sorted(
        (*row, False) for row in np.hstack([arrays["obs"], arrays["next_obs"]])[is_true]
    )
