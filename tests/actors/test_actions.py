"""Every action lies in the env's own space, dtype included."""

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import hvd_rl
from hvd_rl.envs.space_reading import action_spec
from hvd_rl.specs.spaces import ActionSpec
from tests.actors.simulators import Strict, Tank
from tests.actors.stepping import episode, stepper_of
from tests.experiments.made_up import command, policy_run, task_of
from tests.support.jobs import train
from tests.support.marks import slow

# name: space, what the network chose, what the env gets
SPACES = {
    "doubles": (spaces.Box(-0.1, 0.1, (2,), np.float64), [9, -9], [0.1, -0.1]),
    "switches": (spaces.MultiBinary([1, 3]), [1, 0, 1], [[1, 0, 1]]),
    "narrow": (spaces.MultiDiscrete([3, 4], dtype=np.int32), [2, 3], [2, 3]),
    "halves": (spaces.Box(-0.1, 0.5, (1,), np.float16), [9], [0.5]),
    "integers": (spaces.Box(np.int8([-128, 3]), np.int8([127, 5]), dtype=np.int8), [255, 0], [127, 3]),
    "flags": (spaces.Box(0, 1, (2,), bool), [1, 0], [True, False]),
    "one byte": (spaces.Box(1, 4, (), np.uint8), [3], 4),
    "short": (spaces.Discrete(3, start=-1, dtype=np.int16), 0, -1),
}


@pytest.mark.parametrize("name", SPACES)
def test_the_env_gets_its_own_values(name):
    space, chosen, expected = SPACES[name]
    (values,) = action_spec(space).env_values(np.array([chosen], action_spec(space).field.dtype))
    assert (values.tolist(), values.dtype) == (expected, space.dtype)
    assert episode(stepper_of(Strict(space)), chosen)["length"] == 3


@pytest.mark.parametrize("name", ["doubles", "switches", *map(slow, list(SPACES)[2:])])
def test_the_policy_and_its_export_give_the_same_actions_of_the_space(name, tmp_path):
    space, _, _ = SPACES[name]
    observations = np.linspace(-50, 50, 9, dtype="f")[:, None]
    run = policy_run(tmp_path / "run", task_of(Tank.observation_space, space), preset="cartpole-ppo")
    actions = hvd_rl.load_policy(run).act(observations)
    command("export", run, tmp_path / "policy.onnx")
    (served,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        ["action"], {"observation": observations}
    )
    assert served.dtype == actions.dtype == space.dtype
    assert served.astype(float) == pytest.approx(actions.astype(float), abs=1e-3)
    assert all(space.contains(batch[row, ...]) for batch in (actions, served) for row in range(9))


def test_a_spec_stored_without_a_dtype_is_the_same_task_and_stays_in_bounds():
    space, _, _ = SPACES["doubles"]
    stored = ActionSpec.from_json({"count": 2, "shape": [2], "low": [-0.1, -0.1], "high": [0.1, 0.1]})
    (action,) = stored.env_values(np.float32([[9, -9]]))
    assert stored == action_spec(space)
    assert action.dtype == np.float32 and space.contains(action) and action == pytest.approx([0.1, -0.1])


def test_an_integer_box_with_too_many_values_is_refused():
    with pytest.raises(hvd_rl.InputError, match="1,000,001 values in all"):
        action_spec(spaces.Box(0, 10**6, (1,), np.int64))


@pytest.mark.slow
def test_ppo_learns_multibinary_actions_and_records_them(tmp_path):
    env = ["env.factory=tests.actors.simulators:Switches", "actors.processes=1", "evaluation.episodes=2"]
    train(tmp_path / "run", *env, "train.env_steps=4096", preset="cartpole-ppo")
    assert hvd_rl.load_policy(tmp_path / "run").act(np.float32([[1000]])).tolist() == [[1, 0, 1]]
    command("record", tmp_path / "run", tmp_path / "log", "--steps", 8, "--trust-code")
    assert (tmp_path / "log/features.json").exists()
