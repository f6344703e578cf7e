"""A recurrent policy goes through an episode alike in Python, in `predict` and exported."""

import json
import re
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces

import hvd_rl
from hvd_rl.datasets.spaces.box_actions import box_action
from hvd_rl.datasets.tables.features import spec_of
from hvd_rl.runs.policy_file import policy_path, read_policy, write_policy
from hvd_rl.specs.spaces import ActionSpec, Feature, TaskSpec
from tests.experiments.made_up import command, policy_run, task_of
from tests.support.jobs import train
from tests.support.marks import slow
from tests.support.memory import memory_env
from tests.support.recurrent_envs import Noise

MASKED = task_of(Noise.observation_space, Noise().action_space, masked=True)
SHOP = TaskSpec(
    spec_of([Feature("stock"), Feature("state", ("new", "old"))]), ActionSpec(3, 0, ("a", "b", "c"))
)


def recurrent_run(run, task, *overrides, preset="r2d2", rewards=(9, 0.25, -1, 1), frames=1):
    """Writes an untrained run. `rewards` are the count, mean, lowest and highest of those in its training."""
    policy_run(
        run, task, "agent.memory_units=7", "agent.standardize=false", *overrides, preset=preset, frames=frames
    )
    policy = read_policy(policy_path(run))
    policy.weights["recurrent/reward_statistics"][:] = rewards
    write_policy(policy_path(run), policy)
    return run


@pytest.mark.parametrize(
    ("preset", "task", "overrides"),
    [
        ("r2d2", MASKED, []),
        slow("r2d2", MASKED, ["agent.head=implicit", "agent.memory=gru"]),
        slow("ppo-memory", task_of(Noise.observation_space, Noise("dials").action_space), []),
        slow(
            "ppo-memory", task_of(Noise.observation_space, Noise("box").action_space), ["agent.memory=lstm"]
        ),
        slow(
            "pendulum-sac",
            task_of(Noise.observation_space, spaces.Box(-np.inf, 1, (1,))),
            ["agent.memory=gru"],
        ),
    ],
)
def test_both_exports_take_and_return_the_state(preset, task, overrides, tmp_path):
    run = recurrent_run(tmp_path / "run", task, *overrides, preset=preset)
    assert "input  reward: float32[batch]" in command("export", run, tmp_path / "model")
    command("export", run, tmp_path / "model.onnx")
    saved_model = tf.saved_model.load(str(tmp_path / "model"))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    policy = hvd_rl.load_policy(run)
    generator = np.random.default_rng(0)
    width = json.loads((tmp_path / "model/policy.json").read_text())["inputs"]["state"]["shape"][1]
    state = policy.initial_state(20)
    saved_model_state = np.zeros((20, width), np.float32)
    onnx_state = np.zeros((20, width), np.float32)
    for _ in range(6):
        inputs = {
            "observation": np.float32(generator.normal(0, 2, (20, 3))),
            "reward": np.float32(generator.normal(size=20)),
        }
        if task.masked:
            inputs["mask"] = np.arange(3) != generator.integers(3, size=(20, 1))
        actions, state = policy.step(
            inputs["observation"], state, inputs.get("mask"), rewards=inputs["reward"]
        )
        if task.masked:
            assert inputs["mask"][range(20), actions + 1].all()

        outputs = saved_model.signatures["serving_default"](**inputs, state=saved_model_state)
        saved_model_state = outputs["next_state"].numpy()
        assert outputs["action"].numpy() == pytest.approx(actions, abs=1e-4)
        assert saved_model_state == pytest.approx(state, abs=1e-4)

        onnx_actions, onnx_state = session.run(["action", "next_state"], inputs | {"state": onnx_state})
        assert onnx_actions == pytest.approx(actions, abs=1e-4)
        assert onnx_state == pytest.approx(state, abs=1e-4)
    assert len(np.unique(actions, axis=0)) > 1


