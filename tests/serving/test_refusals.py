"""Serving refuses what it would have to guess, and following the refusal's advice gives the right answer."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces

import hvd_rl
from hvd_rl import InputError
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec
from tests.experiments.made_up import command, policy_run, task_of
from tests.support.marks import slow

FEATURES = [Feature("age"), Feature("balance"), Feature("plan", ("basic", "plus"))]
TASK = TaskSpec(spec_of(FEATURES), ActionSpec(2, 0, ("call", "email")), masked=True)
RANGES = {"age": [20, 80, 20, 26, 50], "balance": [0, 1000, 1, 100, 500]}
ROWS = pd.DataFrame(
    {"age": [30, 60], "balance": [900, 100], "plan": ["plus", "basic"], "allowed": ["email", "call"]}
)
VECTORS = np.float32([[30, 900, 0, 1], [60, 100, 1, 0]])
ODD_VALUES = [
    ("balance", ROWS.assign(balance=[90_000, 10_000]), "far from the .* log"),
    ("age", ROWS.assign(age=[30, np.nan]), "log always had a value"),
    ("plan", ROWS.assign(plan=["plus", ""]), "log always had a value"),
    ("plan", ROWS.assign(plan=["P", "B"]), "has only basic, plus|never had"),
]
# One unusual customer, and one of a new kind.
ORDINARY = pd.concat([ROWS] * 2).assign(balance=[900, 100, 1e6, 5], plan=["plus", "new", "basic", "plus"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return policy_run(tmp_path_factory.mktemp("serving") / "run", TASK, ranges=RANGES)


@pytest.fixture(scope="module")
def policy(run):
    return hvd_rl.load_policy(run)


def predicted(run, folder, frame, *options):
    frame.to_csv(folder / "in.csv", index=False)
    command("predict", run, folder / "in.csv", folder / "out.csv", *options)
    return pd.read_csv(folder / "out.csv")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            ROWS.rename(columns={"allowed": "permitted"}),
            "has no column `allowed`.*rename it.*mask_optional=True",
        ),
        (ROWS.assign(allowed=["email", "[]"]), "row 2: .* allows none"),
        (ROWS.assign(allowed=[["email"], []]), "row 2: .* allows none"),
        (ROWS.assign(allowed=["email", None]), "row 2: `allowed` is empty.*mask_optional=True"),
        (VECTORS, "trained with masks, and got none. Pass mask="),
        (pd.DataFrame(VECTORS, columns=["age", "euros", "b", "p"]), "has no column `balance`.*rename it"),
        *((rows, f"`{name}` is .*({problem}).*--accept {name}") for name, rows, problem in ODD_VALUES),
    ],
)
def test_act_and_step_refuse_what_they_would_have_to_guess(policy, rows, message):
    with pytest.raises(InputError, match=message):
        policy.act(rows)
    with pytest.raises(InputError, match=message):
        policy.step(rows, policy.initial_state(2))


def test_q_values_need_no_mask_but_the_logs_units(policy):
    assert policy.q_values(ROWS.drop(columns="allowed")) == pytest.approx(policy.q_values(VECTORS))
    with pytest.raises(InputError, match=r"observation\[0, 0\]: `age` is 900, which is far"):
        policy.q_values(VECTORS[:, [1, 0, 2, 3]])


def test_ordinary_rows_are_served(policy):
    assert policy.act(ORDINARY).tolist() == ["email", "call"] * 2
    assert policy.act(ROWS.rename(columns={"allowed": "Legal Actions"})).tolist() == ["email", "call"]
    assert policy.act(VECTORS[:0]).shape == (0,)


def test_a_mask_is_flags_and_a_frame_of_them_is_matched_by_name(policy):
    by_name = pd.DataFrame({"email": [True, False], "call": [False, True]})
    for mask in ([[0, 1], [1, 0]], by_name):
        assert policy.act(VECTORS, mask).tolist() == ["email", "call"]
    for mask, message in [
        ([[0, -np.inf], [0, 0]], "mask holds -inf in row 0"),
        ([[1, 1], [1, np.nan]], "mask holds nan in row 1"),
        ([["call", "email"]] * 2, "mask holds 'call'"),
        ([[0], [0, 1]], "differ in length"),
        ([[1, 0], [0, 0]], "allows no action in row 1"),
        (by_name.add_prefix("may_"), "Name them for the actions"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.act(VECTORS, mask)


def test_each_element_of_a_multi_discrete_action_needs_a_choice(tmp_path):
    task = task_of(spaces.Box(0, 1, (1,)), spaces.MultiDiscrete([2, 3]), masked=True)
    policy = hvd_rl.load_policy(policy_run(tmp_path / "run", task, preset="cartpole-ppo"))
    assert policy.act([[0.5]], [[0, 1, 0, 0, 1]]).tolist() == [[1, 2]]
    with pytest.raises(InputError, match="allows no action in row 0"):
        policy.act([[0.5]], [[1, 1, 0, 0, 0]])


def test_an_optional_mask_is_still_obeyed_where_it_is_given(run):
    policy = hvd_rl.load_policy(run, mask_optional=True)
    best = np.array(["call", "email"])[policy.q_values(VECTORS).argmax(1)].tolist()
    other = "call" if best[0] == "email" else "email"
    assert policy.act(VECTORS).tolist() == best
    assert policy.act(ROWS.assign(allowed=[other, ""])).tolist() == [other, best[1]]
    for nothing in (["email", "[]"], [["email"], []]):
        with pytest.raises(InputError, match="allows none"):
            policy.act(ROWS.assign(allowed=nothing))


def test_accepting_a_feature_waives_only_its_own_checks(run):
    policy = hvd_rl.load_policy(run, accept="plan")
    for name, rows, _ in ODD_VALUES:
        if name == "plan":
            assert policy.act(rows).tolist() == ["email", "call"]
        else:
            with pytest.raises(InputError, match=f"--accept {name}"):
                policy.act(rows)
    with pytest.raises(InputError, match=r"no feature `balanse`. Did you mean balance"):
        hvd_rl.load_policy(run, accept=["balanse"])


def test_predict_takes_the_names_of_renamed_columns(run, policy, tmp_path):
    renamed = ROWS.rename(columns={"balance": "euros", "allowed": "permitted"})
    with pytest.raises(InputError, match=r"'columns.features=\[age,NAME,plan\]'"):
        predicted(run, tmp_path, renamed)
    with pytest.raises(InputError, match=r"columns\.allowed=NAME"):
        predicted(run, tmp_path, renamed, "columns.features=[age,euros,plan]")
    assert not (tmp_path / "out.csv").exists()
    out = predicted(run, tmp_path, renamed, "columns.features=[plan,euros,age]", "columns.allowed=permitted")
    assert out["action"].tolist() == ["email", "call"]
    assert out[["q_call", "q_email"]].to_numpy() == pytest.approx(policy.q_values(VECTORS))


def exported(run, out, *options):
    """Returns a function from the exported model's inputs to its actions."""
    command("export", run, out, *options)
    if out.suffix == ".onnx":
        session = onnxruntime.InferenceSession(out)
        return lambda **inputs: session.run(["action"], inputs)[0].tolist()
    model = tf.saved_model.load(str(out))

    def serve(**inputs):
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        return model.signatures["serving_default"](**tensors)["action"].numpy().tolist()

    return serve


