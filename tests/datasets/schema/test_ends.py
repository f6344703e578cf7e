"""Which rows form an episode, and whether the task ended with it, in tables and flat arrays alike."""

import runpy
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.schema.clues.lengths import apparent_time_limit
from tests.datasets.samples import SAMPLES, steps_of
from tests.datasets.schema.played import LIMIT, advised, played, transitions_in, transitions_of

MEANINGS = SAMPLES.parent / "meanings"
CORE = ["x", "action", "reward"]


def without_cut_steps(steps):
    """A step that meets the time limit is lost where the log lacks its successor."""
    return transitions_of(steps[~steps.truncated])


def test_a_log_with_propensities_and_unnamed_ids_is_no_bandit_log():
    log = runpy.run_path(str(SAMPLES.parents[2] / "scripts/pump_log.py"))["make_log"](0, 30)
    options = advised(log, "dataset.columns.episode=pump")
    assert [len(episode) for episode in open_dataset(log, **options).episodes()] == [39] * 30
    shuffled = pd.DataFrame(log).sample(frac=1, random_state=0)
    advised(shuffled, "dataset.columns.episode=pump")


@pytest.mark.parametrize("name", ["customer", "kunde"])
@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize("hazard", [0, 0.08])
def test_episodes_are_not_chained_across_unnamed_ids(name, by_step, hazard):
    steps = played(hazard=hazard)
    rows = steps.sort_values("step", kind="stable") if by_step else steps
    log = rows[["episode", *CORE, *(["terminated"] if hazard else [])]].rename(columns={"episode": name})
    options = advised(log, f"dataset.columns.episode={name}")
    assert transitions_in(log, **options) == without_cut_steps(steps)


def test_rows_that_nothing_marks_or_links_are_refused_unless_they_have_propensities(steps):
    log = steps[CORE].sample(frac=1, random_state=0)
    options = advised(log, "dataset.one_step=true")
    each_alone = transitions_of(steps.assign(terminated=True))
    assert transitions_in(log, **options) == each_alone
    assert transitions_in(log.assign(propensity=1 / 3)) == each_alone
    assert not open_dataset(log.assign(propensity=1 / 3)).warnings


def test_one_series_is_read_if_it_has_times(steps):
    log = steps[CORE].assign(x=steps.reward.cumsum())
    assert len(steps_of(log.assign(date=pd.date_range("2024-01-01", periods=len(log))))) == len(log) - 1
    assert len(steps_of(log, **advised(log, "dataset.consecutive_rows=true"))) == len(log) - 1


@pytest.mark.parametrize("hazard", [0, 0.04])
def test_time_limits_that_nothing_marks_show_in_the_observation(save, hazard):
    steps = played(60, hazard)
    log = save(steps[CORE].assign(terminals=steps.terminated))
    options = advised(log, f"dataset.time_limit_steps={LIMIT}")
    assert transitions_in(log, **options) == transitions_of(steps[steps.step < LIMIT - 1])


def test_envs_that_take_turns_are_refused(save):
    walks = np.random.default_rng(0).normal(size=(100, 4)).cumsum(axis=0)
    log = pd.DataFrame({"x": walks.ravel(), "action": 1, "reward": 1, "done": np.arange(400) >= 396})
    with pytest.raises(InputError, match="as if 4 envs took turns"):
        open_dataset(save(log))


def test_arrays_in_which_no_episode_ends_are_refused_unless_each_file_is_one(tmp_path):
    noise = np.random.default_rng(0).normal(size=(50, 1))
    arrays = {
        "observations": noise,
        "actions": np.ones(50, int),
        "rewards": np.ones(50),
        "terminals": np.zeros(50),
    }
    np.savez(tmp_path / "1.npz", **arrays)
    assert len(steps_of(tmp_path, **advised(tmp_path, "dataset.consecutive_rows=true"))) == 49
    np.savez(tmp_path / "2.npz", **arrays)
    assert len(steps_of(tmp_path)) == 98


@pytest.mark.parametrize("name", ["done", "terminals", "not_done"])
@pytest.mark.parametrize("hazard", [0, 0.08])
def test_one_flag_that_piles_up_at_one_length_needs_a_setting(save, name, hazard):
    steps = played(hazard=hazard)
    steps = steps.assign(terminated=steps.terminated & (steps.step < LIMIT - 1))
    ended = steps.terminated | (steps.step == LIMIT - 1)
    log = save(steps[[*CORE, "next_x"]].assign(**{name: ended != (name == "not_done")}))
    assert transitions_in(log, **advised(log, f"dataset.time_limit_steps={LIMIT}")) == transitions_of(steps)
    options = advised(log, "dataset.episode_end=terminated")
    assert transitions_in(log, **options) == transitions_of(steps.assign(terminated=ended))


