"""The task that an env, a log and a trained policy agree on, from plain data alone."""

from dataclasses import replace

import numpy as np
import pytest

from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.spaces.reconcile import (
    DatasetFacts,
    EnvFacts,
    Measurements,
    PolicyFacts,
    plan_reading,
    reconcile,
)
from hvd_rl.errors import InputError
from hvd_rl.specs.spaces import ActionSpec, Feature, Field, ObservationSpec, TaskSpec

NEW_POLICY = PolicyFacts()
FLOATS = ObservationSpec((Field((), (4,), "float32"),))
TWO_ACTIONS = ActionSpec(2)


def bytes_up_to(high):
    return ObservationSpec((Field((), (4,), "uint8", high=high),))


def task_with(observation=FLOATS, action=TWO_ACTIONS, masked=False):
    return TaskSpec(observation, action, masked)


def box_env(low, high):
    return EnvFacts(task_with(action=box_action([1], low, high, "float32")))


def discrete_log(taken=(0, 1), observation=FLOATS, **measured):
    """Returns a log that states no actions, and took each of these ten times."""
    return DatasetFacts("log", observation, measured=Measurements(dict.fromkeys(taken, 10), **measured))


def box_log(least, greatest, **stated):
    measured = Measurements(action_extent=np.array([[least], [greatest]], float))
    return DatasetFacts("log", FLOATS, box_action([1]), measured=measured, **stated)


def test_an_env_alone_gives_its_own_task():
    assert reconcile(EnvFacts(task_with()), None, NEW_POLICY) == (task_with(), [], None, None)


def test_initial_weights_for_other_actions_are_refused():
    policy = PolicyFacts(task_with(action=ActionSpec(3)))
    with pytest.raises(InputError, match="initial_weights has 3 actions, but the env has 2 actions"):
        reconcile(EnvFacts(task_with()), None, policy)


@pytest.mark.parametrize(("warm_started", "high"), [(True, 255), (False, 3)])
def test_a_resumed_run_keeps_its_scale_only_if_it_was_not_the_envs(warm_started, high):
    policy = PolicyFacts(resumed_task=task_with(bytes_up_to(255)), warm_started=warm_started)
    assert reconcile(EnvFacts(task_with(bytes_up_to(3))), None, policy).task.observation == bytes_up_to(high)


def test_values_that_the_weights_have_no_code_for_stop_training_but_not_playing():
    def one_of(count):
        return task_with(ObservationSpec((Field((), (), "int64", (count,), (0,)),)))

    with pytest.raises(InputError, match="one of 4 values from 0, but the env gives one of 5"):
        reconcile(EnvFacts(one_of(5)), None, PolicyFacts(one_of(4)))
    assert reconcile(EnvFacts(one_of(5)), None, PolicyFacts(one_of(4), only_plays=True)).warnings == []


def test_a_policy_keeps_the_range_of_its_log_unless_that_was_normalized():
    policy = PolicyFacts(task_with(action=box_action([1], -1, 1)), only_plays=True)
    reconciled = reconcile(box_env(-2, 2), None, policy)
    assert reconciled.task.action.high == (1,)
    assert "acts only in [-1, 1], which its log spanned, and the env takes [-2, 2]" in reconciled.warnings[0]
    with pytest.raises(InputError, match=r"in \[-1, 1\], but the env has .* in \[-2, 2\]"):
        reconcile(box_env(-2, 2), None, replace(policy, learned_normalized=True))


def test_a_log_alone_has_only_the_actions_that_it_took():
    reconciled = reconcile(None, discrete_log([1, 3]), NEW_POLICY)
    assert (reconciled.task.action.numbers, reconciled.warnings) == ((1, 3), [])


def test_one_action_far_from_the_others_is_refused_and_a_common_one_is_a_code():
    rare = DatasetFacts("log", FLOATS, measured=Measurements({0: 500, 1: 500, 999: 1}))
    with pytest.raises(InputError, match=r"the action 999, in 1 of 1,001 steps.*action_labels=\[0,1,999\]"):
        reconcile(None, rare, NEW_POLICY)
    assert reconcile(None, discrete_log([0, 1, 999]), NEW_POLICY).task.action.numbers == (0, 1, 999)


@pytest.mark.parametrize("mask", [{"mask_width": 2, "masks_are_flags": False}, {"mask_width": 1}])
def test_a_malformed_mask_in_the_observation_is_refused_unless_masks_are_off(mask):
    with pytest.raises(InputError, match=r"env\.action_mask=false"):
        reconcile(None, discrete_log(**mask), NEW_POLICY)
    assert reconcile(None, replace(discrete_log(**mask), obey_masks=False), NEW_POLICY).task == task_with()


def test_the_env_says_how_many_actions_there_are_and_a_log_has_to_stay_among_them():
    env = EnvFacts(task_with(action=ActionSpec(5)))
    assert reconcile(env, discrete_log([1, 3]), NEW_POLICY).task.action == ActionSpec(5)
    with pytest.raises(InputError, match="log has actions from 1 to 5, but the env has 5 actions"):
        reconcile(env, discrete_log([1, 5]), NEW_POLICY)


def test_a_log_has_to_fit_the_resumed_run_rather_than_the_weights_that_it_began_with():
    policy = PolicyFacts(task_with(action=ActionSpec(9)), resumed_task=task_with())
    with pytest.raises(InputError, match="but the run that is resumed has 2 actions"):
        reconcile(None, discrete_log([0, 5]), policy)