def columns_of(frame):
    return {name: frame[name].to_numpy(np.float32 if name in RANGES else object) for name in frame}


@pytest.mark.parametrize("name", [slow("model"), "model.onnx"])
def test_an_export_of_columns_refuses_what_predict_does(run, tmp_path, name):
    serve = exported(run, tmp_path / name, "--columns")
    assert serve(**columns_of(ORDINARY)) == [1, 0, 1, 0]
    assert serve(**columns_of(ROWS[:0])) == []
    for feature, rows, problem in ODD_VALUES:
        with pytest.raises(Exception, match=problem) as caught:
            serve(**columns_of(rows))
        number = list(ROWS).index(feature) + 1
        assert (f"idx={number} " if name.endswith("onnx") else f"`{feature}`") in str(caught.value)
    for nothing in ("", "[]", "visit"):
        with pytest.raises(Exception, match="A row allows none of the actions"):
            serve(**columns_of(ROWS.assign(allowed=["email", nothing])))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model", "model.onnx"])
def test_an_export_of_vectors_refuses_an_empty_mask_and_another_unit(run, tmp_path, name):
    serve = exported(run, tmp_path / name)
    mask = np.array([[False, True], [True, False]])
    assert serve(observation=VECTORS, mask=mask) == [1, 0]
    with pytest.raises(Exception, match="allows none"):
        serve(observation=VECTORS, mask=mask & [True, False])
    with pytest.raises(Exception, match=r"far from the .* log"):
        serve(observation=VECTORS * np.float32([1, 100, 1, 1]), mask=mask)


