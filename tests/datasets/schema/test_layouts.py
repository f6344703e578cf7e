"""Logs whose rows hold the previous action or reward, or whose last rows hold fillers."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl import open_dataset
from tests.datasets.samples import SAMPLES, steps_of
from tests.datasets.schema.played import LIMIT, advised, transitions_in, transitions_of


def relaid(steps, layout, filler=0):
    """Returns each episode with a row for its final observation, which has the flags."""
    episodes = []
    for number, episode in steps.groupby("episode"):
        rows = np.arange(len(episode) + 1)
        columns = {"episode": number, "x": [*episode.x, episode.next_x.iloc[-1]]}
        for name, is_previous in [("action", layout == "previous_action"), ("reward", "previous" in layout)]:
            columns[name] = [filler, *episode[name]] if is_previous else [*episode[name], filler]
        columns["is_first"] = rows == 0
        columns["is_last"] = rows == len(episode)
        columns["terminated"] = columns["is_last"] & episode.terminated.any()
        episodes.append(pd.DataFrame(columns))
    return pd.concat(episodes, ignore_index=True)


LAYOUTS = ["previous_action", "previous_reward", "final_observation"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blank_fillers_settle_the_layout(save, steps, layout):
    log = save(relaid(steps, layout, np.nan).drop(columns=["is_first", "is_last"]))
    assert transitions_in(log) == transitions_of(steps)
    assert open_dataset(log).schemas[0].layout.answer == layout


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("marks", ["ids", "done"])
def test_fillers_of_zero_need_a_setting(save, steps, layout, marks):
    rows = relaid(steps, layout)
    log = rows.drop(columns=["is_first", "is_last"])
    log = save(log.drop(columns="episode").assign(done=rows.is_last) if marks == "done" else log)
    assert transitions_in(log, **advised(log, f"dataset.row_layout={layout}")) == transitions_of(steps)
    as_steps = transitions_in(log, row_layout="step")
    assert len(as_steps) == len(steps) + steps.terminated.sum()


def test_a_first_row_that_is_marked_and_holds_zeros_settles_the_layout(save, steps):
    log = save(relaid(steps, "previous_action").drop(columns="episode"))
    assert transitions_in(log) == transitions_of(steps)


def test_files_of_one_episode_each_show_their_layout_together():
    steps = steps_of(SAMPLES.parent / "meanings/previous_actions")
    assert len(steps) == 1200
    assert all(reward == (action == cue) for (cue,), action, reward, _ in steps)


def test_a_time_limit_counts_steps_and_not_rows(save, steps):
    steps = steps.assign(terminated=steps.terminated & (steps.step < LIMIT - 1))
    rows = relaid(steps, "previous_action", np.nan)
    log = save(rows[["episode", "x", "action", "reward"]].assign(done=rows.is_last))
    assert transitions_in(log, **advised(log, f"dataset.time_limit_steps={LIMIT}")) == transitions_of(steps)


def test_the_row_after_a_flag_is_a_final_observation_if_it_alone_has_no_reward(save, steps):
    rows = relaid(steps, "final_observation")
    last_steps = rows.is_last.shift(-1, fill_value=False)
    terminated = rows.terminated.shift(-1, fill_value=False)
    log = rows[["x", "action", "reward"]].assign(terminated=terminated, truncated=last_steps & ~terminated)
    assert transitions_in(save(log)) == transitions_of(steps)


def test_propensities_move_with_their_actions(save, steps):
    rows = relaid(steps, "previous_action", np.nan)
    log = save(rows.assign(propensity=(rows.action + 1) / 6))
    for episode in open_dataset(log).episodes():
        assert episode.propensities == pytest.approx((episode.actions + 1) / 6)


def test_the_label_of_a_filler_is_no_action(steps):
    rows = relaid(steps, "previous_action", -1)
    labels = rows.action.map({-1: "start", 0: "a", 1: "b", 2: "c"})
    log = rows.assign(action=labels, reward=rows.reward.where(~rows.is_first, 0))
    assert open_dataset(log).action_spec.labels == ("a", "b", "c")


def test_a_rule_that_always_begins_by_waiting_for_no_reward_is_a_log_of_steps(save, steps):
    action = 1 * (steps.step > 3)
    steps = steps.assign(x=steps.step, next_x=steps.step + 1, action=action, reward=action * steps.reward)
    assert transitions_in(save(steps.drop(columns="step"))) == transitions_of(steps)


def test_a_fixed_rota_that_opens_with_zeros_is_a_log_of_steps(save, steps):
    steps = steps.assign(action=steps.step % 2, reward=steps.step % 6)
    assert transitions_in(save(steps.drop(columns="next_x"))) == transitions_of(steps[~steps.truncated])
