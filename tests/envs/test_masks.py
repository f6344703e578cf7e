"""The forms that an action mask may take, and masks that are malformed or not read."""

import numpy as np
import pytest
from gymnasium import spaces

from hvd_rl import JobError
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, stepper_of, warnings_of

PARTS = [np.array([True, True]), np.array([True, False, True])]


def crane(masks):
    """Returns an env whose action has two elements, and whose `action_masks` is `masks`."""
    env = Strict(spaces.MultiDiscrete([2, 3]))
    env.action_masks = masks
    return env


@pytest.mark.parametrize(
    "masks",
    [
        lambda: PARTS,
        lambda: [part.tolist() for part in PARTS],
        lambda: np.array(PARTS, object),
        lambda: (tuple(PARTS),),
        [1, 1, 1, 0, 1],
    ],
)
def test_a_mask_may_have_one_array_for_each_element(masks):
    assert episode(stepper_of(crane(masks)))["mask"].tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("mask", [PARTS[:1], [1, [1, 1]], {"a": 1}, "11101"])
def test_a_malformed_mask_is_named(mask):
    with pytest.raises(JobError, match=r"the action mask .* should be 5 values"):
        episode(stepper_of(crane(lambda: mask)))


class Chess(Tank):
    def legal_actions(self):
        return [0]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Tank(step_info={"action_mask": [1, 0]}), "action_mask in the info of a later step"),
        (Tank(step_info={"action_masks": [1, 0]}), "action_masks in the info"),
        (Chess(), "legal_actions in its methods"),
    ],
)
def test_a_mask_that_is_not_read_is_pointed_out(env, words):
    (warning,) = warnings_of(env, episodes=2)
    assert words in warning
    assert not warnings_of(env, action_mask=False)
