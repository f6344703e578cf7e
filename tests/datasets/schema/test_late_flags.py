"""Logs whose flags are on the first row of the next episode, as CleanRL stores them."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.schema.played import advised, transitions_in, transitions_of


def rollout(rows=240, seed=0, shortest=6):
    """Returns the steps of one env, whose walk starts near 0. The last episode is unfinished."""
    generator = np.random.default_rng(seed)
    lengths = shortest + generator.geometric(0.2, rows)
    steps = pd.DataFrame({"episode": np.arange(rows).repeat(lengths)[: rows + 1]})
    steps["step"] = steps.groupby("episode").cumcount()
    steps["x"] = (steps.step + generator.uniform(0, 0.5, rows + 1)).round(3)
    steps["action"] = generator.integers(3, size=rows + 1)
    steps["reward"] = generator.uniform(1, 2, rows + 1).round(3)
    steps["done"] = (steps.step == 0) & (steps.episode > 0)
    return steps.assign(next_x=steps.x.shift(-1), terminated=steps.done.shift(-1, fill_value=False))[:rows]


def logged(steps, *marks):
    return steps[["x", "action", "reward", "done", *marks]]


def expected(*envs):
    return transitions_of(pd.concat([steps[:-1] for steps in envs]))


@pytest.mark.parametrize("marks", [(), ("step",), ("episode",), ("episode", "step")])
def test_a_reset_before_the_flagged_row_shows_that_it_is_a_first_row(save, marks):
    steps = rollout()
    assert transitions_in(save(logged(steps, *marks))) == expected(steps)


def test_envs_that_are_stored_end_to_end_are_not_chained(save):
    envs = [rollout(seed=seed) for seed in range(4)]
    assert transitions_in(save(logged(pd.concat(envs)))) == expected(*envs)


def test_a_single_flag_needs_a_setting(save):
    steps = rollout(rows=50, shortest=30)
    log = save(logged(steps))
    assert transitions_in(log, **advised(log, "dataset.flag_row=first")) == expected(steps)
    as_named = transitions_of(steps.assign(terminated=steps.done)[:-1])
    assert transitions_in(log, flag_row="last") == as_named


def test_files_with_a_flag_each_settle_it_together(save, tmp_path):
    envs = [rollout(rows=53, seed=seed, shortest=30) for seed in range(4)]
    for number, steps in enumerate(envs):
        save(logged(steps), f"env{number}")
    assert transitions_in(tmp_path) == expected(*envs)


def test_a_stored_run_reads_the_flags_as_it_did(save):
    steps = rollout()
    as_named = transitions_of(steps.assign(terminated=steps.done)[:-1])
    assert transitions_in(save(logged(steps)), strict=False) == as_named


def test_arrays_with_an_unclear_axis_of_envs_are_told_how_to_split(tmp_path):
    zeros = np.zeros((30, 4))
    np.savez(tmp_path / "log.npz", obs=np.zeros((30, 4, 2)), actions=zeros, rewards=zeros, dones=zeros)
    with pytest.raises(InputError, match="each env or episode as a file of its own"):
        open_dataset(tmp_path / "log.npz")
