"""Which rows of a business's log follow each other."""

import numpy as np
import pandas as pd
import pytest

from hvd_rl import InputError, open_dataset
from tests.datasets.samples import steps_of
from tests.datasets.schema.played import advised, transitions_in, transitions_of


def pairs_of(path, **options):
    return [(now[0], after and after[0]) for now, _, _, after in steps_of(path, **options)]


def names_of(dataset):
    return [feature.name for feature in dataset.observation_spec.features]


MONTHS = ["A,2024-01-01,1,a,9,0 / B,2024-01-01,2,b,9,0", "A,2024-02-01,3,b,9,0 / B,2024-02-01,4,a,0,1"]
MONTHS.append("A,2024-03-01,5,a,0,1")
JOINED = [(1, 3), (3, 5), (5, None), (2, 4), (4, None)]


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["01", "02", "03"], {}),
        (["jan", "feb", "mar"], {}),
        (["9", "10", "11"], {"columns": {"ignore": "date"}}),
        (["month=9/a", "month=10/a", "month=11/a"], {"columns": {"ignore": ["date", "month"]}}),
    ],
)
def test_files_by_month_are_joined(table, tmp_path, names, options):
    for name, rows in zip(names, MONTHS, strict=True):
        table(f"episode,date,x,action,reward,terminated / {rows}", f"{name}.csv")
    assert pairs_of(tmp_path, **options) == JOINED


def test_one_series_in_files_by_period_loses_no_row(table, tmp_path):
    table("date,x,action,reward / 2024-01-30,1,0,0 / 2024-01-31,2,0,0", "01.csv")
    table("date,x,action,reward / 2024-02-01,3,0,0 / 2024-02-02,4,0,0", "02.csv")
    assert pairs_of(tmp_path) == [(1, 2), (2, 3), (3, 4)]


@pytest.mark.parametrize("times", [(1, 2, 3, 4), (1, 3, 2, 4), (1, 2, 1, 2)])
def test_runs_that_reuse_their_ids_stay_apart(table, tmp_path, times):
    table("episode,ts,x,action,reward,done / 0,{},1,0,0,0 / 0,{},2,0,0,1".format(*times), "a.csv")
    table("episode,ts,x,action,reward,done / 0,{2},3,0,0,0 / 0,{3},4,0,0,1".format(*times), "b.csv")
    assert pairs_of(tmp_path) == [(1, 2), (2, None), (3, 4), (4, None)]


def test_a_row_that_two_exports_share_is_named(table, tmp_path):
    for name, rows in enumerate(["A,1,1 / B,1,2 / C,1,3", "A,1,1 / A,2,4 / B,2,5 / C,2,6"]):
        table("action,reward,episode,ts,x / 0,0," + rows.replace("/ ", "/ 0,0,"), f"{name}.csv")
    with pytest.raises(InputError, match=r"1.csv: line 2: `ts` is '1', as in .*0.csv: line 2"):
        open_dataset(tmp_path)


CUSTOMERS = {
    "episode": ["A", "A", "A", "B"],
    "date": ["2024-01-01", "2024-02-01", "2024-03-01", "2024-01-01"],
    "x": [1, 2, 3, 4],
    "plan": ["basic", "plus/x", "basic", None],
    "action": ["a", "b", "a", "b"],
    "reward": [1, 2, 3, 4],
    "terminated": [False, False, True, True],
}


@pytest.mark.parametrize("by", [["plan"], ["date"], ["episode"], ["action", "plan"], ["terminated"]])
def test_hive_partitions_give_what_the_whole_table_does(tmp_path, by):
    pd.DataFrame(CUSTOMERS).to_parquet(tmp_path / "log", partition_cols=by)
    nan = float("nan")
    np.testing.assert_equal(
        steps_of(tmp_path / "log"),
        [
            ([1, 1, 0], "a", 1, [2, 0, 1]),
            ([2, 0, 1], "b", 2, [3, 1, 0]),
            ([3, 1, 0], "a", 3, None),
            ([4, nan, nan], "b", 4, None),
        ],
    )


