"""The schema says which role each column has, how the rows form episodes, and why."""

import numpy as np
import pytest

from hvd_rl import open_dataset
from hvd_rl.datasets.schema.evidence import Basis, Ending, Evidence, FileJoin, Grouping, Ordering, Role
from hvd_rl.datasets.schema.usual_names import Container, usual_names


def schema_of(path, **options):
    (schema,) = open_dataset(path, **options).schemas
    return schema


def roles_of(path, **options):
    return {
        column.name: (column.role, column.evidence.basis) for column in schema_of(path, **options).columns
    }


def test_every_column_has_one_role_and_its_evidence_in_the_order_of_the_header(table):
    log = table(
        "index,Episode ID,x,next_x,note,blank,Act,profit,done"
        " / 0,a,1,2,p,,0,5,0 / 1,a,2,3,q,,1,6,1 / 2,b,7,8,r,,1,6,1"
    )
    assert list(roles_of(log, columns={"reward": "Profit", "ignore": "note"}).items()) == [
        ("index", (Role.UNUSED, Basis.VALUES)),
        ("Episode ID", (Role.EPISODE, Basis.USUAL_NAME)),
        ("x", (Role.FEATURE, Basis.LEFT_OVER)),
        ("next_x", (Role.NEXT_FEATURE, Basis.USUAL_NAME)),
        ("note", (Role.UNUSED, Basis.SETTING)),
        ("blank", (Role.UNUSED, Basis.VALUES)),
        ("Act", (Role.ACTION, Basis.USUAL_NAME)),
        ("profit", (Role.REWARD, Basis.SETTING)),
        ("done", (Role.DONE, Basis.USUAL_NAME)),
    ]


def test_a_less_usual_name_is_a_feature_beside_a_more_usual_one(table):
    roles = roles_of(table("a,action,r,done / 3,0,5,0 / 4,1,6,1"))
    assert [role for role, _ in roles.values()] == [Role.FEATURE, Role.ACTION, Role.REWARD, Role.DONE]


def test_columns_beside_the_chosen_features_are_unused(table):
    roles = roles_of(table("x,y,action,reward,done / 1,9,0,5,0 / 2,4,1,6,1"), columns={"features": "x"})
    assert roles["x"] == (Role.FEATURE, Basis.SETTING)
    assert roles["y"] == (Role.UNUSED, Basis.LEFT_OVER)


def test_a_column_that_holds_the_next_row_is_found_by_its_values(table):
    rows = " / ".join(f"0,{n * n},{(n + 1) ** 2},{n % 2},0" for n in range(20))
    columns = schema_of(table(f"episode,stock,closing,action,reward / {rows}")).columns
    assert columns[2].role is Role.NEXT_FEATURE
    assert columns[2].evidence == Evidence(Basis.VALUES, "it holds the next row's `stock`")


def test_propensities_that_some_steps_lack_are_reported_as_unused(table):
    log = table("x,action,pscore,reward,done / 1,0,0.5,5,0 / 2,1,,6,1")
    assert roles_of(log)["pscore"] == (Role.UNUSED, Basis.VALUES)


@pytest.mark.parametrize(
    ("extra", "options", "answer", "basis"),
    [
        ("ep / 7 / 7 / 8", {}, Grouping.EPISODE_COLUMN, Basis.USUAL_NAME),
        ("who / 7 / 7 / 8", {"columns": {"episode": "who"}}, Grouping.EPISODE_COLUMN, Basis.SETTING),
        ("done / 0 / 1 / 1", {}, Grouping.FLAGS, Basis.USUAL_NAME),
        ("step / 0 / 1 / 0", {}, Grouping.RESTARTS, Basis.VALUES),
        ("done / 1 / 1 / 1", {}, Grouping.ONE_STEP, Basis.VALUES),
        ("ep / 7 / 8 / 9", {}, Grouping.ONE_STEP, Basis.VALUES),
        ("propensity / 0.5 / 0.5 / 0.5", {}, Grouping.ONE_STEP, Basis.ASSUMED),
        ("y / 4 / 4 / 4", {"one_step": True}, Grouping.ONE_STEP, Basis.SETTING),
        ("y / 4 / 4 / 4", {}, Grouping.UNMARKED, Basis.ASSUMED),
    ],
)
def test_what_groups_the_rows(table, extra, options, answer, basis):
    episodes = schema_of(table(three_rows_with(extra)), **options).episodes
    assert (episodes.answer, episodes.evidence.basis) == (answer, basis)


