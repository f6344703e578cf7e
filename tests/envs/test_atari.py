"""Atari's options, older ids, and games that a factory makes."""

import contextlib

import gymnasium as gym
import pytest

from hvd_rl import InputError
from hvd_rl.runs.policy_file import read_policy
from hvd_rl.specs.rows import TERMINAL
from tests.actors.stepping import episode, objections_to, rows_of, stepper_of, vector_stepper_of
from tests.support.jobs import train


def test_an_atari_game_stays_whole_under_life_loss_info():
    stepper = stepper_of("ALE/Breakout-v5", kwargs={"life_loss_info": True}, info_metrics=("lives",))
    assert episode(stepper, action=1)["info"].tolist() == [0]
    assert "life_loss_info has no effect" in stepper.objections[0].text


@pytest.mark.parametrize("in_lockstep", [False, True])
def test_with_episodic_life_each_life_is_an_episode_and_the_score_is_the_games(in_lockstep):
    stepper = stepper_of("ALE/Breakout-v5", kwargs={"episodic_life": True}, in_lockstep=in_lockstep)
    rows = rows_of(stepper, 400, action=1)
    assert (rows["kind"] == TERMINAL).cumsum()[rows["ended"]][:2].tolist() == [5, 10]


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


def test_an_id_that_skips_frames_at_random_is_refused_until_the_skip_is_fixed():
    (objection,) = objections_to("Pong-v4")
    assert "env.id=ALE/Pong-v5" in objection and "env.kwargs.frameskip=4" in objection
    assert not objections_to("Pong-v4", kwargs={"frameskip": 4})


def test_a_factorys_atari_game_gets_four_frames_unless_it_stacks_its_own():
    game = gym.make("ale_py:ALE/Breakout-v5", obs_type="grayscale", mode=4)
    stepper = stepper_of(game)
    assert (stepper.frame_stack, stepper.new_warnings()) == (4, [])
    assert stepper_of(gym.wrappers.FrameStackObservation(game, 4)).frame_stack == 1


def pooled(**options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("Breakout-v5", num_envs=1, num_threads=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "frames"),
    [
        (lambda: gym.make("ale_py:ALE/Pong-v5"), 4),
        (lambda: gym.make("ale_py:ALE/Pong-v5", obs_type="ram"), 1),
        (lambda: gym.make_vec("ale_py:ALE/Pong-v5", 1, "async"), 4),
        (lambda: gym.make_vec("ale_py:ALE/Pong-v5", 1, stack_num=1), 4),
        (lambda: gym.make_vec("ale_py:ALE/Pong-v5", 1), 1),
        (lambda: pooled(stack_num=1), 4),
        (pooled, 1),
    ],
)
def test_single_frames_are_stacked_whichever_library_makes_the_game(make, frames):
    with contextlib.closing(make()) as env:
        assert stepper_of(env).frame_stack == frames


@pytest.mark.slow
@pytest.mark.parametrize("make_stepper", [stepper_of, vector_stepper_of])
@pytest.mark.parametrize(
    "make",
    [
        lambda: pooled(episodic_life=True, reward_clip=True),
        lambda: gym.make_vec("ale_py:ALE/Breakout-v5", 1, life_loss_info=True),
    ],
)
def test_breakout_is_scored_by_the_game_of_five_lives(make, make_stepper):
    rows = rows_of(make_stepper(make()), 400, action=1)
    lives_lost = (rows["kind"] == TERMINAL).cumsum()
    assert lives_lost[rows["ended"]][:2].tolist() == [5, 10]


@pytest.mark.slow
def test_a_run_on_a_factorys_game_sees_four_frames(tmp_path):
    (tmp_path / "game.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('ale_py:ALE/Pong-v5', obs_type='grayscale')"
    )
    settings = ["train.env_steps=128", "train.warmup_env_steps=256", "replay.capacity=1000", "actors.envs=1"]
    factory = f"env.factory={tmp_path}/game.py:make"
    train(tmp_path / "run", factory, *settings, "evaluation.episodes=0", preset="atari")
    assert read_policy(tmp_path / "run/policy.npz").frame_stack == 4