def test_step_says_what_it_needs(tmp_path):
    policy = hvd_rl.load_policy(recurrent_run(tmp_path / "run", MASKED), mask_optional=True)
    observations = np.ones((2, 3))
    start = policy.initial_state(2)
    for call, message in [
        (lambda: policy.act(observations), r"initial_state\(batch\).*policy\.step\(observations, state\)"),
        (lambda: policy.q_values(observations), r"q_values\(observations, state\)"),
        (
            lambda: policy.step(observations, start[:1]),
            r"state has shape \(1, 17\), and this batch needs \(2, 17\)",
        ),
        (lambda: policy.step(observations, None), "Pass what initial_state or step returned"),
        (lambda: policy.step(observations, start, rewards=[0, np.nan]), "rewards is not finite in row 1"),
        (lambda: policy.initial_state(observations), "the number of episodes"),
    ]:
        with pytest.raises(hvd_rl.InputError, match=message):
            call()
    _, state = policy.step(observations, start)
    assert (policy.step(observations, start, rewards=[5, -5])[1] == state).all()
    assert not start.any()
    usual, other = (policy.q_values(observations, state, rewards=[reward] * 2) for reward in (0.25, 5))
    assert usual != pytest.approx(other)
    for method in (policy.step, policy.q_values):
        with pytest.raises(hvd_rl.InputError, match="so pass rewards="):
            method(observations, state)


def test_step_needs_no_rewards_that_never_varied(tmp_path):
    policy = hvd_rl.load_policy(recurrent_run(tmp_path / "run", SHOP, rewards=(9, 1, 1, 1)))
    rows = {"stock": [1], "state": ["new"]}
    _, state = policy.step(rows, policy.initial_state(1))
    assert (policy.step(rows, state)[1] == policy.step(rows, state, rewards=[1])[1]).all()


def test_the_state_holds_the_action_that_was_sampled(tmp_path):
    policy = hvd_rl.load_policy(recurrent_run(tmp_path / "run", MASKED, "exploration.final_epsilon=1"))
    observations = np.ones((30, 3))
    start = policy.initial_state(30)
    actions, state = policy.step(observations, start, np.ones((30, 3), bool), deterministic=False)
    assert set(actions) == {-1, 0, 1}
    assert (state == policy.step(observations, start, actions[:, None] == [-1, 0, 1])[1]).all()


def test_a_feedforward_policy_steps_as_it_acts(tmp_path):
    policy = hvd_rl.load_policy(policy_run(tmp_path / "run", MASKED), mask_optional=True)
    observations = np.random.default_rng(0).normal(size=(9, 3))
    actions, state = policy.step(observations, policy.initial_state(9), rewards=np.ones(9))
    assert (actions.tolist(), state.shape) == (policy.act(observations).tolist(), (9, 0))


@pytest.mark.slow
def test_step_plays_the_episodes_that_record_did_and_training_finds_out_that_rewards_matter(tmp_path):
    settings = [*memory_env("Noise"), "train.env_steps=2512", "actors.envs=2", "evaluation.episodes=0"]
    train(tmp_path / "run", *settings, preset="r2d2")
    command("record", tmp_path / "run", tmp_path / "log", "--steps", 300, "--epsilon", 0, "--trust-code")
    policy = hvd_rl.load_policy(tmp_path / "run")
    assert policy.last_step_inputs == ["action", "reward"]
    for episode in hvd_rl.open_dataset(tmp_path / "log").episodes():
        state = policy.initial_state(1)
        rewards = [0, *episode.rewards]
        for step, action in enumerate(episode.actions):
            observations = episode.observations[0][step : step + 1]
            mask = episode.masks[step : step + 1]
            actions, state = policy.step(observations, state, mask, rewards=rewards[step : step + 1])
            assert actions[0] == action