def test_text_actions_fit_an_env_only_in_an_order_that_the_user_gave():
    log = replace(discrete_log(), action=ActionSpec(2, labels=("buy", "sell")))
    with pytest.raises(InputError, match="has text actions, and the env has numbered ones"):
        reconcile(EnvFacts(task_with()), log, NEW_POLICY)
    ordered = replace(log, labels_given=True)
    assert reconcile(EnvFacts(task_with()), ordered, NEW_POLICY).task.action.labels == ("buy", "sell")


def test_masks_give_the_number_of_actions_only_if_they_are_obeyed():
    log = discrete_log(mask_width=3)
    assert reconcile(None, log, NEW_POLICY).task == task_with(action=ActionSpec(3), masked=True)
    assert reconcile(None, replace(log, obey_masks=False), NEW_POLICY).task == task_with()


def test_the_policy_takes_the_envs_masks_though_the_logs_rows_have_none():
    reconciled = reconcile(EnvFacts(task_with(masked=True)), discrete_log(), NEW_POLICY)
    assert (reconciled.task.masked, reconciled.log_task.masked) == (True, False)


@pytest.mark.parametrize(("collects", "masked"), [(True, False), (False, True)])
def test_a_logs_masks_count_unless_an_env_without_any_collects_beside_it(collects, masked):
    env = EnvFacts(task_with(), collects=collects)
    assert reconcile(env, discrete_log(mask_width=2), NEW_POLICY).task.masked == masked


def test_small_bytes_are_scaled_by_their_largest_unless_an_env_states_a_scale():
    log = discrete_log(observation=bytes_up_to(255), largest_bytes={"observation": 9})
    assert reconcile(None, log, NEW_POLICY).task.observation == bytes_up_to(9)
    reconciled = reconcile(EnvFacts(task_with(bytes_up_to(3))), log, NEW_POLICY)
    assert reconciled.task.observation == bytes_up_to(3)
    assert reconciled.warnings == ["log: observation reaches 9, but only 3 in the env."]


def test_a_logs_floats_are_not_rounded_so_they_cannot_join_an_envs_integers():
    env = EnvFacts(task_with(ObservationSpec((Field((), (4,), "int64"),))))
    assert reconcile(env, discrete_log(), NEW_POLICY).task.observation == FLOATS
    with pytest.raises(InputError, match="holds floats, which cannot join the env's integers"):
        reconcile(replace(env, collects=True), discrete_log(), NEW_POLICY)


def test_only_a_recurrent_policy_keeps_the_order_of_a_tables_rows():
    log = replace(discrete_log(), row_order={"episode": "shop"})
    assert reconcile(None, log, NEW_POLICY).task.row_order == {}
    assert reconcile(None, log, PolicyFacts(recurrent=True)).task.row_order == {"episode": "shop"}


def test_a_table_is_encoded_as_the_resumed_run_was_and_else_as_the_initial_weights_were():
    table_task = task_with(replace(FLOATS, features=(Feature("stock"),)))
    weights_task = task_with(action=ActionSpec(3))
    assert PolicyFacts(weights_task, resumed_task=table_task).encoding == table_task
    assert PolicyFacts(weights_task, resumed_task=task_with()).encoding == weights_task


def test_reading_is_planned_without_measurements_in_the_envs_keys_and_channel_order():
    logged = ObservationSpec((Field(("camera",), (3, 10, 12), "uint8"), Field(("clock",), (), "int64")))
    wanted = ObservationSpec((Field(("camera",), (10, 12, 3), "uint8"),))
    plan = plan_reading(EnvFacts(task_with(wanted)), DatasetFacts("log", logged), NEW_POLICY)
    assert plan.observation == wanted
    assert plan.warnings == ["log: observation/clock is left out, since the env does not have it."]


def test_whole_numbers_are_read_as_amounts_for_an_env_with_one_continuous_action():
    plan = plan_reading(box_env(-2, 2), DatasetFacts("log", FLOATS), NEW_POLICY)
    assert (plan.logged_action.low, plan.logged_action.high) == ((-np.inf,), (np.inf,))


def test_a_box_that_nothing_bounds_gets_the_range_of_the_log():
    action = reconcile(None, box_log(3.5, 7), NEW_POLICY).task.action
    assert (action.low, action.high) == ((3.5,), (7,))


def test_normalized_actions_are_stretched_and_their_densities_shrink_to_match():
    log = box_log(-1, 0.5, actions_normalized=True)
    rows = {"action": np.float32([[-1], [0.5]]), "propensity": np.float32([1, 2.5])}
    reconcile(box_env(0, 10), log, NEW_POLICY).box_conversion.apply(rows)
    assert rows["action"].tolist() == [[0], [7.5]]
    assert rows["propensity"] == pytest.approx([0.2, 0.5])  # the range is five times as wide


def test_actions_outside_the_envs_bounds_are_refused_or_clipped_without_their_densities():
    with pytest.raises(InputError, match=r"span \[-3, 1\], but the env has the bounds \[-2, 2\]"):
        reconcile(box_env(-2, 2), box_log(-3, 1), NEW_POLICY)
    rows = {"action": np.float32([[-3], [1]]), "propensity": np.float32([1, 1])}
    reconcile(box_env(-2, 2), box_log(-3, 1, clip_actions=True), NEW_POLICY).box_conversion.apply(rows)
    assert (rows["action"].tolist(), list(rows)) == ([[-2], [1]], ["action"])