def test_the_lengths_of_all_files_count_together(save, tmp_path):
    for number, episode in played(5, hazard=0).groupby("episode"):
        save(episode[CORE].assign(done=episode.truncated), str(number))
    advised(tmp_path, f"dataset.time_limit_steps={LIMIT}")


def test_longest_episodes_that_are_as_common_as_others_really_end():
    lengths = Counter(dict.fromkeys(range(4, 30), 22) | {28: 27, 30: 23})
    assert apparent_time_limit(lengths) is None
    assert apparent_time_limit(lengths + Counter({30: 60})) == 30
    assert apparent_time_limit(Counter([40, 95, 130, 190, 200, 200, 200])) == 200
    for seed in range(200):
        generator = np.random.default_rng(seed)
        for drawn in (
            generator.integers(5, 31, 600),
            generator.geometric(0.1, 600),
            generator.poisson(3, 50),
        ):
            assert apparent_time_limit(Counter(drawn.tolist())) is None


@pytest.mark.parametrize(
    "flags",
    [
        {"terminals": "ended", "timeouts": "truncated"},
        {"terminal": "ended", "done": "terminated"},
        {"terminal": "truncated", "done": "terminated"},
        {"terminals": "ended", "terminated": "terminated"},
        {"dones_float": "ended", "masks": "goes_on"},
        {"terminals": "ended", "discount": "goes_on"},
        {"discount": "goes_on"},
        {"not_terminal": "goes_on", "timeouts": "truncated"},
        {"is_terminal": "terminated", "is_truncated": "truncated"},
    ],
    ids=str,
)
def test_other_tools_flags_are_read_by_their_values(save, steps, flags):
    steps = steps.assign(ended=steps.terminated | steps.truncated, goes_on=0.99 * ~steps.terminated)
    log = save(steps[[*CORE, "next_x"]].assign(**{name: steps[source] for name, source in flags.items()}))
    assert transitions_in(log) == transitions_of(steps)
    assert not open_dataset(log).warnings


def test_a_termination_at_every_time_limit_needs_a_setting(save, steps):
    log = save(steps.assign(terminated=steps.terminated | steps.truncated))
    assert transitions_in(log, **advised(log, f"dataset.time_limit_steps={LIMIT}")) == transitions_of(steps)


def test_flags_that_the_lengths_show_to_be_swapped_need_a_setting(save, steps):
    log = save(steps[[*CORE, "next_x"]].assign(terminated=steps.truncated, truncated=steps.terminated))
    options = advised(log, "dataset.columns.terminated=truncated dataset.columns.truncated=terminated")
    assert transitions_in(log, **options) == transitions_of(steps)
    options = advised(log, "dataset.columns.terminated=terminated")
    assert transitions_in(log, **options) == transitions_of(steps.assign(terminated=steps.truncated))


@pytest.mark.parametrize("file", ["transitions.npz", "trajectories.npz", "trajectories.csv"])
def test_a_discount_of_zero_is_the_termination(file):
    starts = [n for n in range(15) if n % 5 < 4]
    assert steps_of(MEANINGS / file) == [([n], n % 2, 1, None if n % 5 == 3 else [n + 1]) for n in starts]


@pytest.mark.parametrize("name", ["discount", "alive"])
def test_a_flag_that_means_goes_on_is_not_taken_for_its_opposite(save, steps, name):
    log = save(steps[[*CORE, "next_x"]].assign(**{name: 1 * ~steps.terminated}))
    with pytest.raises(InputError, match=f"dataset.columns.continues={name}"):
        open_dataset(log, columns={"terminated": name})
    assert transitions_in(log, columns={"continues": name}) == transitions_of(steps)


@pytest.mark.parametrize(("name", "role"), [("churned", "terminated"), ("active", "continues")])
def test_an_outcome_under_another_name_has_to_be_named(save, steps, name, role):
    log = save(steps[["episode", *CORE]].assign(**{name: steps.terminated == (role == "terminated")}))
    assert transitions_in(log, **advised(log, f"dataset.columns.{role}={name}")) == without_cut_steps(steps)