def customers():
    """Returns three customers of 3, 1 and 4 weeks, in no order. The outcome of each last week is not known yet."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"who": list("xxxyzzzz"), "week": [0, 1, 2, 0, 0, 1, 2, 3]})
    frame = frame.assign(stock=generator.normal(0, 2, 8), state=generator.choice(["new", "old"], 8))
    frame = frame.assign(offer=list("abcabcab"), profit=generator.normal(size=8))
    frame.loc[[2, 3, 7], ["offer", "profit"]] = None
    return frame.sample(frac=1, random_state=0)


ROLES = "dataset.columns={episode: who, step: week, action: offer, reward: profit}"


def predicted(run, frame, *options):
    frame.to_csv(run.parent / "in.csv", index=False)
    (run.parent / "out.csv").unlink(missing_ok=True)
    command("predict", run, run.parent / "in.csv", run.parent / "out.csv", *options)
    return pd.read_csv(run.parent / "out.csv").set_index(frame.index).sort_index()


def stepped(policy, frame):
    """Returns each row's Q-values by `step`. A mask forces the logged action into the state."""
    values = []
    for _, episode in frame.sort_index().groupby("who"):
        state = policy.initial_state(1)
        reward = None
        for step in range(len(episode)):
            row = episode[step : step + 1]
            values.append(policy.q_values(row, state, rewards=reward)[0])
            forced = row["offer"].to_numpy()[:, None] == ["a", "b", "c"]
            _, state = policy.step(row, state, forced if forced.any() else None, rewards=reward)
            reward = row["profit"].fillna(0)
    return np.array(values)


def test_predict_goes_through_each_episode_with_what_was_really_done(tmp_path, monkeypatch):
    run = recurrent_run(tmp_path / "run", SHOP, ROLES)
    frame = customers()
    policy = hvd_rl.load_policy(run)
    q_columns = ["q_a", "q_b", "q_c"]
    logged = stepped(policy, frame)
    warnings = []
    monkeypatch.setattr("hvd_rl.console.Console.warn", lambda _, text: warnings.append(text))
    out = predicted(run, frame)
    assert out[q_columns].to_numpy() == pytest.approx(logged, abs=1e-5)
    assert warnings == []
    assert out["action"].tolist() == ["abc"[best] for best in logged.argmax(1)]
    # After a missing week, as in a log, an episode begins anew.
    skipped = frame.drop(index=5)
    anew = stepped(policy, skipped.assign(who=skipped["who"].where(skipped.index < 6, "zz")))
    assert predicted(run, skipped, "--partial-history")[q_columns].to_numpy() == pytest.approx(anew, abs=1e-5)
    renamed = frame.rename(columns={"who": "client"})
    assert predicted(run, renamed, "columns.episode=client")[q_columns].to_numpy() == pytest.approx(
        logged, abs=1e-5
    )
    renamed_twice = frame.rename(columns={"profit": "margin", "stock": "units"})
    out = predicted(run, renamed_twice, "columns.reward=margin", "columns.features=[units,state]")
    assert out[q_columns].to_numpy() == pytest.approx(logged, abs=1e-5)
    for wrong, message in [
        (renamed, "has no column `who`"),
        (skipped, r"follows a skipped step \(1 such rows\).*--partial-history"),
        (frame.drop(columns="offer"), r"has no action \(5 such rows\).*columns.action"),
        (frame.rename(columns={"profit": "margin"}), r"has no reward \(5 such rows\).*columns.reward"),
        (frame.drop_duplicates("who"), "each episode has one row.*--partial-history"),
        (frame.iloc[[*range(len(frame)), 0]], r"repeats an earlier row \(1 such"),
        (frame.replace("c", "d"), "not among the actions"),
    ]:
        with pytest.raises(hvd_rl.InputError, match=message):
            predicted(run, wrong)


@pytest.mark.slow
@pytest.mark.parametrize("action", [ActionSpec(3, numbers=(5, 10, 20)), box_action([1], [-10], [20])])
def test_predict_takes_its_own_numbers_back_as_the_actions_that_they_are(action, tmp_path):
    preset = "ppo-memory" if action.low else "offline-cql"
    run = recurrent_run(
        tmp_path / "run", TaskSpec(SHOP.observation, action), ROLES, "agent.memory=gru", preset=preset
    )
    frame = customers().query("who == 'x'").sort_index().fillna({"profit": 0})
    policy = hvd_rl.load_policy(run)
    state = policy.initial_state(1)
    own_actions = []
    for step, reward in enumerate([0, *frame["profit"][:-1]]):
        actions, state = policy.step(frame[step : step + 1], state, rewards=[reward])
        own_actions.append(actions.item())
    told = predicted(run, frame.assign(offer=own_actions)).drop(columns="offer").select_dtypes("number")
    other = predicted(run, frame.assign(offer=5 if own_actions[0] == 20 else 20))[told.columns]
    assert told["action"].tolist() == pytest.approx(own_actions, abs=1e-4)
    assert other.to_numpy() != pytest.approx(told.to_numpy(), abs=1e-4)


