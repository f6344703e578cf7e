"""Text, and the keys that `env.ignore_keys` names, are left out of the observation everywhere."""

import json
import re

import av
import numpy as np
import pytest

import hvd_rl
from hvd_rl.datasets.opening import open_dataset
from hvd_rl.serving.feature_checks import FeatureChecks
from hvd_rl.serving.graph_checks import GraphChecks
from hvd_rl.serving.signature import ServingFunction
from tests.actors.simulators import Maze
from tests.actors.stepping import objections_to, stepper_of
from tests.experiments.made_up import command, policy_run
from tests.support.jobs import QUICK, train
from tests.support.networks import network_of


@pytest.mark.parametrize("name", ["MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-Empty-5x5-v0"])
def test_minigrid_is_read_by_its_id_without_its_mission(name):
    stepper = stepper_of(name)
    assert (
        stepper.task.observation.describe()
        == "observation/direction int64[], observation/image uint8[7, 7, 3]"
    )
    assert not stepper.new_warnings() and not stepper.objections


def test_a_mission_that_varies_is_refused_until_it_is_named():
    (objection,) = objections_to("MiniGrid-Fetch-5x5-N2-v0")
    assert "observation/mission is text that varies" in objection and "env.ignore_keys=[mission]" in objection
    assert not objections_to("MiniGrid-Fetch-5x5-N2-v0", ignore_keys=("mission",))


@pytest.mark.slow
def test_minigrid_trains_by_its_id(tmp_path):
    assert train(tmp_path / "run", "env.id=MiniGrid-Empty-5x5-v0", *QUICK)["status"] == "finished"


@pytest.mark.parametrize(
    ("env", "keys", "words"),
    [
        (Maze(), ("arm", "mission", "imgae"), "names imgae, .* Did you mean image?"),
        (Maze(), ("arm", "zzz"), "Its keys are action_mask, arm/0, "),
        ("CartPole-v1", ("speed",), "one array, without keys"),
    ],
)
def test_a_name_that_matches_no_key_is_refused(env, keys, words):
    (objection,) = objections_to(env, ignore_keys=keys)
    assert re.search(words, objection)


@pytest.mark.parametrize(
    ("keys", "words"),
    [((), r"env\.ignore_keys=\[arm/1/past\]"), (("arm", "image", "action_mask"), "nothing is left")],
)
def test_what_cannot_be_read_is_refused_with_the_cure(keys, words):
    with pytest.raises(hvd_rl.InputError, match=words):
        stepper_of(Maze(), ignore_keys=keys)


def test_make_env_record_video_and_export_leave_out_the_same(tmp_path):
    keys = ["arm.1.past", "action_mask"]
    task = stepper_of(Maze(), ignore_keys=keys).task
    env = ["env.factory=tests.actors.simulators:Maze", f"env.ignore_keys={keys}", "actors.processes=1"]
    run = policy_run(tmp_path / "run", task, *env, "agent.hidden_units=[4]")
    game = hvd_rl.load_policy(run, trust_code=True).make_env()
    observation, info = game.reset()
    assert (observation.keys(), observation["arm"]) == ({"arm", "image"}, ((), {"angle": 2}))
    assert game.observation_space.contains(observation) and info["action_mask"].tolist() == [0, 1, 0]
    command("record", run, tmp_path / "log", "--steps", 2, "--trust-code")
    assert open_dataset(tmp_path / "log").observation_spec == task.observation
    command("evaluate", run, "--video", tmp_path / "a.gif", "--episodes", 1, "--trust-code")
    with av.open(tmp_path / "a.gif") as video:
        assert next(video.decode(video=0)).to_ndarray(format="rgb24")[0, 0].tolist() == [250, 10, 10]
    command("export", run, tmp_path / "model")
    inputs = json.loads((tmp_path / "model/policy.json").read_text())["inputs"]
    assert list(inputs) == ["observation_arm_1_angle", "observation_image", "mask"]


def test_an_export_obeys_the_newest_of_the_stacked_masks():
    task = stepper_of(Maze(), ignore_keys=("arm", "image")).task
    network = network_of(hvd_rl.load_config("cartpole").agent, task, 2)
    serving = ServingFunction(network, GraphChecks(FeatureChecks((), {}), for_onnx=False))
    newest = np.eye(3, dtype=np.int8)
    older = newest[[1, 2, 0]]
    assert serving.function(np.stack([older, newest], -1))["action"].numpy().tolist() == [0, 1, 2]


def test_a_policy_obeys_the_newest_of_the_stacked_masks(tmp_path):
    task = stepper_of(Maze(), ignore_keys=("arm", "image")).task
    policy = hvd_rl.load_policy(policy_run(tmp_path / "run", task, frames=2))
    newest = np.eye(3, dtype=np.int8)
    older = newest[[1, 2, 0]]
    assert policy.act({"action_mask": np.stack([older, newest], -1)}).tolist() == [0, 1, 2]