def test_partitions_that_scatter_an_episode_need_an_order(tmp_path):
    frame = pd.DataFrame(CUSTOMERS).drop(columns="date").assign(plan=list("abcd"))
    frame.to_parquet(tmp_path / "log", partition_cols=["plan"])
    with pytest.raises(InputError, match="several partitions by `plan`, so their order is unknown"):
        open_dataset(tmp_path / "log")


def test_a_folder_that_all_files_share_is_a_column_only_if_asked_for(table):
    file = table("x,action,reward,done / 1,0,0,1", "seed=3/log.csv")
    assert names_of(open_dataset(file)) == ["x"]
    assert steps_of(file, columns={"features": ["seed", "x"]})[0][0] == [3, 1]


def test_a_column_that_came_later_is_missing_before_but_a_renamed_one_is_refused(table, tmp_path):
    table("x,action,reward,done / 1,0,0,1", "1.csv")
    table("x,y,action,reward,done / 2,5,0,0,1 / 3,6,0,0,1", "2.csv")
    assert open_dataset(tmp_path).missing == {"y": 1}
    table("x,why,action,reward,done / 1,4,0,0,1", "1.csv")
    with pytest.raises(InputError, match=r"2.csv: has the column `y`, which .*1.csv lacks"):
        open_dataset(tmp_path)


def series(table, times):
    return table(
        "episode,date,x,action,reward / " + " / ".join(f"A,{t},{n},0,0" for n, t in enumerate(times))
    )


WORKDAYS = pd.bdate_range("2024-01-01", periods=15)
OPEN_HOURS = [day + pd.Timedelta(hours=hour) for day in WORKDAYS[:8] for hour in (9, 10, 11, 12)]


@pytest.mark.parametrize(
    ("times", "before_gaps"),
    [
        (["2024-01-01", "2024-02-01", "2024-03-01", "2024-10-01"], [2]),
        (["2023-01-31", "2023-02-28", "2023-03-31", "2023-05-31", "2023-06-30"], [2]),
        (["2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04", "2024-01-08"], [3]),
        (["10/01/2023", "11/01/2023", "12/01/2023", "01/01/2024"], []),
        ([202311, 202312, 202401, 202402, 202404], [3]),
        ([202350, 202351, 202352, 202401, 202403], [3]),
        ([20240130, 20240131, 20240201, 20240202, 20240207], [3]),
        ([0.1, 0.2, 0.3, 0.5, 0.6], [2]),
        (WORKDAYS, []),
        (WORKDAYS.delete(7), [6]),
        (OPEN_HOURS, []),
        (OPEN_HOURS[:5] + OPEN_HOURS[6:], [4]),
    ],
)
def test_nothing_is_paired_across_a_skipped_period(table, times, before_gaps):
    file, every = series(table, times), [(n, n + 1) for n in range(len(times) - 1)]
    assert pairs_of(file) == [pair for pair in every if pair[0] not in before_gaps]
    assert pairs_of(file, break_at_gaps=False) == every


def test_irregular_times_stay_paired(table):
    file = series(table, [1, 2, 9, 12, 40, 45])
    assert len(pairs_of(file)) == 5


WALKS = [[5, 5, 5, 4, 3, 2], [1, 1, 1, 2, 3, 4], [3, 4, 5, 5, 5, 5], [3, 4, 3, 4, 5, 4]]
WALKED = [(walk[n], walk[n + 1]) for walk in WALKS for n in range(5)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sp", {}),
        ("Outcome", {}),
        ("sp", {"columns": {"features": "s"}}),
        ("sp", {"columns": {"next_features": "sp"}}),
    ],
)
def test_a_successor_is_known_by_its_values(table, name, options):
    file = table(f"s,a,r,{name} / " + " / ".join(f"{s},1,0,{after}" for s, after in WALKED))
    assert names_of(open_dataset(file, **options)) == ["s"]
    assert pairs_of(file, **options) == WALKED
    assert [len(episode) for episode in open_dataset(file, **options).episodes()] == [5] * 4