@pytest.mark.slow
def test_an_export_of_raw_columns_takes_the_state_too(tmp_path):
    run = recurrent_run(tmp_path / "run", SHOP, rewards=(9, 1, 1, 1))
    frame = customers()
    for name in ("model", "model.onnx"):
        command("export", run, tmp_path / name, "--columns")
    policy = hvd_rl.load_policy(run)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    _, state = policy.step(frame, policy.initial_state(8))
    given = {"stock": np.float32(frame["stock"]), "state_": frame["state"].to_numpy(object), "state": state}
    saved = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](**given)
    for next_state in (saved["next_state"].numpy(), *session.run(["next_state"], given)):
        assert next_state == pytest.approx(policy.step(frame, state)[1], abs=1e-5)


@pytest.mark.slow
def test_predict_needs_the_columns_that_training_found_by_itself_and_refuses_lost_history(tmp_path, capsys):
    log = pd.DataFrame({"session": np.arange(40) // 4, "step": np.arange(40) % 4, "x": np.sin(np.arange(40))})
    log = log.assign(action=[0, 1] * 20, reward=1, terminated=log["step"] == 3)
    settings = {"dataset.path": log, "agent.memory": "gru", "train.updates": 1, "train.eager": True}
    run = tmp_path / "run"
    hvd_rl.train(hvd_rl.load_config("offline-cql", settings), run)
    assert re.search(r"GRU included, in sequences of 32 steps\n.* batch 256,", capsys.readouterr().err)
    for name, option in [("session", "columns.episode"), ("step", "columns.step")]:
        renamed = log.rename(columns={name: "other"})
        with pytest.raises(hvd_rl.InputError, match=f"has no column `{name}`.*{option}"):
            predicted(run, renamed)
        assert predicted(run, renamed, f"{option}=other")["q_0"].equals(predicted(run, log)["q_0"])
    late = log.drop(index=[4, 8, 9])
    with pytest.raises(hvd_rl.InputError, match=r"line 6: its episode lacks the steps before it \(2 such"):
        predicted(run, late)
    assert len(predicted(run, late, "--partial-history")) == 37


def as_previous_action(frame):
    """Returns the rows with the action and the profit that led to each."""
    frame = frame.sort_index()
    return frame.assign(**frame.groupby("who")[["offer", "profit"]].shift())


@pytest.mark.parametrize(
    ("settings", "row_order", "rewritten"),
    [
        (
            ["dataset.columns.reward=null", "dataset.columns.cost=profit"],
            {},
            lambda frame: frame.assign(profit=-frame["profit"]),
        ),
        slow([], {"layout": "previous_action"}, as_previous_action),
        slow(
            [],
            {"flag_row": "first"},
            lambda frame: frame.sort_index().assign(done=[0, 0, 0, 1, 1, 0, 0, 0]),
        ),
        slow([], {"stride": 5}, lambda frame: frame.assign(week=5 * frame["week"])),
        slow(
            ["dataset.missing_action=a"],
            {},
            lambda frame: frame.assign(offer=frame["offer"].replace("a", None)),
        ),
        slow(
            ["dataset.columns.terminated=status", "dataset.terminal_values=[gone]"],
            {},
            lambda frame: frame.assign(status="active"),
        ),
    ],
)
def test_predict_reads_the_history_by_the_conventions_of_the_log(settings, row_order, rewritten, tmp_path):
    run = recurrent_run(tmp_path / "run", replace(SHOP, row_order=row_order), ROLES, *settings)
    expected = stepped(hvd_rl.load_policy(run), customers())
    out = predicted(run, rewritten(customers()))
    assert out[["q_a", "q_b", "q_c"]].to_numpy() == pytest.approx(expected, abs=1e-5)
