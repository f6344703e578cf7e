"""`evaluate --video` shows the episode that it scores first."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from gymnasium import spaces

import hvd_rl
from hvd_rl.envs.camera import filmed_env, read_reel
from hvd_rl.envs.environments import make_env
from hvd_rl.envs.recipe import EnvRecipe
from tests.experiments.made_up import command, policy_run, task_of
from tests.serving.filmed_envs import COLOURS, Lamp
from tests.support.envs import Forever
from tests.support.jobs import factory


def filmed(run, out, *more):
    """Returns what `evaluate` prints, the video's frames and its frame rate."""
    result = json.loads(command("evaluate", run, "--video", out, "--episodes", 2, "--json", *more))
    with av.open(out) as container:
        rate = container.streams.video[0].average_rate
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    return result, frames, rate


@pytest.mark.parametrize(
    ("env", "frames", "file", "size", "rate"),
    [
        ("CartPole-v1", 1, "a.mp4", (400, 600), 50),
        ("MinAtar/Breakout-v0", 1, "a.webm", (320, 320), 15),
        ("ALE/Pong-v5", 4, "a.mp4", (420, 320), 15),
    ],
)
@pytest.mark.slow
def test_bundled_games_are_filmed_in_colour(env, frames, file, size, rate, tmp_path):
    game = make_env(EnvRecipe(env))
    settings = [f"env.id={env}", "agent.hidden_units=[8]", "evaluation.max_episode_steps=30"]
    run = policy_run(
        tmp_path / "run", task_of(game.observation_space, game.action_space), *settings, frames=frames
    )
    result, video, found_rate = filmed(run, tmp_path / file)
    assert (video.shape[:3], found_rate) == ((result["video"]["frames"], *size), rate)
    assert result["video"]["return"] == result["returns"][0]
    assert np.ptp(video[-1], axis=-1).max() > 40, "it is grey"
    assert np.abs(video[0].astype(int) - video[-1]).max() > 60, "nothing moved"
    if env == "CartPole-v1":
        assert len(video) == result["returns"][0] + 1


def test_the_atari_picture_is_of_the_game_that_the_policy_plays(tmp_path):
    env = filmed_env({"id": "ALE/Breakout-v5"}, str(tmp_path / "reel"), 0)
    seen = [env.reset(seed=5)[0].copy()]
    seen += [env.step(action)[0].copy() for action in np.random.default_rng(0).integers(4, size=60)]
    # Sticky actions move the paddle by chance, so it stays in step only if the twin draws the same numbers.
    paddle = [
        np.median(np.flatnonzero(frame[191, 8:-8, 0])) + 8.5 for _, frame in read_reel(tmp_path / "reel")
    ]
    in_observation = [(np.median(np.flatnonzero(frame[76, 5:-5] > 40)) + 5.5) * 160 / 84 for frame in seen]
    assert np.ptp(paddle) > 20
    assert paddle == pytest.approx(in_observation, abs=2.5)


@pytest.mark.parametrize(
    ("env", "file", "colours"), [("Lamp", "a.gif", COLOURS), ("DrawnLamp", "a.mp4", 255 - COLOURS)]
)
def test_an_own_env_is_filmed_from_its_render_or_else_its_observations(env, file, colours, tmp_path):
    task = task_of(Lamp.observation_space, Lamp.action_space, masked=True)
    source = Path(__file__).parent
    run = policy_run(
        tmp_path / "run", task, f"env.factory={source / 'filmed_envs.py'}:{env}", "actors.processes=1"
    )
    with pytest.raises(hvd_rl.InputError, match="--trust-code"):
        filmed(run, tmp_path / file)
    _, video, _ = filmed(run, tmp_path / file, "--trust-code")
    assert video.mean((1, 2)) == pytest.approx(colours, abs=6)


def test_refusals_name_the_cause_and_leave_the_folder_as_it_was(tmp_path):
    run = policy_run(
        tmp_path / "run", task_of(Forever.observation_space, spaces.Discrete(2)), *factory("Forever")
    )
    (tmp_path / "mine.mp4").write_text("mine")
    for words, message in [
        (["mine.mp4"], "mine.mp4: already exists"),
        (["a.avi"], "should end in one of .mp4"),
        (["mine.mp4/a.mp4"], "cannot be written"),
        (["a.mp4", "--dataset", "log"], "Give one of the two"),
        (["a.mp4"], "Forever has nothing to film"),
        (["a.mp4", "env.id=CartPole-v1"], "but CartPole-v1 has observation"),
    ]:
        with pytest.raises(hvd_rl.InputError, match=message):
            command("evaluate", run, "--trust-code", "--video", tmp_path / words[0], *words[1:])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.mp4", "run"]
    assert (tmp_path / "mine.mp4").read_text() == "mine"
