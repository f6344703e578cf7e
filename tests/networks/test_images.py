"""Images reach the convolutions the same way, whichever order the env has them in."""

import json
import tarfile
import timeit
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import hvd_rl
from hvd_rl.serving.saved_run import open_run
from hvd_rl.specs.spaces import ActionSpec, Field, ObservationSpec, TaskSpec
from tests.actors.simulators import Planes
from tests.actors.stepping import stepper_of
from tests.experiments.made_up import command, policy_run
from tests.support.jobs import ROOT, train
from tests.support.marks import slow
from tests.support.networks import agent_settings, network_of


def q_values(frames):
    """`frames` is [batch, frames, *shape]."""
    field = Field((), frames.shape[2:], "uint8")
    task = TaskSpec(ObservationSpec((field,)), ActionSpec(3))
    return network_of(agent_settings(hidden_units=[8]), task, frames.shape[1])(
        field.join_frames(frames)
    ).q.numpy()


@pytest.mark.parametrize(
    "arrange",
    [
        lambda frames: frames.transpose(0, 1, 4, 2, 3),
        lambda frames: frames[:, None],
        lambda frames: frames.transpose(0, 1, 4, 2, 3)[:, None],
        lambda frames: frames.reshape(2, 2, 2, 8, 9, 3),
    ],
    ids=["channels first", "stacked by the env", "both", "stacked twice"],
)
def test_any_order_gives_the_values_of_channels_last(arrange):
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 8, 9, 3), dtype=np.uint8)
    assert np.array_equal(q_values(arrange(frames)), q_values(frames))


@pytest.mark.parametrize("trained", [False, slow(True)])
def test_stacked_planes_stay_first_in_training_make_env_and_export(trained, tmp_path):
    env = ["env.factory=tests.actors.simulators:Planes", "env.kwargs.shape=[1,6,6]", "env.frame_stack=3"]
    steps = ["train.env_steps=64", "train.warmup_env_steps=32", "train.round_env_steps=32"]
    env += ["actors.envs=1", "agent.hidden_units=[4]", "evaluation.episodes=0"]
    if trained:
        train(tmp_path / "run", *env, *steps)
    else:
        policy_run(tmp_path / "run", stepper_of(Planes([1, 6, 6])).task, *env, frames=3)
    policy = hvd_rl.load_policy(tmp_path / "run", trust_code=True)
    game = policy.make_env()
    game.reset()
    seen = game.step(0)[0]
    assert seen.tolist() == [np.full((6, 6), time).tolist() for time in (0, 1, 2)]
    assert policy.q_values(seen[None]).shape == (1, 3)
    command("export", tmp_path / "run", tmp_path / "model")
    description = json.loads((tmp_path / "model/policy.json").read_text())
    assert description["inputs"]["observation"]["shape"] == [None, 3, 6, 6]


@pytest.fixture
def released(tmp_path):
    """Runs that release 311be2c trained on [2, 5, 5] and [1, 36, 36], two frames each, and on [2, 4, 4, 3]."""
    with tarfile.open(ROOT / "tests/data/runs_without_layouts.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "shape", "answer"),
    [
        ("small", (2, 5, 10), [0.45963785, -0.09710781, -0.24046011]),
        ("large", (1, 36, 72), [0.02597620, 0.21634498, -0.08708147]),
        ("stacked", (2, 4, 4, 3), [0.50290728, -0.04413107, -0.22733359]),
    ],
)
def test_a_run_without_layouts_answers_as_it_did(released, name, shape, answer):
    policy = hvd_rl.load_policy(released / name, trust_code=True)
    assert policy.make_env().reset()[0].shape == shape
    observation = (np.arange(np.prod(shape)) * 7 % 256).reshape(1, *shape)
    assert policy.q_values(observation)[0] == pytest.approx(answer, abs=1e-6)


def test_a_run_without_layouts_resumes_and_warm_starts_with_its_own_network(released):
    config = released / "small/config.yaml"
    longer = hvd_rl.load_config(config, ["train.env_steps=128"])
    warm = hvd_rl.load_config(config, [f"agent.initial_weights={released / 'small'}"])
    for settings, run, steps in [(longer, "small", 128), (warm, "warm", 64)]:
        assert hvd_rl.train(settings, released / run)["env_steps"] == steps
        assert hvd_rl.load_policy(released / run, trust_code=True).make_env().reset()[0].shape == (2, 5, 10)


def test_one_image_gets_its_values_in_a_batch_and_takes_no_longer_than_two(tmp_path):
    task = TaskSpec(ObservationSpec((Field((), (84, 84, 4), "uint8"),)), ActionSpec(3))
    run = policy_run(tmp_path / "run", task, "agent.network=nature")
    network = open_run(run).network()
    images = np.random.default_rng(0).integers(256, size=(2, 84, 84, 4), dtype=np.uint8)
    in_a_job = tf.function(lambda observation: network(observation).q, autograph=False)
    for values_of in (hvd_rl.load_policy(run).q_values, in_a_job):
        np.testing.assert_allclose(values_of(images[:1]), values_of(images)[:1], atol=1e-5)
        one, two = (min(timeit.repeat(partial(values_of, images[:rows]), number=1)) for rows in (1, 2))
        assert one < 8 * two  # oneDNN's plain loops take 30 times as long, or more
