"""Missing values, allowed actions, propensities, quantities, and the rows and wrappings around a table."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.config.frames import saved_frame
from hvd_rl.specs.spaces import ActionSpec, Feature
from tests.datasets.samples import steps_of
from tests.datasets.schema.played import advised, features_of
from tests.datasets.writers import write_lines
from tests.support.logs import loaded

NAN = float("nan")
HOLED = [([1, 1, 0], 0, 5, [NAN] * 3), ([NAN] * 3, 1, 6, [3, 0, 1]), ([3, 0, 1], 0, 7, None)]


@pytest.mark.parametrize("cell", ["", "NA", "NaN", "null", "#N/A", "#DIV/0!", "<NA>", r"\N"])
def test_a_missing_feature_costs_no_step_and_is_counted(table, cell):
    file = table(f"x,shop,action,reward,done / 1,a,0,5,0 / {cell},{cell},1,6,0 / 3,b,0,7,1")
    np.testing.assert_equal(steps_of(file), HOLED)
    dataset = open_dataset(file)
    assert dataset.observation_spec.features == (Feature("x", (), True), Feature("shop", ("a", "b"), True))
    assert dataset.missing == {"x": 1, "shop": 1}


def test_na_beside_empty_cells_is_a_category(table):
    dataset = open_dataset(table("region,action,reward,done / NA,0,0,1 / EU,0,0,1 / ,0,0,1"))
    assert dataset.observation_spec.features[0].categories == ("EU", "NA")


def test_na_among_codes_is_a_category_and_among_words_gets_advice(table):
    file = table("area,shop,action,reward,done / EU,north,0,5,1 / NA,NA,1,6,1")
    dataset = open_dataset(file)
    assert dataset.observation_spec.features == (
        Feature("area", ("EU", "NA")),
        Feature("shop", ("north",), True),
    )
    assert "in `shop`, 'NA' is read as a missing value" in dataset.warnings[0]
    assert open_dataset(file, columns={"categorical": "shop"}).missing == {}


def test_an_absent_key_is_missing_and_a_stray_one_is_left_out(tmp_path):
    records = [{"x": n, "action": 0, "reward": 1, "done": True} for n in range(4)]
    del records[0]["x"]
    write_lines(tmp_path / "log.jsonl", [*records[:3], records[3] | {"note": "rerun"}])
    np.testing.assert_equal([step[0] for step in steps_of(tmp_path)], [[NAN], [1], [2], [3]])
    assert "one row or none: note" in open_dataset(tmp_path).warnings[0]


def test_a_stated_successor_may_lack_a_value_and_still_show_a_reset(table):
    file = table("x,y,next_x,next_y,action,reward / 1,1,2,,0,0 / 2,,3,,0,0 / 7,5,8,6,0,0")
    np.testing.assert_equal([step[3] for step in steps_of(file)], [[2, NAN], [3, NAN], [8, 6]])


@pytest.mark.parametrize("row", ["2,,6,0", "2,1,,0", "2,1,6,"])
def test_a_step_without_its_action_reward_or_flag_is_dropped_and_still_a_successor(table, row):
    dataset = open_dataset(table(f"x,action,reward,done / 1,0,5,0 / {row} / 3,0,7,1"))
    assert [(step.observation[0], step.next_observation[0]) for step in dataset.transitions()] == [
        (1, 2),
        (3, 3),
    ]
    assert sum(dataset.dropped.values()) == 1


def test_rewards_that_only_the_ends_lack_are_not_dropped_in_silence(table):
    file = table("x,action,reward,done" + " / 1,0,5,0 / 2,0,5,0 / 3,0,,1" * 3)
    with pytest.raises(
        InputError, match="line 4: `reward` is empty, as in 3 of the 3 steps that end the task"
    ):
        open_dataset(file)


def test_a_value_that_only_the_final_observation_lacks_needs_a_setting(table):
    file = table("episode,n,x,action,reward / 0,0,1,0,0 / 0,,2,,")
    assert features_of(file, **advised(file, "dataset.columns.ignore=[n]")) == ["x"]
    assert features_of(file, **advised(file, "dataset.columns.known_before=[n]")) == ["n", "x"]


def masks_of(source, **options):
    return [episode.masks.astype(int).tolist() for episode in open_dataset(source, **options).episodes()]


# The last row is only the successor of the one before, and its actions still count there.
OFFERS = {
    "episode": [1] * 4,
    "x": [1, 2, 4, 8],
    "action": ["call", "mail", "none", "none"],
    "reward": [0] * 4,
}
LISTS = [["call", "none"], ["mail"], ["call", "mail", "none"], ["none", "mail"]]
MASKS = [[1, 0, 1], [0, 1, 0], [1, 1, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    "cells",
    [
        list(map("|".join, LISTS)),
        [" | ".join(actions).upper() for actions in LISTS],
        list(map(", ".join, LISTS)),
        list(map(str, LISTS)),
        list(map(json.dumps, LISTS)),
        ["call|none", "mail", None, "none|mail|never taken"],
        LISTS,
        MASKS,
    ],
)
def test_allowed_actions_become_masks_however_they_are_listed(cells):
    assert masks_of(OFFERS | {"allowed": cells}) == [MASKS]
    assert masks_of(OFFERS | {"may": cells}, columns={"allowed": "may"}) == [MASKS]


def test_numbered_actions_have_masks_and_a_flag_called_allowed_is_a_feature(table):
    data = loaded(table("x,action,allowed,reward,done / 1,5,5|20,0,1 / 2,20,20,0,1 / 3,10,10|5,0,1"))
    assert (data.task.masked, data.task.action.names) == (True, ["5", "10", "20"])
    assert data.shard.arrays["mask"][1::2].astype(int).tolist() == [[1, 0, 1], [0, 0, 1], [1, 1, 0]]
    assert not open_dataset(table("allowed,action,reward,done / 1,0,0,1 / 0,1,0,1")).masked


def test_a_stated_successor_has_its_own_allowed_actions(table):
    file = table("x,next_x,allowed,next_allowed,action,reward / 1,2,a|b,b,a,0 / 7,8,b,a,b,0")
    assert masks_of(file) == [[[1, 1], [0, 1]], [[0, 1], [1, 0]]]


@pytest.mark.parametrize(
    ("taken", "spec"), [([1, 2, 3], ActionSpec(3, 1)), ([0, 5, 10], ActionSpec(3, numbers=(0, 5, 10)))]
)
def test_a_tables_numbered_actions_are_those_that_it_took(taken, spec):
    data = loaded(saved_frame({"x": [0, 0, 0], "action": taken, "reward": [1, 2, 3], "done": [1, 1, 1]}))
    assert data.task.action == spec
    assert spec.env_values(np.arange(3)).tolist() == taken
    assert spec.stored_values(np.array(taken)).tolist() == [0, 1, 2]


def test_propensities_follow_their_rows_and_are_no_feature(table):
    file = table("episode,step,x,propensity,action,reward,done / 0,1,2,25%,1,0,1 / 0,0,1,0.5,0,0,0")
    (episode,) = open_dataset(file).episodes()
    assert (episode.propensities.tolist(), episode.observations[0].shape) == ([0.5, 0.25], (3, 1))


def test_faulty_propensities_are_never_used(table):
    file = table("x,p,action,reward,done / 1,0.5,0,0,1 / 2,0,1,0,1")
    with pytest.raises(InputError, match=r"line 3: `p` is '0', but the behaviour policy's probability"):
        open_dataset(file, columns={"propensity": "p"})
    holed = open_dataset(table("x,propensity,action,reward,done / 1,0.5,0,0,1 / 2,,1,0,1"))
    assert next(holed.episodes()).propensities is None
    assert "line 3: `propensity` is empty" in holed.warnings[0]


@pytest.mark.parametrize(
    ("header", "cells", "options", "action"),
    [
        ("action", "9.5", {}, [9.5]),
        ("action", "9", {"continuous_actions": True}, [9]),
        ("price,order", "9.5,20", {"columns": {"action": ["order", "price"]}}, [20, 9.5]),
        ("action_0,action_1", "1,2", {}, [1, 2]),
        ("action", '"[0.5, -1]"', {}, [0.5, -1]),
    ],
)
def test_numeric_columns_form_a_box_action(table, header, cells, options, action):
    (step,) = open_dataset(table(f"x,{header},reward,done / 1,{cells},5,1"), **options).transitions()
    assert (step.observation.tolist(), step.action.tolist(), step.reward) == ([1], action, 5)


ROWS = "A,1,up,5,0 / A,2,down,6,1 / B,4,up,7,1"
STEPS = [([1], "up", 5, [2]), ([2], "down", 6, None), ([4], "up", 7, None)]


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        (f",kg,,EUR, / {ROWS}", "line 2: holds units"),
        (f"text,number,text,number,yes or no / {ROWS}", "line 2: holds units"),
        (f"{ROWS} / Total,7,,18,2", "line 5: is a row of totals"),
        (f"{ROWS} / ,,Summe:,18,", "line 5: is a row of totals"),
        (f"{ROWS} / ,,,18,", "line 5: is a row of totals"),
        (f"{ROWS} / Source: CRM export", "line 5: is a note below the table"),
        (f"{ROWS} / Total,7,,18,2 / ```", "line 6: is a note below the table"),
        (ROWS.replace("B,", "A Total,3,,11, / B,") + " / B Total,4,,7, / Grand Total,7,,18,", "like 2 more"),
    ],
)
def test_rows_of_units_and_totals_are_left_out_by_name(table, rows, warning):
    file = table(f"episode,x,action,reward,done / {rows}")
    assert steps_of(file) == STEPS
    assert warning in open_dataset(file).warnings[0]


def test_a_final_observation_in_words_is_no_note(table):
    file = table("sky,action,reward / light rain,0,1 / sun,1,5 / heavy rain,,")
    assert steps_of(file) == [([0, 1, 0], 0, 1, [0, 0, 1]), ([0, 0, 1], 1, 5, [1, 0, 0])]


@pytest.mark.parametrize("twin", ["plus.", "\uff50\uff4c\uff55\uff53"])
def test_categories_that_look_alike_are_one(table, twin):
    dataset = open_dataset(table(f"plan,action,reward,done / plus,0,1,1 / {twin},1,5,1"))
    assert dataset.observation_spec.features[0].categories == (twin,)


def test_a_category_called_total_is_data(table):
    assert len(steps_of(table("loss,action,reward,done / part,0,1,1 / part,1,5,1 / total,0,9,1"))) == 3


COLUMNS = {
    "episode": ["A", "A", "B"],
    "date": [datetime.datetime(2024, month, 1) for month in (1, 2, 1)],
    "x": [1, 2, 4],
    "action": ["up", "down", "up"],
    "reward": [5.0, 6.0, 7.0],
    "done": [False, True, True],
}


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda columns: {name: np.array(cells) for name, cells in columns.items()},
        lambda columns: pd.DataFrame(columns).astype({"action": "category"}).set_index(["episode", "date"]),
        lambda columns: pd.DataFrame(columns).convert_dtypes().iloc[::-1],
        lambda columns: pl.DataFrame(columns).cast({"action": pl.Categorical}).lazy(),
        lambda columns: [pd.DataFrame(columns)[:1], pd.DataFrame(columns)[1:]],
    ],
)
def test_a_table_in_memory_is_a_dataset(make):
    assert steps_of(make(COLUMNS)) == STEPS


def test_a_dict_of_matrices_is_a_dataset():
    arrays = {
        "observations": np.eye(2),
        "actions": np.int64([0, 1]),
        "rewards": np.ones(2),
        "terminals": [0, 1],
    }
    assert steps_of(arrays) == [([1, 0], 0, 1, [0, 1]), ([0, 1], 1, 1, None)]


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


SHEET = [list(COLUMNS), *map(list, zip(*COLUMNS.values(), strict=True))]


def test_a_workbooks_table_is_found_below_titles_and_beside_notes(tmp_path):
    rows = [["Offers"], [], *([None, *row] for row in SHEET), [], [None, "Total", None, None, None, 18]]
    assert steps_of(workbook(tmp_path / "log.xlsx", notes=[["reward", "in EUR"]], log=rows)) == STEPS


def test_a_workbook_keeps_its_numbers_among_text(tmp_path):
    rows = [["x", "action", "reward", "done"], [1.234, 0, 2.125, 1], ["NA", 0, 1000, 1], [5, 1, 0, 1]]
    steps = steps_of(workbook(tmp_path / "log.xlsx", log=rows))
    assert [steps[0][0][0], steps[0][2]] == pytest.approx([1.234, 2.125])


def test_a_workbooks_text_may_hold_numbers_beside_its_own(tmp_path):
    rows = [["x", "y", "action", "reward", "done"], ["1,234", 0.5, 0, "1,000.5", 1]]
    assert steps_of(workbook(tmp_path / "log.xlsx", log=rows)) == [([1234, 0.5], 0, 1000.5, None)]


def test_one_of_several_like_sheets_has_to_be_named(tmp_path):
    file = workbook(tmp_path / "log.xlsx", old=SHEET[:3], new=SHEET)
    with pytest.raises(InputError, match=r"several sheets that could be the table: old, new.*dataset.sheet"):
        open_dataset(file)
    assert steps_of(file, sheet="new") == STEPS
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(InputError, match="is damaged"):
        open_dataset(file)
