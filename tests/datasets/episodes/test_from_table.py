"""What a table's rows mean."""

import pytest

from hvd_rl import InputError, open_dataset
from hvd_rl.datasets.opening import open_with, reading_settings
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec
from tests.datasets.samples import steps_of


def test_shuffled_rows_a_one_step_episode_and_an_unfinished_tail(table):
    dataset = table(
        "episode,step,x,action,reward,terminated,truncated / 3,1,31,0,7,0,0 / 1,1,11,1,2,1,1 / 2,0,20,0,3,1,0"
        " / 4,1,41,0,9,0,1 / 3,0,30,1,6,0,0 / 1,0,10,0,1,0,0 / 4,0,40,1,8,0,0"
    )
    assert steps_of(dataset) == [
        ([10], 0, 1, [11]),
        ([11], 1, 2, None),
        ([20], 0, 3, None),
        ([30], 1, 6, [31]),
        ([40], 1, 8, [41]),
    ]


TWO_STEPS = [([1], 0, 5, [2]), ([2], 1, 6, None)]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("Episode ID,T,X,Act,Rew,Done / a,1,2,1,6,yes / a,0,1,0,5,no", {}),
        ("x,action,reward,done / 1,0,5, / 2,1,6,x", {}),
        ("index,x,action,reward,done / 0,1,0,5,0 / 1,2,1,6,1", {}),
        ("step,x,next_x,action,reward,terminal / 0,1,2,0,5,0 / 1,2,,1,6,1", {}),
        ("x,x_next,action,reward,terminal / 1,2,0,5,0 / 2,3,1,6,1", {}),
        ("obs,next_obs,action,reward,done / [1.],[2.],0,5,0 / [2.],[3.],1,6,1", {}),
        ("episode,x,action,reward,terminated / 0,1,0,5,0 / 0,2,1,6,0 / 0,3,,,1", {}),
        ("episode,x,action,reward,terminated / 0,1,0,5,0 / 0,2,1,6,1 / 0,3,,,", {}),
        ("t,x,action,reward,done / 0.04,2,1,6,1 / 0.02,1,0,5,0", {}),
        ("date,x,action,reward,done / 01.02.2024,2,1,6,1 / 31.01.2024,1,0,5,0", {}),
        ("date,x,action,reward,done / 2019-10-17 01-PM,2,1,6,1 / 2019-10-17 12-PM,1,0,5,0", {}),
        ("date,time,x,action,reward,done / 1/2/24,10:00,2,1,6,1 / 1/2/24,9:30,1,0,5,0", {}),
        ("time,x,action,reward,done / 2024-10-27T02:10+01:00,2,1,6,1 / 2024-10-27T02:50+02:00,1,0,5,0", {}),
        ("date,x,action,reward,done / 2024/02/01,2,1,6,1 / 2024/01/02,1,0,5,0", {}),
        ("date,x,action,reward,done / 1 Sept 05,2,1,6,1 / Mon 5th Jan 70,1,0,5,0", {}),
        ("ts,x,action,reward,done / 1700000000000000002,2,1,6,1 / 1700000000000000001,1,0,5,0", {}),
        ("date,x,action,reward,done / 01/02/2024,2,1,6,1 / 02/01/2024,1,0,5,0", {"time_format": "%d/%m/%Y"}),
        (
            "n,x,y,move,profit,over / 20,2,0,1,6,1 / 10,1,0,0,5,0",
            {
                "columns": {
                    "time": "N",
                    "action": "move",
                    "reward": "profit",
                    "terminated": "over",
                    "ignore": "y",
                }
            },
        ),
    ],
)
def test_usual_ways_to_log_the_same_two_steps(table, rows, options):
    assert steps_of(table(rows), **options) == TWO_STEPS


def test_nothing_is_paired_across_a_missing_step(table):
    dataset = open_dataset(
        table("episode,step,x,action,reward,done / 0,0,1,0,0,0 / 0,1,2,0,0,0 / 0,3,4,0,0,1")
    )
    assert [e.observations[0][: len(e) + (not e.terminated), 0].tolist() for e in dataset.episodes()] == [
        [1, 2],
        [4],
    ]
    assert list(dataset.dropped.values()) == [1]


