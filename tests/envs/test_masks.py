"""The forms that an action mask may take, and masks that are malformed or not read."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from hvd_rl import InputError, JobError
from hvd_rl.envs.masks import bypassed_mask_problem, find_mask_source
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, objections_to, rows_of, stepper_of, vector_stepper_of
from tests.support.jobs import train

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


class Coupons(Tank):
    """Action 1 may be used once. `stated` gives the info for a list of flags, and `from_reset` says if reset has it."""

    def __init__(self, stated=lambda flags: {"action_mask": flags}, from_reset=False):
        super().__init__()
        self.stated = stated
        self.from_reset = from_reset

    def reset(self, **options):
        self.used = False
        return super().reset(**options)[0], self.stated([1, 1]) if self.from_reset else {}

    def step(self, action):
        self.used = self.used or bool(action)
        return *super().step(action)[:4], self.stated([1, int(not self.used)])


class Chess(Coupons):
    def __init__(self):
        super().__init__(lambda flags: {})

    def legal_actions(self):
        return [0] if self.used else [0, 1]


def as_single(make, **settings):
    return stepper_of(make(), **settings)


def as_vector(make, **settings):
    return vector_stepper_of(RecordEpisodeStatistics(SyncVectorEnv([make] * 2)), **settings)


def masks_after_using_the_coupon(stepper):
    return rows_of(stepper, 2, action=1)["mask"].tolist()


OBEYED = [[True, True], [True, False], [True, False]]
FORMS = {
    "action_mask": np.int8,
    "action_masks": np.bool_,
    "avail_actions": np.int8,
    "legal_actions": lambda flags: np.flatnonzero(flags).tolist(),
    "valid_actions": lambda flags: set(np.flatnonzero(flags).tolist()),
}


@pytest.mark.parametrize("stepper", [as_single, as_vector])
@pytest.mark.parametrize("name", FORMS)
def test_a_mask_that_only_step_gives_is_refused_and_the_advice_has_it_obeyed(name, stepper):
    def make():
        return Coupons(lambda flags: {name: FORMS[name](flags)})

    with pytest.raises(
        InputError, match=f"{name} in the info of a later step.* env.action_mask={name} to obey"
    ):
        rows_of(stepper(make), 2, action=1)
    assert masks_after_using_the_coupon(stepper(make, action_mask=name)) == OBEYED
    assert len(rows_of(stepper(make, action_mask=False), 2, action=1)) == 3


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (Chess, "legal_actions"),
        (lambda: Coupons(lambda flags: {"action_masks": flags}, from_reset=True), "action_masks"),
    ],
)
def test_a_mask_under_another_name_is_refused_before_the_first_step(make, name):
    (objection,) = objections_to(make())
    assert f"Set env.action_mask={name} to obey it" in objection
    assert masks_after_using_the_coupon(stepper_of(make(), action_mask=name)) == OBEYED


def test_any_name_may_be_set_and_a_misspelt_one_is_refused():
    env = Coupons(lambda flags: {"allowed": flags}, from_reset=True)
    assert masks_after_using_the_coupon(stepper_of(env, action_mask="allowed")) == OBEYED
    with pytest.raises(InputError, match=r"names alowed.* Did you mean allowed"):
        stepper_of(env, action_mask="alowed")


@pytest.mark.parametrize("info", [{"valid_actions": 7}, {"action_mask": [1, 1]}, {"mask": [1, 0]}])
def test_what_rules_out_no_action_is_no_reason_to_refuse(info):
    stepper = stepper_of(Tank(step_info=info))
    assert episode(stepper)["score"] == 30
    assert not stepper.objections


@pytest.mark.slow
def test_following_the_advice_gives_the_best_legal_return(tmp_path):
    env = [f"env.factory={__name__}:PaidCoupons", "actors.processes=1", "train.env_steps=3072"]
    with pytest.raises(InputError, match=r"env\.action_mask=action_mask"):
        train(tmp_path / "run", *env, preset="dqn")
    summary = train(tmp_path / "run", *env, "env.action_mask=action_mask", preset="dqn")
    assert summary["eval_return"] == 1


class PaidCoupons(Coupons):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation + self.time, float(action), *rest


class Desk(gym.Env):
    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(3)

    def action_masks(self):
        return [1, 1, 0]


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 2 - action


class ReversedWithMask(Reversed):
    def action_masks(self):
        return self.env.action_masks()[::-1]


class Slippery(gym.ActionWrapper):
    def action(self, action):
        return self.np_random.integers(3)


@pytest.mark.parametrize(
    ("wrapper", "info", "cure"),
    [
        (Reversed, {}, "Give it a method action_masks()"),
        (ReversedWithMask, {"action_mask": [1, 1, 0]}, "Have it rewrite action_mask"),
        (ReversedWithMask, {}, None),
        (Slippery, {}, None),
    ],
)
def test_a_mask_from_beneath_a_wrapper_that_renumbers_the_actions_is_refused(wrapper, info, cure):
    env = gym.wrappers.TimeLimit(wrapper(Desk()), 5)
    problem = bypassed_mask_problem(env, find_mask_source(env, 0, info, None))
    assert cure in problem if cure else problem is None