def test_an_outcome_may_be_a_text(steps):
    log = steps[["episode", *CORE]].assign(status=np.where(steps.terminated, "lost", "active"))
    options = advised(log, "dataset.columns.terminated=status dataset.terminal_values=[lost]")
    assert transitions_in(log, **options) == without_cut_steps(steps)
    with pytest.raises(InputError, match=r"holds none of dataset.terminal_values, but active, lost"):
        open_dataset(log, **options | {"terminal_values": "gone"})


def test_episodes_of_varying_length_without_a_flag_need_a_setting(save, steps):
    log = save(steps[["episode", *CORE, "next_x"]])
    ended = steps.terminated | steps.truncated
    for kind, terminated in [("terminated", ended), ("truncated", False)]:
        options = advised(log, f"dataset.episode_end={kind}")
        assert transitions_in(log, **options) == transitions_of(steps.assign(terminated=terminated))


def test_episodes_of_one_length_are_cut_unless_their_ends_pay(save):
    steps = played(hazard=0)
    assert transitions_in(save(steps[["episode", *CORE]])) == without_cut_steps(steps)
    won = steps.assign(reward=1.0 * (steps.truncated & (steps.x > 2)), terminated=steps.truncated)
    log = save(won[["episode", *CORE]])
    assert transitions_in(log, **advised(log, "dataset.episode_end=terminated")) == transitions_of(won)


@pytest.mark.parametrize("ids", [["episode"], []])
def test_steps_may_go_up_by_five(save, steps, ids):
    log = save(steps[[*ids, *CORE, "terminated"]].assign(t=5 * steps.step))
    assert transitions_in(log) == without_cut_steps(steps)


def test_many_skipped_steps_need_a_setting_and_a_few_are_warned_of(steps):
    log = steps[["episode", *CORE, "terminated"]].assign(t=steps.step**2)
    assert transitions_in(log, **advised(log, "dataset.break_at_gaps=false")) == without_cut_steps(steps)
    holed = log.assign(t=steps.step).drop(index=steps.index[(steps.step == 3) & ~steps.terminated][:2])
    assert "after a skipped step (2 such gaps" in open_dataset(holed).warnings[0]


@pytest.mark.parametrize("role", ["reward", "terminated", "episode", "ignore"])
def test_a_mistyped_name_is_refused(save, steps, role):
    with pytest.raises(InputError, match="proft"):
        open_dataset(save(steps), columns={role: "proft"})


def test_a_reading_that_is_not_strict_goes_by_names_and_warns(steps):
    log = steps[["episode", *CORE]].assign(done=steps.terminated | steps.truncated, is_first=steps.step == 0)
    dataset = open_dataset(log, strict=False)
    assert [feature.name for feature in dataset.observation_spec.features] == ["x", "is_first"]
    assert all(episode.terminated for episode in dataset.episodes())
    assert "looks like a time limit" in dataset.warnings[0]


@pytest.mark.parametrize("said_where", ["at every end", "at the limit"])
def test_old_gyms_info_says_only_of_an_end_which_kind_it_is(tmp_path, steps, said_where):
    steps = steps.assign(done=steps.terminated | steps.truncated)
    is_said = steps.done if said_where == "at every end" else steps.step == 11
    steps["info"] = [
        {"TimeLimit.truncated": cut} if said else {}
        for cut, said in zip(steps.truncated, is_said, strict=True)
    ]
    log = steps[["x", "action", "reward", "next_x", "done", "info"]]
    log.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    assert transitions_in(tmp_path / "log.jsonl") == transitions_of(steps)


def test_many_empty_flags_beside_false_ones_are_not_dropped_in_silence(steps):
    log = steps[["x", "action", "reward", "next_x", "terminated", "truncated"]].astype({"terminated": float})
    log.loc[~steps.terminated & (steps.step % 2 == 1), "terminated"] = np.nan
    advised(log, "dataset.drop_incomplete_rows=true")
    assert transitions_in(log.assign(step=steps.step)) == transitions_of(steps)


def test_gyms_info_is_no_feature_beside_stated_successors(tmp_path, steps):
    info = [
        {"energy": reward**2, "is_success": ended} for reward, ended in steps[["reward", "terminated"]].values
    ]
    steps.assign(info=info).to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    assert transitions_in(tmp_path / "log.jsonl") == transitions_of(steps)
    assert len(open_dataset(tmp_path / "log.jsonl").observation_spec.features) == 1
