"""Actions with several parts, from the env through training, logs and exports."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import hvd_rl
from hvd_rl.datasets.summary import summarize
from hvd_rl.serving.playing import record
from hvd_rl.serving.saved_run import open_run
from tests.support.agents import AGENTS, BOX_AGENTS
from tests.support.composite_envs import DIALS_Q, GAINS, best_in_plant
from tests.support.jobs import ROOT, SUPPORT, train, train_each
from tests.support.marks import slow

WEATHERS = np.float32([[0], [1]])
SHORT_PPO = ["train.env_steps=4096", "train.round_env_steps=256", "optimizer.learning_rate=5e-3"]
SHORT_PPO += ["agent.hidden_units=[16]", "evaluation.episodes=8", "agent.entropy_weight=0"]
SHORT_BC = ["agent.name=bc", "train.updates=500", "agent.hidden_units=[16]", "optimizer.learning_rate=2e-2"]
SHORT_BC += ["optimizer.schedule=linear", "optimizer.decay_updates=500", "evaluation.every_updates=null"]
Q_AGENTS = ("dqn", "c51", "qr_dqn", "iqn", "rem", "munchausen", "rainbow", "btr", "bbf", "pqn")


def env(name, **kwargs):
    factory = f"env.factory={SUPPORT / 'composite_envs.py'}:{name}"
    return [factory, f"env.kwargs={json.dumps(kwargs)}", "actors.processes=1"]


def assert_best_in_masked_plant(actions):
    watts, valves = actions["output"]
    assert actions["mode"].tolist() == [1, 3]
    assert valves.tolist() == [[1, 0], [0, 1]]
    assert watts == pytest.approx(np.float32([[100], [300]]), abs=25)


def masked_actions(run):
    return hvd_rl.load_policy(run).act(WEATHERS, mask={"mode": [[1, 0, 1]] * 2})


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dqn", []),
        *(slow(name, []) for name in Q_AGENTS[1:]),
        slow("dqn", ["agent.head=hl_gauss"]),
        slow("dqn", ["agent.memory=gru", "agent.memory_units=16", "agent.sequence_steps=2"]),
    ],
)
def test_q_learning_learns_the_value_of_each_choice_beside_the_best_of_the_others(name, more, tmp_path):
    preset, overrides = AGENTS[name]
    wide = ["agent.value_min=-1", "agent.value_max=3", "agent.atoms=21"]
    summary = train(tmp_path, *overrides, *env("Dials", named=True), *wide, *more, preset=preset)
    assert summary["eval_return"] == pytest.approx(2.2)
    policy = hvd_rl.load_policy(tmp_path)
    if policy.has_memory:
        return
    actions = policy.act(np.arange(2))
    assert {key: values.tolist() for key, values in actions.items()} == {"speed": [2, 1], "gear": [-1, 0]}
    assert policy.act([0], mask={"gear": [[0, 1]]})["gear"].tolist() == [0]
    assert set(policy.act(np.zeros(400, int), deterministic=False)["speed"].tolist()) == {1, 2, 3}
    if name not in ("munchausen", "btr"):
        assert policy.q_values(np.arange(2)) == pytest.approx(DIALS_Q, abs=0.12)


def test_a_choice_is_valued_beside_the_best_legal_ones(tmp_path):
    preset, overrides = AGENTS["dqn"]
    train(tmp_path, *overrides, *env("LockedDials"), preset=preset)
    policy = hvd_rl.load_policy(tmp_path)
    mask = np.array([[1, 1, 1, 0, 1], [1, 1, 1, 1, 0]], bool)
    q = policy.q_values(np.arange(2), mask=mask)
    assert q[mask] == pytest.approx([0.25, 0.55, 0.35, 0.55, 0.5, 0, 0.2, 0.5], abs=0.08)
    with pytest.raises(hvd_rl.InputError, match="trained with masks, and got none"):
        policy.q_values(np.arange(2))

    # A mask that the policy has not met changes the value of the other dial's choices, by the gain that it forbids.
    mask[0, 1] = False
    assert policy.q_values(np.arange(2), mask=mask)[0, 4] == pytest.approx(0.35, abs=0.08)


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    run = tmp_path_factory.mktemp("plant")
    train(run, *env("Plant", masked=True), *SHORT_PPO, preset="ppo")
    return run


def test_ppo_learns_nested_choices_and_quantities_under_a_mask(plant):
    actions = masked_actions(plant)
    assert_best_in_masked_plant(actions)
    assert (actions["output"][0].dtype, actions["output"][1].dtype) == (np.float32, np.int8)
    with pytest.raises(hvd_rl.InputError, match="not nested as the action is"):
        hvd_rl.load_policy(plant).act(WEATHERS, mask={"moed": [[1, 0, 1]] * 2})


def test_an_export_has_an_output_for_each_part(plant, tmp_path):
    description = hvd_rl.export(plant, tmp_path / "plant.onnx")
    paths = {name: part["path"] for name, part in description["action_parts"].items()}
    assert paths == {
        "action_output_0": ["output", 0],
        "action_output_1": ["output", 1],
        "action_mode": ["mode"],
    }
    mask = np.array([[1, 1, 1, 1, 1, 0, 1]] * 2, bool)
    session = onnxruntime.InferenceSession(tmp_path / "plant.onnx")
    assert [output.name for output in session.get_outputs()] == list(description["outputs"])
    watts, valves, mode = session.run(list(paths), {"observation": WEATHERS, "mask": mask})
    assert_best_in_masked_plant({"mode": mode, "output": (watts, valves)})


def test_a_baseline_answers_in_the_envs_structure_and_has_to_obey_the_mask(plant):
    assert hvd_rl.evaluate(plant, baseline=best_in_plant, trust_code=True)["baseline_return"] >= 1.6
    with pytest.raises(hvd_rl.InputError, match="'mode=2' is not allowed"):
        hvd_rl.evaluate(plant, baseline="action={mode: 2, output: [100, [0, 1]]}", trust_code=True)


def test_bc_copies_a_recording_which_keeps_the_parts_and_masks(plant, tmp_path):
    record(open_run(plant, trust_code=True), tmp_path / "log", 600, 0, lambda _: None)
    first = next(hvd_rl.open_dataset(tmp_path / "log").transitions())
    assert first.action["mode"] in (1, 3)
    assert [part.shape for part in first.action["output"]] == [(1,), (2,)]
    features = json.loads((tmp_path / "log" / "features.json").read_text())
    step = features["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]["features"]
    assert set(step["action"]["featuresDict"]["features"]) == {"mode", "output"}
    train(tmp_path / "bc", f"dataset.path={tmp_path / 'log'}", *SHORT_BC, preset="offline")
    assert_best_in_masked_plant(masked_actions(tmp_path / "bc"))


def plant_table(rows=200):
    weather = np.random.default_rng(0).integers(2, size=rows)
    columns = {"weather": weather * 1.0, "action_mode": 1 + 2 * weather, "output_1[1]": weather}
    return pd.DataFrame(
        columns | {"Output 0": 100 + 200 * weather, "output_1[0]": 1 - weather, "reward": 1.5}
    )


def test_a_tables_columns_find_the_envs_parts_by_name(tmp_path):
    plant_table().to_csv(tmp_path / "log.csv", index=False)
    log = [
        f"dataset.path={tmp_path / 'log.csv'}",
        "dataset.one_step=true",
        "dataset.actions_normalized=false",
    ]
    summary = train(tmp_path / "run", *log, *env("Plant"), *SHORT_BC, preset="offline")
    assert summary["eval_return"] > 1.5
    decided = hvd_rl.predict(tmp_path / "run", pd.DataFrame({"weather": [0.0, 1.0]}))
    assert decided["action_mode"].tolist() == [1, 3]
    assert decided["action_output_1[1]"].tolist() == [0, 1]
    assert decided["action_output_0"].tolist() == pytest.approx([100, 300], abs=5)

    plant_table().assign(action_mode=4).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(hvd_rl.InputError, match=r"line 2.*action_mode.*not among the actions 1, 2"):
        train(tmp_path / "other", *log, *env("Plant"), *SHORT_BC, preset="offline")


def test_without_an_env_words_and_categorical_columns_are_choices(tmp_path):
    generator = np.random.default_rng(0)
    price = generator.uniform(0, 1, 300)
    table = pd.DataFrame({"price": price, "watts": 10 + 80 * price, "reward": generator.random(300)})
    table = table.assign(mode=np.where(price > 0.5, "sell", "buy"), tariff=np.where(price > 0.8, 50, 10))
    table.to_csv(tmp_path / "log.csv", index=False)
    reading = {
        "one_step": True,
        "columns": {"action": ["watts", "mode", "tariff"], "categorical": ["tariff"]},
    }
    dataset = hvd_rl.open_dataset(tmp_path / "log.csv", **reading)
    elements = summarize(dataset, dataset.blocks())["action_elements"]
    assert elements["mode"]["counts"] == {"buy": (price <= 0.5).sum(), "sell": (price > 0.5).sum()}
    assert list(elements["tariff"]["counts"]) == ["10", "50"]

    log = ["dataset.columns.action=[watts,mode,tariff]", "dataset.columns.categorical=[tariff]"]
    log += [f"dataset.path={tmp_path / 'log.csv'}", "dataset.one_step=true"]
    train(tmp_path / "run", *log, *SHORT_BC, preset="offline")
    decided = hvd_rl.predict(tmp_path / "run", pd.DataFrame({"price": [0.2, 0.65, 0.95]}))
    assert decided["mode"].tolist() == ["buy", "sell", "sell"]
    assert decided["tariff"].tolist() == [10, 10, 50]
    assert decided["watts"].tolist() == pytest.approx([26, 62, 86], abs=4)


@pytest.mark.slow
def test_cql_learns_the_best_choices_from_a_table_of_random_ones(tmp_path):
    generator = np.random.default_rng(0)
    room = np.tile([0, 1], 400)
    speed, gear = generator.integers(1, 4, 800), generator.integers(-1, 1, 800)
    table = pd.DataFrame({"episode": np.arange(800) // 2, "room": room, "gear": gear, "speed": speed})
    table = table.assign(reward=GAINS[room, speed - 1] + GAINS[room, 4 + gear], terminated=room)
    table.to_csv(tmp_path / "log.csv", index=False)
    preset, overrides = AGENTS["cql"]
    log = [f"dataset.path={tmp_path / 'log.csv'}", "dataset.columns.known_before=[room]"]
    summary = train(tmp_path / "run", *overrides, *env("Dials", named=True), *log, preset=preset)
    assert summary["eval_return"] == pytest.approx(2.2)
    assert summary["validation"]["td_error"] < 0.05
    decided = hvd_rl.predict(tmp_path / "run", pd.DataFrame({"room": [0, 1]}))
    assert decided[["speed", "gear"]].to_numpy().tolist() == [[2, -1], [1, 0]]
    assert decided.filter(like="q_").to_numpy() == pytest.approx(DIALS_Q, abs=0.1)
    assert "q_gear=-1" in decided


@pytest.mark.slow
def test_other_agents_and_envs_learn_them_on_two_ranks(tmp_path):
    recurrent = ["agent.memory=gru", "agent.memory_units=16"]
    sac = [*BOX_AGENTS["sac"][1], *env("Knobs")]
    runs = [
        (
            "impala",
            [*env("Plant", masked=True), *SHORT_PPO, "train.env_steps=30_720", "train.batch_size=32"],
            tmp_path / "impala",
        ),
        ("ppo", [*env("plants"), *SHORT_PPO], tmp_path / "vector"),
        ("ppo", [*env("Plant", masked=True), *SHORT_PPO, *recurrent], tmp_path / "recurrent"),
        ("sac", sac, tmp_path / "sac"),
        (
            "cartpole",
            [*AGENTS["dqn"][1], *env("Dials"), "agent.n_step=2", "agent.noisy=true"],
            tmp_path / "dqn",
        ),
    ]
    summaries = train_each(runs, ranks=2)
    assert all(len(set(summary["weights_sha256"])) == 1 for summary in summaries)
    assert_best_in_masked_plant(masked_actions(tmp_path / "impala"))
    assert_best_in_masked_plant(masked_actions(tmp_path / "vector"))
    assert summaries[2]["eval_return"] > 1.45
    knobs = hvd_rl.load_policy(tmp_path / "sac").act([0])
    assert (knobs["heat"][0], knobs["flow"][0, 0]) == pytest.approx((3, -0.5), abs=0.25)
    assert hvd_rl.load_policy(tmp_path / "dqn").act(np.arange(2)).tolist() == [[2, -1], [1, 0]]


@pytest.mark.parametrize("name", ["minari_hdf5", "minari_arrow"])
def test_minaris_nested_actions_and_masks_are_read(name):
    """Minari's DataCollector wrote these three episodes of the masked Plant."""
    dataset = hvd_rl.open_dataset(ROOT / "tests/data/composite" / name)
    actions = [step.action for step in dataset.transitions()]
    assert [action["mode"] for action in actions] == [1, 3, 3]
    assert [np.concatenate(action["output"]).tolist() for action in actions] == [
        [50, 0, 1],
        [150, 1, 1],
        [250, 0, 1],
    ]
    assert next(dataset.episodes()).masks.tolist() == [[1, 1, 1, 1, 1, 0, 1]] * 2
