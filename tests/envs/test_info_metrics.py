"""`env.info_metrics`: nested keys, and keys that never come."""

import pytest

from hvd_rl import JobError
from tests.actors.simulators import Tank
from tests.actors.stepping import episode, stepper_of, warnings_of


def test_nested_info_metrics_are_read_by_either_spelling():
    env = Tank({"cost": {"fuel": 2, "a.b": {"c": 3}}, "x/y": 4, "x": {"y": 5}})
    stepper = stepper_of(env, info_metrics=("cost.fuel", "cost/fuel", "cost/a.b/c", "x/y"))
    assert episode(stepper)["info"].tolist() == [2, 2, 3, 4]
    assert not stepper.new_warnings()
    with pytest.raises(JobError, match="such as cost/fuel"):
        episode(stepper_of(env, info_metrics=("cost",)))


def test_an_info_metric_that_never_comes_is_reported_once_and_a_misspelt_one_at_once():
    env = Tank({"cost": {"fuel": 2}})
    assert not warnings_of(env, episodes=4, info_metrics=("won",))
    (warning,) = warnings_of(env, episodes=9, info_metrics=("won",))
    assert "names won" in warning
    (warning,) = warnings_of(env, info_metrics=("cost.feul",))
    assert "Did you mean cost/fuel?" in warning
