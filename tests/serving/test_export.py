"""Both exports give the policy's outputs, in a process that cannot import hvd_rl."""

import json
import select
import socket
from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium import spaces

import hvd_rl
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec
from tests.experiments.made_up import command, policy_run, task_of
from tests.support import jobs
from tests.support.agents import AGENTS, BOX_AGENTS
from tests.support.envs import Dials, Nested
from tests.support.marks import slow

ROWS = 37
VECTOR = spaces.Box(-3, 3, (5,))
FROM_MINUS_2 = spaces.Discrete(4, start=-2)
PLAIN = task_of(VECTOR, FROM_MINUS_2)
MASKED = task_of(VECTOR, FROM_MINUS_2, masked=True)
TABLE = TaskSpec(
    spec_of([Feature("stock"), Feature("shop", ("north", "süd"))]), ActionSpec(3, 0, ("a", "b", "c"))
)
ODD_KEYS = spaces.Dict({"Leg-1": VECTOR, "leg 1": VECTOR, "action_mask": spaces.MultiBinary(4)})
BOX = spaces.Box(np.float32([[-0.1, -np.inf]]), np.float32([[0.2, np.inf]]))
SCREEN = spaces.Box(0, 255, (84, 84), np.uint8)
GRID = spaces.Box(0, 1, (10, 10, 4), bool)
# name: agent, task, frames, overrides
CASES = {name: (name, MASKED if name in ("rainbow", "bcq", "ppo") else PLAIN, 1, []) for name in AGENTS} | {
    "nested": ("dqn", task_of(Nested.observation_space, Nested.action_space), 2, []),
    "odd keys": ("dqn", task_of(ODD_KEYS, FROM_MINUS_2, masked=True), 1, []),
    "box": ("ppo", task_of(VECTOR, BOX), 1, []),
    "dials": ("impala", task_of(VECTOR, Dials.action_space), 1, []),
    "table": ("cql", TABLE, 1, []),
    "atari": ("dqn", task_of(SCREEN, FROM_MINUS_2), 4, []),
    "hl_gauss": ("dqn", PLAIN, 1, ["agent.head=hl_gauss"]),
    "minatar": ("dqn", task_of(GRID, FROM_MINUS_2), 1, []),
}
CASES |= {
    f"{name} network": ("dqn", task_of(SCREEN, FROM_MINUS_2), 4, [f"agent.network={name}"])
    for name in ("small_cnn", "impala", "btr", "bbf", "pqn_nature", "pqn_minatar", "hadamax")
}
CASES |= {f"box {name}": (name, task_of(VECTOR, BOX), 1, []) for name in BOX_AGENTS}
ALWAYS = ("box sac", "rainbow", "iqn", "bcq", "ppo", "nested", "odd keys", "box", "table", "minatar")


def inputs_for(task, frames):
    """Returns a batch of random observations, and their masks if the task has any."""
    generator = np.random.default_rng(3)
    leaves = []
    for field in task.observation.fields:
        shape = (ROWS, *field.stacked_shape(frames))
        if "float" in field.dtype:
            values = generator.normal(0, 2, shape)
        else:
            values = generator.integers(256 if field.dtype == "uint8" else 2, size=shape)
        if field.counts:
            starts = np.reshape(field.starts, (1, 1, *field.shape))
            values += field.join_frames(starts.repeat(frames, axis=1))
        leaves.append(values.astype(field.dtype))
    mask = generator.random((ROWS, task.action.count)) < 0.4
    mask[np.arange(ROWS), generator.integers(task.action.count, size=ROWS)] = True
    observation = task.observation.nest(leaves)
    if isinstance(observation, dict) and "action_mask" in observation:
        observation["action_mask"] = mask.astype(np.int8)
    return observation, mask if task.masked else None


def export_both(folder, run, observation, mask):
    """Returns the policy's own outputs. The inputs are named from the description alone, as a user would."""
    command("export", run, folder / "model")
    command("export", run, folder / "policy.onnx", "--format", "onnx")
    description = json.loads((folder / "model/policy.json").read_text())
    assert json.loads((folder / "policy.onnx.json").read_text()) == description
    inputs = {}
    for name, spec in description["inputs"].items():
        inputs[name] = observation if "path" in spec else mask
        for key in spec.get("path", []):
            inputs[name] = inputs[name][key]
    np.savez(folder / "inputs.npz", **inputs)
    policy = hvd_rl.load_policy(run)
    outputs = {"action": policy.act(observation, mask)}
    if policy.has_q_values:
        outputs["q_values"] = policy.q_values(observation)
    return outputs


