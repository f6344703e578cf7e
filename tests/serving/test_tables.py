"""A table's policy answers alike in `predict`, in Python and exported, and never takes a forbidden action."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import hvd_rl
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec
from tests.experiments.made_up import command, policy_run
from tests.support.agents import BOX_AGENTS

ROWS = 60
SPEC = spec_of(
    [
        Feature("Stock (kg)", nullable=True),
        Feature("class", ("a.b+", "north east", "süd"), nullable=True),
        Feature("7 days", ("1", "2")),
        Feature("x"),
    ]
)


# The rows have missing values, new categories and blank masks.
ODD_FEATURES = ["x", "class", "7 days"]
WAIVERS = ["--mask-optional", *(f"--accept={name}" for name in ODD_FEATURES)]


def load_policy(run):
    return hvd_rl.load_policy(run, accept=ODD_FEATURES, mask_optional=True)


def rows_for(actions):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": generator.normal(size=ROWS),
            "class": generator.choice(["a.b+", "aab+", " North  East", "SÜD", "su\u0308d", "", "new"], ROWS),
            "7 days": generator.choice(["1", "2.0", "3"], ROWS),
            "Stock (kg)": generator.normal(size=ROWS),
            "may": ["|".join(generator.choice(actions, generator.integers(3), False)) for _ in range(ROWS)],
        }
    )
    frame.loc[::7, "Stock (kg)"] = frame.loc[::11, "x"] = np.nan
    return frame


def served(folder, run, frame, waivers=WAIVERS):
    """The outputs of both exports, whose inputs are filled from the description alone."""
    import tensorflow as tf

    command("export", run, folder / "model", "--columns", *waivers)
    command("export", run, folder / "model.onnx", "--columns", *waivers)
    inputs = {
        name: frame[facts["column"]].to_numpy(object if facts["dtype"] == "string" else np.float32)
        for name, facts in json.loads((folder / "model/policy.json").read_text())["inputs"].items()
    }
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    yield dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
    model = tf.saved_model.load(str(folder / "model"))
    outputs = model.signatures["serving_default"](
        **{name: tf.constant(cells) for name, cells in inputs.items()}
    )
    yield {name: tensor.numpy() for name, tensor in outputs.items()}


@pytest.mark.parametrize(
    "action", [ActionSpec(3, 0, ("call", "call back", "none")), ActionSpec(3, numbers=(0, 5, 50))]
)
def test_every_way_to_ask_gives_the_best_allowed_action(tmp_path, capsys, action):
    run = policy_run(tmp_path / "run", TaskSpec(SPEC, action, True), "dataset.columns.allowed=may")
    frame = rows_for(action.names)
    frame.to_csv(tmp_path / "today.csv", index=False)
    command("predict", run, tmp_path / "today.csv", tmp_path / "out.csv", *WAIVERS)
    written = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    q_values = written[[f"q_{name}" for name in action.names]].to_numpy()
    allowed = [[not cell or name in cell.split("|") for name in action.names] for cell in frame["may"]]
    best = np.where(allowed, q_values, -np.inf).argmax(axis=1)
    assert (best != q_values.argmax(axis=1)).any()
    assert written["action"].tolist() == action.env_values(best).tolist()

    policy = load_policy(run)
    for table in (frame, pl.from_pandas(frame), pa.Table.from_pandas(frame), frame.to_dict("list")):
        assert policy.act(table).tolist() == written["action"].tolist()
        assert policy.q_values(table) == pytest.approx(q_values, abs=1e-5)
    assert "counts as a missing value: " in capsys.readouterr().err
    assert policy.act(frame[:0]).shape == (0,)
    assert policy.act(frame.drop(columns="may")).tolist() == action.env_values(q_values.argmax(1)).tolist()
    with pytest.raises(hvd_rl.InputError, match="row 2: `may` is '99', and allows none of the actions"):
        policy.act(frame[:2].assign(may=[action.names[0], "99"]))

    for outputs in served(tmp_path, run, frame):
        assert outputs["action"].tolist() == (best if action.labels else action.env_values(best)).tolist()
        assert outputs["q_values"] == pytest.approx(q_values, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("action", [ActionSpec(3), ActionSpec(2, 0, ("call", "none"))])
def test_an_export_obeys_a_flag_for_each_action(tmp_path, action):
    run = policy_run(tmp_path / "run", TaskSpec(SPEC, action, True), "dataset.columns.allowed=may")
    only = np.arange(ROWS) % action.count
    frame = rows_for(action.names).assign(
        may=[str(row) for row in np.eye(action.count, dtype=int)[only].tolist()]
    )
    assert load_policy(run).act(frame).tolist() == action.env_values(only).tolist()
    for outputs in served(tmp_path, run, frame):
        assert outputs["action"].tolist() == only.tolist()


@pytest.mark.slow
def test_a_trained_policy_knows_its_logs_columns_and_their_size(tmp_path):
    frame = pd.DataFrame({"kg": np.arange(40.0), "action": ["a", "b"] * 20, "reward": 1, "done": True})
    frame["legal_actions"] = "a|b"
    settings = {"dataset": {"path": frame}, "train": {"updates": 2}, "agent": {"standardize": True}}
    hvd_rl.train(hvd_rl.load_config("offline", settings), tmp_path / "run")
    for outputs in served(
        tmp_path, tmp_path / "run", frame.assign(legal_actions=["b", "a"] * 20), waivers=[]
    ):
        assert outputs["action"].tolist() == [1, 0] * 20
    policy = hvd_rl.load_policy(tmp_path / "run")
    with pytest.raises(hvd_rl.InputError, match=r"`kg` is .* the log has about 0 to 39\."):
        policy.act(frame.assign(kg=frame["kg"] * 1000))
    with pytest.raises(hvd_rl.InputError, match="has no column `legal_actions`"):
        policy.act(frame.drop(columns="legal_actions"))


def test_an_unseen_category_is_a_missing_one_and_vectors_still_serve(tmp_path):
    policy = load_policy(policy_run(tmp_path / "run", TaskSpec(SPEC, ActionSpec(3))))
    rows = {"Stock (kg)": [1.0] * 3, "class": ["new", None, "süd"], "7 days": [2] * 3, "x": [0.5] * 3}
    vectors = np.float32([[1, *hot, 0, 1, 0.5] for hot in ([np.nan] * 3, [np.nan] * 3, [0, 0, 1])])
    q_values = policy.q_values(vectors)
    assert np.isfinite(q_values).all()
    assert q_values[1] != pytest.approx(q_values[2])
    assert policy.q_values(rows) == pytest.approx(q_values)
    assert policy.q_values(pd.DataFrame(vectors)) == pytest.approx(q_values)
    with pytest.raises(hvd_rl.InputError, match="has no column `x`"):
        policy.act({name: cells for name, cells in rows.items() if name != "x"})


def test_quantities_get_a_column_each_and_stay_inside_their_bounds(tmp_path):
    preset, overrides = BOX_AGENTS["iql"]
    task = TaskSpec(SPEC, box_action([2], [-0.1, -5], [0.2, 5]))
    run = policy_run(
        tmp_path / "run", task, *overrides, "dataset.columns.action=[price,order]", preset=preset
    )
    frame = rows_for(["a", "b"]).assign(x=np.linspace(-30, 30, ROWS))
    frame.to_parquet(tmp_path / "today.parquet")
    for _ in range(2):  # earlier predictions are replaced
        command("predict", run, tmp_path / "today.parquet", tmp_path / "out.parquet", *WAIVERS)
    actions = pd.read_parquet(tmp_path / "out.parquet")[["action_price", "action_order"]].to_numpy()
    assert len(np.unique(actions, axis=0)) > 10
    for chosen in [actions, *(outputs["action"] for outputs in served(tmp_path, run, frame))]:
        assert chosen == pytest.approx(actions, rel=1e-4, abs=1e-3)
        assert ((chosen.astype(float) >= [-0.1, -5]) & (chosen.astype(float) <= [0.2, 5])).all()
    described = json.loads((tmp_path / "model.onnx.json").read_text())
    assert described["action_columns"] == ["price", "order"]
    assert [*described["action_low"], *described["action_high"]] == pytest.approx([-0.1, -5, 0.2, 5])


def test_serving_runs_neither_the_loss_nor_the_optimizer_and_needs_no_trust_for_them(tmp_path):
    code = tmp_path / "mine.py"
    code.write_text("def loss(*arguments): ...\ndef optimizer(*arguments): ...\n")
    named = f"agent.loss={code}:loss", f"optimizer.name={code}:optimizer"
    run = policy_run(tmp_path / "run", TaskSpec(SPEC, ActionSpec(3)), *named)
    code.rename(tmp_path / "gone.py")
    (trap := tmp_path / "trap.py").write_text("raise SystemExit('imported')\n")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(code), str(trap)))
    assert load_policy(run).act(rows_for(["a", "b"])).shape == (ROWS,)
    command("export", run, tmp_path / "model")