def test_steps_that_start_again_begin_an_episode(table):
    rows = "step,x,action,reward / 0,1,0,0 / 1,2,0,0 / 0,7,0,0 / 1,8,0,0"
    assert steps_of(table(rows)) == [([1], 0, 0, [2]), ([7], 0, 0, [8])]


def test_an_incomplete_row_can_be_dropped_and_still_be_a_successor(table):
    rows = "x,action,reward,done / 1,0,0,0 / 2,,0,0 / 3,0,0,0 / ,0,0,0 / 5,0,0,1"
    assert steps_of(table(rows), drop_incomplete_rows=True) == [([1], 0, 0, [2]), ([5], 0, 0, None)]


@pytest.mark.parametrize(
    ("flags", "first", "second"),
    [("done,truncated", "1,0", "1,1"), ("done,truncated", "1,0", "0,1"), ("done,terminated", "1,1", "1,0")],
)
def test_done_beside_another_flag_keeps_the_two_ends_apart(table, flags, first, second):
    dataset = open_dataset(table(f"x,next_x,action,reward,{flags} / 1,2,0,0,{first} / 3,4,0,0,{second}"))
    assert [step[-2:] for step in dataset.transitions()] == [(True, False), (False, True)]


def test_text_becomes_labels_and_categories(table):
    file = table(
        "shop,open,action,reward,done / south,TRUE,sell,0,1 / north,FALSE,none,0,1 / North,no,Sell,0,1"
    )
    dataset = open_dataset(file)
    assert dataset.observation_spec.features == (Feature("shop", ("north", "south")), Feature("open"))
    assert dataset.action_spec == ActionSpec(2, labels=("none", "sell"))
    assert [step[:2] for step in steps_of(file)] == [
        ([0, 1, 1], "sell"),
        ([1, 0, 0], "none"),
        ([1, 0, 0], "sell"),
    ]
    assert "'North' is read as 'north'" in dataset.warnings[-1]


def test_a_task_imposes_its_own_encoding(table):
    features = (Feature("shop", ("a", "b")), Feature("x"))
    task = TaskSpec(
        ObservationSpec((Field((), (3,), "float32"),), features), ActionSpec(2, labels=("buy", "sell"))
    )
    file = table("X,extra,shop,action,reward,done / 7,0,b,sell,0,1")
    (episode,) = open_with([str(file)], reading_settings({}), task=task).episodes()
    assert (episode.observations[0][0].tolist(), episode.actions.tolist()) == ([0, 1, 7], [1])


