"""Masks, info metrics, Atari's options and envs from before Gymnasium."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from hvd_rl import InputError, JobError
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, stepper_of, warnings_of

PARTS = [np.array([True, True]), np.array([True, False, True])]


def crane(masks):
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


def test_an_atari_game_stays_whole_under_life_loss_info():
    stepper = stepper_of("ALE/Breakout-v5", kwargs={"life_loss_info": True}, info_metrics=("lives",))
    assert episode(stepper, action=1)["info"].tolist() == [0]
    assert "life_loss_info is ignored" in stepper.new_warnings()[0]


@pytest.mark.parametrize(
    ("name", "kwargs", "words"),
    [
        ("ALE/Pong-v5", {"mode": 1}, r"env\.kwargs\.mode: .*env\.factory"),
        ("ALE/Pong-v5", {"frame_skip": 2}, "Did you mean frameskip"),
        ("PongDeterministic-v4", {}, "Did you mean ALE/Pong-v5"),
        ("Pong-ram-v4", {}, "Did you mean ALE/Pong-v5"),
    ],
)
def test_atari_refusals_name_the_way_forward(name, kwargs, words):
    with pytest.raises(InputError, match=words):
        stepper_of(name, kwargs=kwargs)


def test_an_old_atari_id_is_played_and_points_to_the_current_one():
    (warning,) = warnings_of("Pong-v4", episodes=0)
    assert "ALE/Pong-v5" in warning


def test_a_factorys_atari_game_is_told_to_stack_frames():
    game = gym.make("ale_py:ALE/Breakout-v5", obs_type="grayscale", mode=4)
    (warning,) = warnings_of(game, episodes=0)
    assert "env.frame_stack=4" in warning
    assert not warnings_of(game, episodes=0, frame_stack_given=True)
    assert not warnings_of(gym.wrappers.FrameStackObservation(game, 4), episodes=0)


class OldReset(Tank):
    def reset(self):
        return np.zeros(1, np.float32)


class BareReset(Tank):
    def reset(self, **_):
        return np.zeros(1, np.float32)


class OldStep(Tank):
    def step(self, action):
        return np.zeros(1, np.float32), 0.0, True, {}


@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize(
    ("kind", "error", "words"),
    [
        (OldReset, InputError, "reset has to take seed="),
        (BareReset, InputError, r"return \(observation, info\)"),
        (OldStep, JobError, r"step has to return \(observation, reward, terminated"),
    ],
)
def test_the_interface_of_gym_is_named_also_beneath_a_wrapper(wrap, kind, error, words):
    with pytest.raises(error, match=words):
        episode(stepper_of(wrap(kind())))


def test_what_comes_from_gym_is_called_so():
    old = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    for env in (Strict(old), old):
        with pytest.raises(InputError, match="from `gym`, not `gymnasium`"):
            stepper_of(env)