@pytest.fixture
def accounts():
    generator, rows = np.random.default_rng(0), 400
    return pd.DataFrame(
        {
            "episode": np.arange(rows) // 10,
            "balance": generator.normal(size=rows).round(3),
            "tier": generator.choice(["gold", "silver", "tin"], rows),
            "late": generator.integers(2, size=rows),
            "age": np.arange(rows) % 10,
            "tenure": np.arange(rows) % 10 + 1,
            "action": generator.integers(3, size=rows),
            "reward": generator.normal(size=rows).round(3),
            "terminated": np.arange(rows) % 10 == 9,
        }
    )


HONEST = ["balance", "tier", "late", "age", "tenure"]


@pytest.mark.parametrize("source", ["balance", "tier", "late", "reward", "action"])
def test_one_column_that_holds_the_future_is_refused(accounts, source):
    frame = accounts.assign(zq=accounts.groupby("episode")[source].shift(-1))
    with pytest.raises(InputError, match=rf"`zq` holds the next row's `{source}`.*ignore=\[zq\]"):
        open_dataset(frame)
    with pytest.raises(InputError, match=r"take it out of dataset.columns.features"):
        open_dataset(frame, columns={"features": [*HONEST, "zq"]})
    dataset = open_dataset(frame, strict=False)
    assert names_of(dataset) == HONEST
    assert len(list(dataset.transitions())) == 400


@pytest.mark.parametrize("lags", [["prev_balance"], ["balanceLag1"], ["b1", "b2"]])
def test_columns_that_hold_the_past_are_features(accounts, lags):
    past = {name: accounts.groupby("episode").balance.shift(n) for n, name in enumerate(lags, 1)}
    assert names_of(open_dataset(accounts.assign(**past))) == [*HONEST, *lags]


CLICKS = "2024-03-01 09:00:01,31,2,0{0} / 2024-03-01 09:00:04,58,0,1{0} / 2024-03-01 09:00:04,22,1,0{0}"


@pytest.mark.parametrize(
    ("column", "cell", "options"),
    [
        (",done", ",1", {}),
        (",propensity_score", ",0.25", {}),
        ("", "", {"one_step": True}),
        ("", "", {"time_limit_steps": 1}),
        (",session", ",7", {"one_step": True}),
    ],
)
def test_each_row_of_a_one_step_log_is_an_episode(table, column, cell, options):
    file = table(f"timestamp,age,action,reward{column} / {CLICKS.format(cell)}")
    assert steps_of(file, **options) == [([31], 2, 0, None), ([58], 0, 1, None), ([22], 1, 0, None)]
    assert len({episode.id for episode in open_dataset(file, **options).episodes()}) == 3


def test_tied_times_without_episodes_name_the_one_step_option(table):
    with pytest.raises(InputError, match=r"dataset.one_step=true"):
        open_dataset(table(f"timestamp,age,action,reward / {CLICKS.format('')}"))


def test_a_partition_by_date_is_no_feature_beside_a_time(tmp_path, steps):
    times = pd.Timestamp("2024-05-01") + pd.to_timedelta(3 * steps.episode + steps.step, "h")
    log = steps.drop(columns="step").assign(event_time=times, dt=times.dt.strftime("%Y-%m-%d"))
    log.to_parquet(tmp_path / "log", partition_cols=["dt"], index=False)
    assert transitions_in(tmp_path / "log") == transitions_of(steps)


def test_a_log_whose_clocks_went_back_is_read_in_file_order_once_its_times_are_ignored(steps):
    minutes = 15 * np.where(steps.step < 8, steps.step, steps.step - 4)
    log = steps.drop(columns="step").assign(
        time=pd.Timestamp("2024-10-27 01:00") + pd.to_timedelta(minutes, "min")
    )
    assert transitions_in(log, **advised(log, "dataset.columns.ignore=[time]")) == transitions_of(steps)