@pytest.mark.slow
def test_a_policy_that_calls_rich_customers_answers_rightly_or_not_at_all(tmp_path):
    generator = np.random.default_rng(0)
    balance = generator.uniform(0, 1000, 2000).round()
    may_call = generator.random(2000) < 0.8
    called = may_call & (generator.random(2000) < 0.5)
    log = pd.DataFrame({"age": generator.uniform(20, 80, 2000).round(), "balance": balance, "terminated": 1})
    log["allowed"] = np.where(may_call, "call|email", "email")
    log["action"] = np.where(called, "call", "email")
    log["reward"] = called * np.where(balance > 500, 1, -1)
    hvd_rl.train(hvd_rl.load_config("offline", {"dataset.path": log, "train.updates": 500}), tmp_path / "run")
    facts = json.loads(np.load(tmp_path / "run/policy.npz")["facts"].tobytes())
    assert facts["feature_ranges"]["balance"] == pytest.approx([0, 1000, 1, 100, 500], abs=25)

    policy = hvd_rl.load_policy(tmp_path / "run")
    rows = pd.DataFrame(
        {"age": 30, "balance": [900, 900, 100], "allowed": ["call|email", "email", "call|email"]}
    )
    assert policy.act(rows).tolist() == ["call", "email", "email"]
    very_rich = rows[:1].assign(balance=10_000)
    for wrong in [
        very_rich,
        log.assign(balance=balance / 100),
        rows.rename(columns={"allowed": "permitted"}),
        rows.assign(allowed="[]"),
        rows[["balance", "age"]].rename(columns={"balance": "balance_eur"}),
        np.float32([[30, 900]]),
    ]:
        with pytest.raises(InputError):
            policy.act(wrong)
    assert hvd_rl.load_policy(tmp_path / "run", accept=["balance"]).act(very_rich).tolist() == ["call"]


def test_a_discrete_observation_has_to_be_one_of_the_envs(tmp_path):
    task = task_of(spaces.Discrete(3, start=1), spaces.Discrete(2))
    policy = hvd_rl.load_policy(policy_run(tmp_path / "run", task))
    assert policy.act([1, 3]).shape == (2,)
    with pytest.raises(InputError, match="holds 0 in row 1, and the policy knows only 1 to 3"):
        policy.act([1, 0])


@pytest.mark.slow
def test_a_policy_from_a_log_of_arrays_refuses_another_unit_and_follows_states_that_stray(tmp_path):
    observations = np.stack([np.linspace(20, 80, 50), np.linspace(0, 1000, 50)], 1)
    steps = {"actions": np.arange(50) % 2, "rewards": np.ones(50), "terminals": np.ones(50, bool)}
    np.savez(tmp_path / "log.npz", observations=observations, **steps)
    run = tmp_path / "run"
    hvd_rl.train(
        hvd_rl.load_config("offline", {"dataset.path": tmp_path / "log.npz", "train.updates": 1}), run
    )
    policy = hvd_rl.load_policy(run)
    assert policy.act([[200, 5000]] * 8).shape == (8,)
    with pytest.raises(InputError, match=r"`observation\[1\]` is 90000, which is far"):
        policy.act([[30, 90_000]])
    assert hvd_rl.load_policy(run, accept="observation").act([[30, 90_000]]).shape == (1,)
    dtype = policy.task.observation.fields[0].dtype
    with pytest.raises(Exception, match=r"far from the training log.*idx=2 "):
        exported(run, tmp_path / "model.onnx")(observation=np.array([[30, 90_000]], dtype))


def test_a_column_of_flags_for_each_action_is_matched_by_name(policy):
    rows = ROWS.drop(columns="allowed").assign(can_email=[1, 0], can_call=[0, 1])
    assert policy.act(rows).tolist() == ["email", "call"]
    with pytest.raises(InputError):
        policy.act(rows.assign(can_call=[np.nan, 1]))