def require_served_alike(expected):
    """Runs both models of each folder in `expected`, and compares their outputs with those given there."""
    jobs.run(Path(__file__).with_name("serve.py"), *expected, program="python")
    for folder, outputs in expected.items():
        labels = json.loads((folder / "policy.onnx.json").read_text())["action_labels"]
        for form in ("savedmodel", "onnx"):
            served = dict(np.load(folder / f"{form}.npz"))
            assert served.keys() == outputs.keys(), folder
            if labels:
                assert np.array(labels)[served.pop("action")].tolist() == outputs["action"].tolist()
            for name, values in served.items():
                assert (values.shape, values.dtype) == (outputs[name].shape, outputs[name].dtype), folder
                assert np.abs(values - outputs[name]).max() < 1e-4, (folder, form, name)


@pytest.mark.parametrize("names", [ALWAYS, slow([name for name in CASES if name not in ALWAYS])])
def test_every_agent_and_space_is_served_as_the_policy_acts(names, tmp_path):
    expected = {}
    for name in names:
        agent, task, frames, more = CASES[name]
        preset, overrides = (BOX_AGENTS if name.startswith("box ") else AGENTS)[agent]
        run = policy_run(tmp_path / name / "run", task, *overrides, *more, preset=preset, frames=frames)
        outputs = export_both(run.parent, run, *inputs_for(task, frames))
        expected[run.parent] = outputs
        assert len(np.unique(outputs.get("q_values", outputs["action"]), axis=0)) > 1, name
    require_served_alike(expected)


def test_a_table_policy_carries_its_feature_names_and_action_labels(tmp_path):
    printed = command("export", policy_run(tmp_path / "run", TABLE), tmp_path / "shop.onnx")
    (entry,) = onnx.load(tmp_path / "shop.onnx").metadata_props
    description = json.loads(entry.value)
    assert description["feature_names"] == ["stock", "shop=north", "shop=süd"]
    assert description["action_labels"] == ["a", "b", "c"]
    assert description["inputs"] == {"observation": {"dtype": "float32", "shape": [None, 3], "path": []}}
    assert "q_values: float32[batch, 3]" in printed


def test_best_exports_the_best_policy_and_bfloat16_becomes_float32(tmp_path):
    import onnxruntime

    policy_run(tmp_path / "run", PLAIN, best=True)
    observation = inputs_for(PLAIN, 1)[0]
    wanted = hvd_rl.load_policy(tmp_path / "run", best=True).q_values(observation)
    policy_run(tmp_path / "run", PLAIN, "agent.precision=bfloat16")
    command("export", tmp_path / "run", tmp_path / "best.onnx", "--best")
    (got,) = onnxruntime.InferenceSession(tmp_path / "best.onnx").run(
        ["q_values"], {"observation": observation}
    )
    assert got == pytest.approx(wanted, abs=1e-4)


def test_an_own_network_needs_trust_and_one_without_an_onnx_form_leaves_no_file(tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras, tensorflow as tf\n"
        "def build(x): return keras.layers.Lambda(tf.math.bessel_i0e, output_shape=(5,))(x)\n"
    )
    run = policy_run(tmp_path / "run", PLAIN, f"agent.network={tmp_path / 'net.py'}:build")
    with pytest.raises(hvd_rl.InputError, match="--trust-code"):
        command("export", run, tmp_path / "out/model")
    with pytest.raises(hvd_rl.InputError, match=r"no ONNX form: .*BesselI0e"):
        command("export", run, tmp_path / "out/model.onnx", "--trust-code")
    command("export", run, tmp_path / "out/model", "--trust-code")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model"]


@pytest.mark.parametrize(("taken", "out"), [("a", "a"), ("a.onnx", "a.onnx"), ("a.onnx.json", "a.onnx")])
def test_nothing_is_overwritten(taken, out, tmp_path):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(hvd_rl.InputError, match=f"{taken}: already exists"):
        command("export", policy_run(tmp_path / "run", PLAIN), tmp_path / out)
    assert (tmp_path / taken).read_text() == "mine"


@pytest.mark.slow
def test_an_onnx_export_sends_no_telemetry(tmp_path, monkeypatch):
    run = policy_run(tmp_path / "run", PLAIN)
    (tmp_path / "export.py").write_text(
        "import sys, time\nfrom pathlib import Path\n"
        "from hvd_rl.serving.export import export_onnx\nfrom hvd_rl.serving.saved_run import open_run\n"
        "export_onnx(open_run(Path(sys.argv[1])), Path(sys.argv[2]))\n"
        "time.sleep(12)  # ONNX Runtime would first call out after 9 s\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "ORT_DISABLE_TELEMETRY"):
            monkeypatch.delenv(name, raising=False)
        jobs.run(tmp_path / "export.py", run, tmp_path / "model.onnx", program="python")
        assert not select.select([proxy], [], [], 0)[0]