@pytest.mark.parametrize(("step", "lengths"), [(1, [2]), (0, [1])])
def test_an_episode_spans_files_only_if_its_steps_agree(table, tmp_path, step, lengths):
    table("episode,step,x,action,reward,done / 0,0,1,0,5,0", "a.csv")
    table(f"done,reward,action,x,step,episode / 1,6,1,2,{step},0", "b.csv")
    assert [len(episode) for episode in open_dataset(tmp_path).episodes()] == lengths


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,action,profit / 1,0,0", "has no `reward` column.*dataset.columns.reward"),
        ("x,x,action,reward / 1,2,0,0", "more than one column called `x`"),
        ("x,action,reward / 1,0,0 / 2,5,0,0", "line 3: has 4 cells"),
        ('x,action,reward / "1,0,0 / 2,0,0', "line 2: has a quote that is not closed"),
        ("x,action,reward / 1,0,0 / #REF!,0,0", "line 3: `x` is '#REF!', which is not a number"),
        ("x,action,reward / 1,0,4 / 2,0, / 3,0, / 4,0,", "line 3: `reward` is empty, as in 3 of the 4 steps"),
        ("x,action,reward / 1e39,0,0", "not a finite float32"),
        ("x,action,reward / 1,0.25,0" + " / 1,1,0" * 60, "line 2: `action` is '0.25', among whole numbers"),
        ("x,action,reward / 1,0,0 / 2,1,0 / 3,up,0", "line 4: `action` is 'up', but other rows have numbers"),
        (
            "ep,step,x,a,r / 0,0,1,0,0 / 0,,2,, / 0,2,3,0,0",
            "line 3: `step` is empty, but its episode goes on",
        ),
        ("step,x,action,reward / 0,1,0,0 / ,2,0,0", "line 3: `step` is empty, not a whole number"),
        ('x,k,action,reward / 1,"a / b",0,0 /  / # c / 2,a,0 / ?!,a,0,0', "line 7: `x` is '\\?!'"),
        ('x,action,reward / 1,0,"0 / 2,0,0', "line 2: has a quote that is not closed"),
        (
            "date,x,action,reward / 13/01/2024,1,0,0 / 01/14/2024,2,0,0",
            "line 3: .*not a time like the others",
        ),
        ("date,x,action,reward / 30 Dec,1,0,0 / 2 Jan,2,0,0", "line 2: .*not a time like the others"),
        ("x,action,reward,done / 1,0,0,2", "a flag is 0 or 1"),
        ('x,action,reward / "1,234",0,0', "dataset.decimal"),
        ("x;action;reward / 1.234;0;0", "dataset.decimal"),
        ("episode,step,x,action,reward / 0,0,1,0,0 / 0,0,2,0,0", "line 3: `step` is '0', as in line 2"),
        ("episode,x,action,reward / 0,1,0,0 / ,2,0,0", "must name its episode"),
        (
            "episode,x,action,reward,done / 0,1,0,0,1 / 0,2,0,0,0",
            "line 2: `done` is '1', but its episode goes on",
        ),
        ("date,x,action,reward / 01/02/2024,1,0,0 / 02/01/2024,2,0,0", "the day or the month first"),
        ("date,x,action,reward / 2024-01-01,1,0,0 / 2024-01-01,2,0,0", "dataset.columns.episode"),
        ("x,y,next_x,action,reward / 1,1,2,0,0 / 2,2,3,0,0", "no such column for `y`"),
        ("x,seen,action,reward / 1,2024-01-01,0,0", "a date or time, which is no feature"),
        ("step,x,action,reward / 0,1,0,0 / 10,2,0,0", "holds no transitions.*dataset.break_at_gaps"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_place(table, rows, message):
    with pytest.raises(InputError, match=message):
        steps_of(table(rows))


FINAL_ROWS = (
    "action,episode_id,reward,transition_number,x / 0,0,-1,0,1 / 1,0,5,1,2 / ,0,,,3"
    " / 1,1,-1,0,4 / 0,1,5,1,5 / ,1,,,6"
)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (FINAL_ROWS, {"columns": {"step": "transition_number"}}),
        (FINAL_ROWS, {"columns": {"time": "transition_number"}}),
        (FINAL_ROWS, {}),
        (FINAL_ROWS, {"drop_incomplete_rows": True}),
        ("action,reward,step,x / 0,-1,0,1 / 1,5,1,2 / ,,,3 / 1,-1,0,4 / 0,5,1,5 / ,,NaN,6", {}),
        ("action,ep,reward,step,x / ,1,,,6 / 1,0,5,1,2 / 0,0,-1,0,1 / ,0,,,3 / 0,1,5,8,5 / 1,1,-1,7,4", {}),
    ],
)
def test_a_final_observation_needs_no_step_number(table, rows, options):
    assert steps_of(table(rows), **options) == [
        ([1], 0, -1, [2]),
        ([2], 1, 5, [3]),
        ([4], 1, -1, [5]),
        ([5], 0, 5, [6]),
    ]


def test_a_column_that_no_final_observation_has_is_left_out(table):
    assert open_dataset(table(FINAL_ROWS)).observation_spec.features == (Feature("x"),)


def test_final_observations_follow_the_steps_of_their_own_file(table, tmp_path):
    table("episode,step,x,action,reward / 0,0,1,0,0 / 0,,2,,", "a.csv")
    table("episode,step,x,action,reward / 0,0,3,0,0 / 0,1,4,0,0 / 0,,5,,", "b.csv")
    assert [(step[0], step[3]) for step in steps_of(tmp_path)] == [([1], [2]), ([3], [4]), ([4], [5])]


def test_short_episodes_are_read_together_and_keep_their_own_ids(table):
    rows = " / ".join(f"{n},{n},{n % 2},1,1" for n in range(3000))
    dataset = open_dataset(table(f"episode,x,action,reward,terminated / {rows}"))
    assert len(dataset.parts) == 1
    assert [(e.id, e.observations[0][0, 0]) for e in dataset.episodes()] == [(n, n) for n in range(3000)]
