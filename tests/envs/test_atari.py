"""Atari's options, older ids, and games that a factory makes."""

import gymnasium as gym
import pytest

from hvd_rl import InputError
from tests.actors.stepping import episode, stepper_of, warnings_of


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