@pytest.mark.parametrize(
    ("extra", "answer", "columns", "basis"),
    [
        ("t / 0 / 1 / 2", Ordering.STEP_COLUMN, ("t",), Basis.USUAL_NAME),
        ("t / 0.5 / 1 / 1.5", Ordering.TIME_COLUMN, ("t",), Basis.VALUES),
        (
            "date,time / 2024-01-01,9:00 / 2024-01-01,10:00 / 2024-01-01,11:00",
            Ordering.TIME_COLUMN,
            ("date", "time"),
            Basis.USUAL_NAME,
        ),
        ("y / 4 / 4 / 4", Ordering.FILE_ORDER, (), Basis.ASSUMED),
    ],
)
def test_what_orders_the_rows(table, extra, answer, columns, basis):
    order = schema_of(table(three_rows_with(extra))).order
    assert (order.answer, order.columns, order.evidence.basis) == (answer, columns, basis)


@pytest.mark.parametrize(
    ("extra", "options", "answer"),
    [
        ("terminal,timeout / 0,0 / 1,0 / 0,1", {}, Ending.SEPARATE_FLAGS),
        ("terminated / 0 / 1 / 0", {}, Ending.TERMINATED_ONLY),
        ("timeout / 0 / 1 / 0", {}, Ending.TRUNCATED_ONLY),
        ("done / 0 / 1 / 0", {}, Ending.ONE_FLAG),
        ("done / 0 / 1 / 0", {"time_limit_steps": 2}, Ending.TIME_LIMIT),
        ("y / 4 / 4 / 4", {}, Ending.NO_FLAGS),
    ],
)
def test_what_ends_the_episodes(table, extra, options, answer):
    assert schema_of(table(three_rows_with(extra)), **options).ends.answer is answer


def three_rows_with(extra):
    """Returns three steps, with the header and the cells of `extra` added."""
    rows = ["x,action,reward", "1,0,5", "2,1,6", "3,0,7"]
    return " / ".join(f"{row},{cells}" for row, cells in zip(rows, extra.split(" / "), strict=True))


@pytest.mark.parametrize(("step", "answer"), [(1, FileJoin.JOINED), (0, FileJoin.APART)])
def test_step_numbers_show_whether_episodes_span_files(table, tmp_path, step, answer):
    table("episode,step,x,action,reward,done / 0,0,1,0,5,0", "a.csv")
    table(f"episode,step,x,action,reward,done / 0,{step},2,1,6,1", "b.csv")
    files = schema_of(tmp_path).files
    assert (files.answer, files.evidence.basis) == (answer, Basis.VALUES)


def test_arrays_get_their_roles_with_the_same_evidence(tmp_path):
    steps = np.arange(4.0)
    arrays = {"Obs": steps, "next_Obs": steps + 1, "acts": [0, 1, 0, 1], "gain": steps, "qpos": steps}
    np.savez(tmp_path / "log.npz", **arrays, dones=[0, 1, 0, 1])
    options = {"columns": {"reward": "gain"}}
    assert roles_of(tmp_path / "log.npz", **options) == {
        "Obs": (Role.FEATURE, Basis.USUAL_NAME),
        "next_Obs": (Role.NEXT_FEATURE, Basis.USUAL_NAME),
        "acts": (Role.ACTION, Basis.USUAL_NAME),
        "gain": (Role.REWARD, Basis.SETTING),
        "qpos": (Role.UNUSED, Basis.LEFT_OVER),
        "dones": (Role.DONE, Basis.USUAL_NAME),
    }
    schema = schema_of(tmp_path / "log.npz", **options)
    assert (schema.episodes.answer, schema.ends.answer) == (Grouping.FLAGS, Ending.ONE_FLAG)


def test_without_strict_the_further_names_stay_features_of_a_table(table):
    log = table("acts,rews,episode_start,action_logp,action,reward,done / 1,2,1,-1,0,5,0 / 3,4,0,-2,1,6,1")
    features = open_dataset(log, strict=False).observation_spec.features
    assert [feature.name for feature in features] == ["acts", "rews", "episode_start", "action_logp"]


def test_arrays_prefer_the_plural_and_tables_the_singular():
    assert usual_names(Role.ACTION, Container.ARRAYS) == ["actions", "action", "acts", "act"]
    assert usual_names(Role.ACTION, Container.TABLE)[:2] == ["action", "actions"]
